"""A released import path, for type checkers. At run time, `attnd.compat` provides it."""

from attnd.supervisor.main import serve as serve
