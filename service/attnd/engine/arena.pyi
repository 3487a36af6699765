"""A released import path, for type checkers. At run time, `attnd.compat` provides it."""

from attnd.ipc.arena import Arena as Arena
