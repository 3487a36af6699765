"""A released import path, for type checkers. At run time, `attnd.compat` provides it."""

from attnd.compat.embedding import Engine as Engine
from attnd.compat.embedding import Submission as Submission
from attnd.ipc.engine_client import Timing as Timing
from attnd.supervisor.watchdog import MAX_FAILED_STARTS as MAX_FAILED_STARTS
