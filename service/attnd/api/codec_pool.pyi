"""A released import path, for type checkers. At run time, `attnd.compat` provides it."""

from attnd.offload.pool import OffloadPool

CodecPool = OffloadPool
