"""A released import path, for type checkers. At run time, `attnd.compat` provides it."""

from attnd.compat.embedding import Queue as Queue
