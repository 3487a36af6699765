"""The supervisor's side of the HTTP workers: keeps them running, and deals the connections out to them.

Workers that shared the listening socket would each keep whatever they happened to accept, and one that woke
first could take a whole pool of long-lived connections.
"""

import asyncio
import logging
import socket
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import NoReturn

from attnd.api.codec_pool import CodecPool, Lender
from attnd.api.messages import CONNECTION, ENGINE_LINK, Finish, Started, Welcome
from attnd.engine.board import FIRST_WORKER, SEATS, now
from attnd.engine.child import Child
from attnd.engine.heap import Heap
from attnd.engine.messages import Status
from attnd.engine.queue import Queue
from attnd.engine.supervisor import Engine
from attnd.engine.vigil import MAX_FAILED_STARTS, Vigil
from attnd.errors import StartupError
from attnd.metrics import Metrics
from attnd.settings import Settings

log = logging.getLogger(__name__)

START_SECONDS = 120
SLOW_NANOSECONDS = 10**9  # since its last beat, after which a worker gets connections only if all are so


@dataclass(slots=True, eq=False)
class Worker:
    seat: int
    child: Child
    has_started: bool = False
    dealt: int = 0  # connections, ever


class Workers:
    def __init__(
        self, settings: Settings, queue: Queue, metrics: Metrics, engine: Engine, codecs: CodecPool
    ) -> None:
        self._settings, self._arena, self._board = settings, queue.arena, queue.board
        self._metrics, self._engine, self._codecs = metrics, engine, codecs
        self._workers: list[Worker] = []
        self._seats: set[int] = set()  # that are taken
        self._chores: set[asyncio.Task[None]] = set()
        self._is_finishing = False
        engine.on_start, engine.on_status, engine.on_forgotten = self._link_all, self._tell_all, self._kill

    async def deal(self, listener: socket.socket) -> NoReturn:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)
                continue
            await self._deal_one(connection)

    async def keep_one(self) -> NoReturn:
        """Runs until cancelled, or raises StartupError."""
        failed_starts = 0
        while True:
            failed_starts = 0 if await self._run_one_process() else failed_starts + 1
            if self._is_finishing:
                await asyncio.Future()
            if failed_starts == MAX_FAILED_STARTS:
                raise StartupError(f"a worker failed to start {failed_starts} times in a row: see the log")
            await asyncio.sleep(failed_starts / 2)
            self._metrics.worker_restarts.inc()

    def finish(self) -> None:
        """Lets each close its connections and exit."""
        self._is_finishing = True
        self._tell_all(Finish())

    def count_serving(self) -> int:
        return sum(worker.has_started for worker in self._workers)

    async def _deal_one(self, connection: socket.socket) -> None:
        with connection:
            while not (self._is_finishing or self._hand_over(connection)):
                await asyncio.sleep(0.01)

    def _hand_over(self, connection: socket.socket) -> bool:
        beats, closed, slow = self._board.beats, self._board.closed, now() - SLOW_NANOSECONDS
        started = [worker for worker in self._workers if worker.has_started]
        for worker in sorted(started, key=lambda w: (beats[w.seat] < slow, w.dealt - closed[w.seat])):
            if worker.child.hand(CONNECTION, connection):
                worker.dealt += 1
                return True
        return False

    async def _run_one_process(self) -> bool:
        """Returns, once the worker has died, whether it had started."""
        while not (free := set(range(FIRST_WORKER, SEATS)) - self._seats):
            await asyncio.sleep(0.1)
        seat = min(free)
        self._seats.add(seat)
        self._board.open_seat(seat)
        worker = Worker(seat, await Child.start("attnd.api.worker", self._arena))
        self._workers.append(worker)
        worker.child.send(Welcome(self._settings, seat, self._engine.status))
        self._link(worker)
        lender, watching = Lender(self._codecs, worker.child.send), asyncio.create_task(self._watch(worker))
        try:
            while True:
                if isinstance(message := await worker.child.receive(), Started):
                    worker.has_started = not self._is_finishing  # or it may have missed `Finish`
                else:
                    lender.receive(message)
        except EOFError:
            for kind, untaken in worker.child.take_back():
                if kind == CONNECTION:
                    self._spawn(self._deal_one(untaken))
                else:
                    untaken.close()
        finally:
            self._workers.remove(worker)
            watching.cancel()
            exit_status = await worker.child.stop()
        if not self._is_finishing:
            log.error("a worker died with status %d", exit_status)
        self._spawn(self._clear(seat, lender))
        return worker.has_started

    async def _watch(self, worker: Worker) -> None:
        vigil, hang_seconds = Vigil(self._board, worker.seat), self._settings.hang_seconds
        while (still := await vigil.seconds_still()) < (hang_seconds if vigil.has_begun else START_SECONDS):
            pass
        log.error("a worker has made no progress for %.0f s, and is killed", still)
        worker.child.process.kill()

    async def _clear(self, seat: int, lender: Lender) -> None:
        """A dead worker's blocks are free only once nobody else can write to them."""
        await lender.close()
        await self._engine.forgotten(seat)
        Heap(self._arena).release_all(seat)
        self._board.clear_seat(seat)
        self._seats.remove(seat)

    def _spawn(self, chore: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    def _link(self, worker: Worker) -> None:
        if link := self._engine.link(worker.seat):
            with link:
                if not worker.child.hand(ENGINE_LINK, link):  # it is hung
                    worker.child.process.kill()

    def _kill(self, seat: int) -> None:
        """One that has lost its link, and lives, would refuse all its callers until the next engine."""
        for worker in self._workers:
            if worker.seat == seat:
                worker.child.process.kill()

    def _link_all(self) -> None:
        for worker in self._workers:
            self._link(worker)

    def _tell_all(self, message: Status | Finish) -> None:
        for worker in self._workers:
            worker.child.send(message)
