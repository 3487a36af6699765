"""Starts the engine, links it to the workers, and starts it again when it dies or hangs."""

import asyncio
import json
import logging
import socket
from collections.abc import Callable
from typing import NoReturn

from attnd.engine import probe
from attnd.engine.board import CACHE_CAPACITY, ENGINE, READY, SUPERVISOR
from attnd.engine.child import Child
from attnd.engine.client import EngineClient, Submission, Timing
from attnd.engine.messages import Forgotten, Order, Refused, Status
from attnd.engine.queue import Lease, Queue
from attnd.engine.vigil import MAX_FAILED_STARTS, Vigil
from attnd.errors import StartupError
from attnd.metrics import Metrics
from attnd.settings import Settings

__all__ = ["MAX_FAILED_STARTS", "Engine", "Submission", "Timing"]

log = logging.getLogger(__name__)

START_SECONDS = 900  # to compile the common kernels with few cores and no cache


class Engine(EngineClient):
    """It has a link of its own, through which it probes each new engine.

    `on_start` is called for each new engine, which needs its links; `on_status` for each report; and
    `on_forgotten` with the seat of each link that has closed.
    """

    def __init__(self, device: str, queue: Queue, metrics: Metrics, settings: Settings | None = None) -> None:
        super().__init__(queue)
        self.on_start: Callable[[], None] = lambda: None
        self.on_status: Callable[[Status], None] = lambda status: None
        self.on_forgotten: Callable[[int], None] = lambda seat: None
        self._device, self._settings = device, settings or Settings()
        self._board, self._metrics = queue.board, metrics
        self._child: Child | None = None
        self._links: dict[int, asyncio.Event] = {}  # by seat; set once the engine has forgotten it
        self._compiles = 0  # of the current process
        self._is_proven = False  # it has answered the probe

    def link(self, seat: int) -> socket.socket | None:
        """The other end of a new link to the engine, if there is one."""
        if self._child is None:
            return None
        ours, theirs = socket.socketpair()
        with theirs:
            self._child.hand(seat, theirs)
        self._links[seat] = asyncio.Event()
        return ours

    async def forgotten(self, seat: int) -> None:
        """Waits until the engine can no longer touch the blocks of a process that has died."""
        if seat in self._links:
            await self._links[seat].wait()

    async def supervise(self) -> NoReturn:
        """Runs until cancelled, or raises StartupError."""
        failed_starts = 0
        while True:
            await self._run_one_process()
            failed_starts = 0 if self._is_proven else failed_starts + 1
            if failed_starts == MAX_FAILED_STARTS:
                raise StartupError(f"the engine failed to start {failed_starts} times in a row: see the log")
            await asyncio.sleep(failed_starts / 2)
            self._metrics.engine_restarts.inc()

    async def _run_one_process(self) -> None:
        # A restart must not turn `auto` from a lost GPU to the CPU.
        device = self.status.device if self.status else self._device
        self._board.open_seat(ENGINE)
        arguments = device, *map(json.dumps, (self._settings.cache_bytes, self._settings.spin_seconds))
        self._child = child = await Child.start("attnd.engine.main", self._queue.arena, *arguments)
        self._compiles, self._is_proven = 0, False
        own_link = self.link(SUPERVISOR)
        assert own_link is not None
        self.on_start()
        duties = [asyncio.create_task(self._watch(child))]
        try:
            await self.connect(own_link)
            while True:
                match await child.receive():
                    case Status() as status:
                        self._note(status)
                        if status.warm and len(duties) == 1:
                            duties.append(asyncio.create_task(self._probe(child, status)))
                    case Forgotten(seat):
                        self._links.pop(seat).set()
                        self.on_forgotten(seat)
                    case Refused(reason):
                        raise StartupError(reason)
        except EOFError:
            pass
        finally:
            self._board.server[READY], self._child = False, None
            for duty in duties:
                duty.cancel()
            exit_status = await child.stop()
            self._board.post_cache_bytes(0)
            self._board.post_caches(0)
            while self._links:
                self._links.popitem()[1].set()
        log.error("the engine died with status %d", exit_status)

    async def _watch(self, child: Child) -> None:
        """Readiness fails once the engine has stood still for half of the time after which it is killed."""
        vigil, hang_seconds = Vigil(self._board, ENGINE), self._settings.hang_seconds
        while (still := await vigil.seconds_still()) < (hang_seconds if vigil.has_begun else START_SECONDS):
            self._board.server[READY] = self._is_proven and still < hang_seconds / 2
        log.error("the engine has made no progress for %.0f s, and is killed", still)
        child.process.kill()

    async def _probe(self, child: Child, status: Status) -> None:
        """Real requests show that the whole path works, and load what torch loads on first use."""
        try:
            for dtype in probe.DTYPES:
                lease = Lease(self._queue, bounded=False)  # stalled uploads must not fail a restart
                try:
                    problem, inputs, outputs = probe.build(self._queue.arena, lease, dtype)
                    await self._send(
                        lease, Order(self._ticket(), problem, inputs, outputs, problem.work)
                    ).result
                    probe.verify(self._queue.arena, outputs)
                finally:
                    lease.release()
        except Exception:
            log.exception("the engine failed its first request")
            child.process.kill()
        else:
            self._board.server[READY] = self._is_proven = True
            log.info("ready on %s (%s), back end %s", status.device, status.device_name, status.backend)

    def _note(self, status: Status) -> None:
        self.status, self._board.server[CACHE_CAPACITY] = status, status.cache_bytes
        self._metrics.describe_build(status.device, status.backend, status.fallback)
        if status.compiles > self._compiles:  # the compilers' threads report in any order
            self._metrics.kernel_compiles.inc(status.compiles - self._compiles)
            self._compiles = status.compiles
        self.on_status(status)
