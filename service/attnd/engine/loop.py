"""The engine's loop: receive the requests that came while the device was busy, and run them."""

import contextlib
import gc
import os
import select
import sys
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import NoReturn

import torch

from attnd.device import describe, open_device
from attnd.engine import heartbeat
from attnd.engine.kv_cache.block_pool import BlockPool, reserve_memory
from attnd.engine.scheduler import Scheduler
from attnd.engine.task import Arrival
from attnd.ipc.admission import AdmissionController
from attnd.ipc.channel import WorkerConnection
from attnd.ipc.control import Status, WorkerDrained
from attnd.ipc.messages import InvokeTemplate, OutputsResized
from attnd.ipc.process import ParentLink
from attnd.ipc.shared_state import CACHE_BYTES, ENGINE, SharedState, now
from attnd.metrics import Metrics
from attnd.settings import spin_seconds_for
from attnd_kernels.dispatch import Dispatcher

HEARTBEAT_SECONDS = 0.1


class EngineLoop:
    def __init__(
        self,
        parent: ParentLink,
        device: str,
        cache_bytes: int | None = None,
        spin_seconds: float | None = None,
    ) -> None:
        self._parent, self._shared = parent, SharedState(parent.arena)
        self._device = open_device(device)
        self._dispatcher = Dispatcher(self._device)
        self._spin_ns, self._spin_until = int(1e9 * spin_seconds_for(spin_seconds, str(self._device))), 0
        publish_used = partial(self._shared.server.__setitem__, CACHE_BYTES)
        self._pool = BlockPool(*reserve_memory(self._device, cache_bytes), publish_used)
        self._workers: dict[int, WorkerConnection] = {}  # by file descriptor
        self._draining: list[WorkerConnection] = []  # disconnected, with requests that have yet to end
        self._woken, self._wake = os.pipe()  # for side threads to wake the loop
        os.set_blocking(self._wake, False)
        metrics = Metrics(AdmissionController(parent.arena, 0, 0, ENGINE))
        self._scheduler = Scheduler(
            self._dispatcher,
            parent.arena,
            self._pool,
            metrics,
            self._wake_up,
            lambda: self._report(warm=True),
        )

    def run(self) -> NoReturn:
        self._report(warm=False)
        self._dispatcher.warm_up()
        if self._device.type == "cuda":
            torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # float64 leaves cores for serving
        # The loop gives up the GIL at every torch call, and must not wait 5 ms to get it from a compiler.
        sys.setswitchinterval(1e-4)
        gc.freeze()  # a full collection of torch's objects would stall the loop
        gc.set_threshold(20_000)  # or young collections would scan a round's tasks, which are all alive
        self._report(warm=True)
        while True:
            heartbeat.beat(self._shared)
            if arrivals := self._receive():
                self._scheduler.submit(arrivals)  # plain decode steps run here, and the rest are queued
            self._scheduler.caches.expire()  # after `submit`, since a request that waited counts as a use
            self._scheduler.step()
            if arrivals:
                self._spin_until = now() + self._spin_ns
            if self._draining:
                self._report_drained()

    def _receive(self) -> list[Arrival]:
        """All that the workers have sent, oldest first. It waits only if there is nothing to run."""
        workers, handoff = self._workers, self._parent.handoff.fileno()
        behind = [fd for fd, worker in workers.items() if worker.unsent]
        timeout = 0 if now() <= self._spin_until or self._scheduler.has_work() else HEARTBEAT_SECONDS
        readable, writable, _ = select.select([*workers, self._woken, handoff], behind, [], timeout)
        for fd in writable:
            workers[fd].flush()
        arrivals: list[Arrival] = []
        for fd in readable:
            if fd in workers:
                arrivals += self._read(workers[fd])
            elif fd == handoff:
                worker = WorkerConnection(*self._parent.receive_socket())
                workers[worker.socket.fileno()] = worker
            else:
                os.read(self._woken, 1 << 16)
        return sorted(arrivals, key=attrgetter("sent_at"))

    def _read(self, worker: WorkerConnection) -> Iterator[Arrival]:
        for batch in worker.receive():
            for sent_at, message in batch:
                if type(message) is tuple:
                    yield Arrival(sent_at, InvokeTemplate._make(message), worker)
                elif isinstance(message, OutputsResized):
                    self._scheduler.resized(message)
                else:
                    yield Arrival(sent_at, message, worker)
        if worker.is_gone:
            self._workers.pop(worker.socket.fileno()).socket.close()
            self._draining.append(worker)
            self._scheduler.cancel_all(worker)

    def _report_drained(self) -> None:
        for worker in [worker for worker in self._draining if not self._scheduler.serves(worker)]:
            self._draining.remove(worker)
            self._parent.send(WorkerDrained(worker.slot))

    def _wake_up(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes it too
            os.write(self._wake, b".")

    def _report(self, warm: bool) -> None:
        device, dispatcher = self._device, self._dispatcher
        figures = dispatcher.backend, dispatcher.fallback, dispatcher.compiles, warm, self._pool.capacity
        self._parent.send(Status(str(device), describe(device), *figures))
