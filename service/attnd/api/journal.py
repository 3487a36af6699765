"""The log's line for a request. It names the route and the error's code, and nothing that a caller sent."""

import logging
from time import monotonic

from attnd.logs import UnhurriedHandler

log = logging.getLogger("attnd.requests")

LINES_A_SECOND = 20  # for each worker: a flood of refusals must not slow it down, or fill a disk


class Journal:
    """Refusals and failures at the level `info`; every request at `debug`."""

    def __init__(self) -> None:
        log.handlers, log.propagate = [UnhurriedHandler()], False
        self.wants_all = log.isEnabledFor(logging.DEBUG)
        self._second = self._lines = self._skipped = 0

    def note(self, route: str, status: int, code: str | None, seconds: float) -> None:
        if self._second != int(monotonic()):
            self._second, self._lines = int(monotonic()), 0
        if self._lines >= LINES_A_SECOND and not self.wants_all:
            self._skipped += 1
            return
        fields = {"route": route, "status": status, "code": code, "seconds": round(seconds, 6)}
        if self._skipped:
            fields["skipped"], self._skipped = self._skipped, 0
        self._lines += 1
        level = logging.DEBUG if status < 400 else logging.ERROR if status == 500 else logging.INFO
        log.log(level, "request", extra={"fields": fields})
