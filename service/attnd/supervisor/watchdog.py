"""Kills a child process whose heartbeat has stopped, and restarts one that has died."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn

from attnd.errors import StartupError
from attnd.ipc.process import ChildProcess
from attnd.metrics import Counter

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3  # in a row
POLL_SECONDS = 0.25


class Watchdog(NamedTuple):
    name: str  # of the process, for the log
    start_seconds: float  # allowed before its first heartbeat
    hang_seconds: float  # allowed between two

    async def watch(
        self,
        child: ChildProcess,
        heartbeat: Callable[[], int],
        on_poll: Callable[[float], None] | None = None,
    ) -> None:
        """Counts polls and not the clock, so that a container that was frozen is not taken for hung."""
        last, silent = 0, 0.0
        while silent < (self.hang_seconds if last else self.start_seconds):
            if on_poll:
                on_poll(silent)
            await asyncio.sleep(POLL_SECONDS)
            previous, last = last, heartbeat()
            silent = silent + POLL_SECONDS if last == previous else 0
        log.error("%s has made no progress for %.0f s, and is killed", self.name, silent)
        child.process.kill()


async def run_with_restarts(
    name: str, run_once: Callable[[], Awaitable[bool]], restarts: Counter
) -> NoReturn:
    """`run_once` returns, when its process has died, whether it had started. Ends only by StartupError."""
    failed_starts = 0
    while True:
        failed_starts = 0 if await run_once() else failed_starts + 1
        if failed_starts == MAX_FAILED_STARTS:
            raise StartupError(f"{name} failed to start {failed_starts} times in a row: see the log")
        await asyncio.sleep(failed_starts / 2)
        restarts.inc()
