"""Keeps the HTTP workers running, and hands each new connection to the worker that has the fewest.

Workers that shared the listening socket would each keep whatever they happened to accept, and one that woke
first could take a whole pool of long-lived connections.
"""

import asyncio
import logging
import socket
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import NoReturn

from attnd.errors import StartupError
from attnd.ipc.admission import AdmissionController
from attnd.ipc.allocator import ChunkHeap
from attnd.ipc.control import CONNECTION, ENGINE_LINK, Shutdown, Started, Status, WorkerConfig
from attnd.ipc.process import ChildProcess
from attnd.ipc.shared_state import FIRST_WORKER, SLOTS, now
from attnd.metrics import Metrics
from attnd.offload.pool import OffloadPool, PoolProxy
from attnd.parsing.tenants_file import load_tenants
from attnd.settings import Settings
from attnd.supervisor.engine_manager import EngineManager
from attnd.supervisor.watchdog import Watchdog, run_with_restarts
from attnd.tenants import Tenants

log = logging.getLogger(__name__)

START_SECONDS = 120
SLOW_NANOSECONDS = 10**9  # a worker with an older heartbeat is the last choice for a connection


@dataclass(slots=True, eq=False)
class WorkerProcess:
    slot: int
    child: ChildProcess
    has_started: bool = False
    assigned: int = 0  # connections since it started


class WorkerManager:
    def __init__(
        self,
        settings: Settings,
        admission: AdmissionController,
        metrics: Metrics,
        engine: EngineManager,
        offload: OffloadPool,
    ) -> None:
        self._settings, self._arena, self._shared = settings, admission.arena, admission.shared
        self._metrics, self._engine, self._offload = metrics, engine, offload
        self._workers: list[WorkerProcess] = []
        self._slots: set[int] = set()  # process slots in use
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_shutting_down = False
        engine.on_start, engine.on_status, engine.on_drained = self._link_all, self._broadcast, self._kill
        engine.on_tenants = self._broadcast

    async def accept_connections(self, listener: socket.socket) -> NoReturn:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)
                continue
            await self._assign(connection)

    async def supervise_one(self) -> NoReturn:
        """Keeps one worker running until cancelled, or raises StartupError."""
        await run_with_restarts("a worker", self._run_process, self._metrics.worker_restarts)

    def shut_down(self) -> None:
        """Tells each worker to close its connections and exit."""
        self._is_shutting_down = True
        self._broadcast(Shutdown())

    def reload_tenants(self) -> None:
        """A bad file leaves the old one in force. Requests under way end under the old keys."""
        try:
            tenants = load_tenants(self._settings, self._engine.tenants.names)
        except StartupError as error:
            self._metrics.count_reload("refused")
            log.error("%s; the tenants stay as they were", error)
            return
        self._engine.set_tenants(tenants)
        self._broadcast(tenants)
        self._metrics.count_reload("ok")
        log.info("read --tenants again: %d tenants", len(tenants.active()))

    def count_serving(self) -> int:
        return sum(worker.has_started for worker in self._workers)

    async def _assign(self, connection: socket.socket) -> None:
        with connection:
            while not (self._is_shutting_down or self._try_assign(connection)):
                await asyncio.sleep(0.01)

    def _try_assign(self, connection: socket.socket) -> bool:
        heartbeats, closed, slow = self._shared.heartbeats, self._shared.closed, now() - SLOW_NANOSECONDS
        started = [worker for worker in self._workers if worker.has_started]
        for worker in sorted(started, key=lambda w: (heartbeats[w.slot] < slow, w.assigned - closed[w.slot])):
            if worker.child.send_socket(CONNECTION, connection):
                worker.assigned += 1
                return True
        return False

    async def _run_process(self) -> bool:
        """Returns, once the worker has died, whether it had started."""
        while not (free := set(range(FIRST_WORKER, SLOTS)) - self._slots):
            await asyncio.sleep(0.1)
        slot = min(free)
        self._slots.add(slot)
        self._shared.open_slot(slot)
        worker = WorkerProcess(slot, await ChildProcess.start("attnd.api.main", self._arena))
        self._workers.append(worker)
        worker.child.send(WorkerConfig(self._settings, slot, self._engine.status, self._engine.tenants))
        self._link(worker)
        proxy = PoolProxy(self._offload, worker.child.send)
        watchdog = Watchdog("a worker", START_SECONDS, self._settings.hang_seconds)
        watching = asyncio.create_task(watchdog.watch(worker.child, lambda: self._shared.heartbeats[slot]))
        try:
            while True:
                if isinstance(message := await worker.child.receive(), Started):
                    worker.has_started = not self._is_shutting_down  # or it may have missed `Shutdown`
                else:
                    proxy.receive(message)
        except EOFError:
            for kind, untaken in worker.child.take_back_sockets():
                if kind == CONNECTION:
                    self._spawn(self._assign(untaken))
                else:
                    untaken.close()
        finally:
            self._workers.remove(worker)
            watching.cancel()
            exit_status = await worker.child.stop()
        self._spawn(self._free_slot(slot, proxy))
        if self._is_shutting_down:
            await asyncio.Future()  # it is not to be restarted
        log.error("a worker died with status %d", exit_status)
        return worker.has_started

    async def _free_slot(self, slot: int, proxy: PoolProxy) -> None:
        """Frees a dead worker's blocks, once neither the engine nor an offload process can write them."""
        await proxy.close()
        await self._engine.wait_drained(slot)
        ChunkHeap(self._arena).release_all(slot)
        self._shared.clear_slot(slot)
        self._slots.remove(slot)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _link(self, worker: WorkerProcess) -> None:
        if link := self._engine.open_link(worker.slot):
            with link:
                if not worker.child.send_socket(ENGINE_LINK, link):  # only a hung worker refuses
                    worker.child.process.kill()

    def _kill(self, slot: int) -> None:
        """A worker that outlived its link would refuse every request until the next engine starts."""
        for worker in self._workers:
            if worker.slot == slot:
                worker.child.process.kill()

    def _link_all(self) -> None:
        for worker in self._workers:
            self._link(worker)

    def _broadcast(self, message: Status | Tenants | Shutdown) -> None:
        for worker in self._workers:
            worker.child.send(message)
