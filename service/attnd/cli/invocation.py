"""Runs a command, and turns its failures into one line and an exit status."""

import os
import signal
import sys
import traceback
from importlib import import_module
from typing import Any, NamedTuple

from attnd.errors import ServiceError, StartupError

OK, FAILED, BAD_INPUT = 0, 1, 2


class Failure(Exception):
    """The input was valid, but the work could not be done."""


class Invocation(NamedTuple):
    command: str
    arguments: dict[str, Any]

    def execute(self) -> int:
        from attnd_kernels import InvalidRequest

        # For `check`, status 1 means "outside the accuracy", so a failure to check must not use it.
        no_result = BAD_INPUT if self.command == "check" else FAILED
        try:
            # Imported by name, so that only the commands that need torch load it.
            main = import_module(f"attnd.cli.commands.{self.command}").main
            status: int = main(**self.arguments)
            sys.stdout.flush()
            return status
        except BrokenPipeError:  # as after `| head`; Python would try to flush again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except ServiceError as error:
            message, status = error.message, BAD_INPUT
        except (InvalidRequest, StartupError) as error:
            message, status = str(error), BAD_INPUT
        except (Failure, MemoryError, RuntimeError, OSError) as error:  # torch's OOM is a RuntimeError
            message = str(error).strip().partition("\n")[0] or "there is not enough memory"
            status = no_result
        except Exception:  # Python itself would exit with 1
            traceback.print_exc()
            message = "this is a fault in attnd"
            status = no_result
        print(f"attnd {self.command}: {message}", file=sys.stderr)
        return status
