"""A released import path, for type checkers. At run time, `attnd.compat` provides it."""

from attnd.parsing.body import NeedsOffload
from attnd.parsing.body import room_needed as room_needed

Slow = NeedsOffload
