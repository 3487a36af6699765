"""Whether the state folder's disk works, for the log, the metrics and those who would wait for it."""

import logging
from typing import Literal

from attnd.ipc.shared_state import STATE_FAILING, SharedState
from attnd.metrics import Metrics

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0

Written = Literal["pages", "index"]


class DiskHealth:
    def __init__(self, shared: SharedState, metrics: Metrics) -> None:
        self._shared, self._metrics = shared, metrics
        self.failing: set[Written] = set()  # whose last write failed
        self.failures = 0

    def write_failed(self, what: Written, cause: object) -> None:
        """Only the first failure in a row is logged, since a write is tried again every second."""
        if what not in self.failing:
            log.error(
                "cannot write the %s of --state-dir: %s. Caches in memory are unharmed, but until it works "
                "again a crash may lose them or bring back older tokens",
                what,
                cause,
            )
        self.failing.add(what)
        self.failures += 1
        self._shared.server[STATE_FAILING] = True
        self._metrics.count_state_error("write")

    def wrote(self, what: Written) -> None:
        if what in self.failing:
            log.info("the %s of --state-dir can be written again", what)
            self.failing.remove(what)
            self._shared.server[STATE_FAILING] = bool(self.failing)

    def read_failed(self, cause: object) -> None:
        log.error("cannot read the pages of --state-dir: %s", cause)
        self._metrics.count_state_error("read")

    def found_damage(self, damage: str) -> None:
        log.error("--state-dir is damaged: %s", damage)
        self._metrics.count_state_error("damaged")
