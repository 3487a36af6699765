"""One log format for every process: a JSON object on each line of standard error."""

import contextlib
import json
import logging
import os
import queue
import re
import sys
import threading
from contextvars import ContextVar
from datetime import UTC, datetime

LEVELS = ("debug", "info", "warning", "error")

request_id: ContextVar[bytes] = ContextVar("request_id", default=b"")

_CACHE_SECRET = re.compile(r"(?<=\.)[0-9a-f]{32}\b")  # an exception's text may hold one


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": _CACHE_SECRET.sub("***", record.getMessage()),
            **({"request_id": request_id.get().decode()} if request_id.get() else {}),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = _CACHE_SECRET.sub("***", self.formatException(record.exc_info))
        return json.dumps(entry)  # as ASCII, so that no text can start a line or steer a terminal


class NonBlockingHandler(logging.Handler):
    """Writes from a thread, and drops lines while that is behind: an unread log stops no request."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(_Formatter())
        self._lines: queue.Queue[str] = queue.Queue(4096)
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), f"{line}\n".encode())


def configure_logging(level: str | None = None) -> None:
    """Child processes, which give no `level`, take their parent's."""
    if level:
        os.environ["ATTND_LOG_LEVEL"] = level
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught(error)
    threading.excepthook = lambda raised: _log_uncaught(raised.exc_value)
    sys.unraisablehook = lambda raised: _log_uncaught(raised.exc_value)
    for name in ("attnd", "attnd_kernels"):
        logging.getLogger(name).setLevel(os.environ.get("ATTND_LOG_LEVEL", "info").upper())


def _log_uncaught(error: BaseException | None) -> None:
    logging.getLogger("attnd").error("an exception was not caught", exc_info=error)
