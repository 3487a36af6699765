"""The engine's loop: receive the requests that came while the device was busy, and run them."""

import contextlib
import gc
import os
import select
import sys
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch

from attnd.device import describe, open_device
from attnd.engine import heartbeat
from attnd.engine.cost_model import COST_MODELS
from attnd.engine.kv_cache.block_pool import BlockPool, reserve_memory
from attnd.engine.scheduler import Scheduler
from attnd.engine.task import Arrival, TaskCoroutine
from attnd.engine.tiers.sync import StateSync
from attnd.ipc.admission import AdmissionController
from attnd.ipc.channel import WorkerConnection
from attnd.ipc.control import CachesSaved, Status, StoredTenants, TenantNames, WorkerDrained
from attnd.ipc.messages import InvokeTemplate, OutputsResized
from attnd.ipc.process import ParentLink
from attnd.ipc.shared_state import CACHE_BYTES, ENGINE, SharedState, now
from attnd.metrics import Metrics
from attnd.settings import TierSettings, spin_seconds_for, usable_cores
from attnd_kernels.dispatch import Dispatcher

HEARTBEAT_MILLISECONDS = 100


class EngineLoop:
    def __init__(
        self,
        parent: ParentLink,
        device: str,
        cache_bytes: int | None = None,
        spin_seconds: float | None = None,
        tiers: Sequence[Any] = (),  # the fields of `TierSettings`
    ) -> None:
        self._parent, self._shared = parent, SharedState(parent.arena)
        self._device = open_device(device)
        self._dispatcher = Dispatcher(self._device)
        self._spin_ns, self._spin_until = int(1e9 * spin_seconds_for(spin_seconds, str(self._device))), 0
        self._exchange_ns = int(1e9 * COST_MODELS[self._device.type].slice_seconds)
        publish_used = partial(self._shared.server.__setitem__, CACHE_BYTES)
        self._pool = BlockPool(*reserve_memory(self._device, cache_bytes), publish_used)
        tier_settings = TierSettings(*tiers)
        # The sync's timers are looked at whenever the loop wakes.
        self._sleep_milliseconds = min(HEARTBEAT_MILLISECONDS, tier_settings.sync_seconds * 1000 / 16)
        self._tenant_names: list[str] = []
        self._workers: dict[int, WorkerConnection] = {}  # by file descriptor
        self._gone: list[WorkerConnection] = []  # disconnected during this pass
        self._draining: list[WorkerConnection] = []  # disconnected, with requests that have yet to end
        self._woken, self._wake = os.pipe()  # for side threads to wake the loop
        os.set_blocking(self._wake, False)
        self._poll = select.poll()  # `select.select` fails on a descriptor past 1023
        for descriptor in self._woken, parent.handoff.fileno(), parent.socket.fileno():
            self._poll.register(descriptor, select.POLLIN)
        metrics = Metrics(AdmissionController(parent.arena, 0, 0, ENGINE))
        self._scheduler = Scheduler(
            self._dispatcher,
            parent.arena,
            self._pool,
            metrics,
            self._wake_up,
            lambda: self._report(warm=True),
            tier_settings,
        )

    def run(self) -> NoReturn:
        self._report(warm=False)
        self._dispatcher.warm_up()
        self._scheduler.tiers.load(self._name_tenants)  # only now, since its caches' idle time starts to run
        threads = min(torch.get_num_threads(), usable_cores())  # torch does not see a container's quota
        # On a GPU the threads run only float64, which must leave cores for serving.
        torch.set_num_threads(max(threads // 2, 1) if self._device.type == "cuda" else threads)
        # The loop gives up the GIL at every torch call, and must not wait 5 ms to get it from a compiler.
        sys.setswitchinterval(1e-4)
        gc.freeze()  # a full collection of torch's objects would stall the loop
        gc.set_threshold(20_000)  # or young collections would scan a round's tasks, which are all alive
        self._report(warm=True)
        while True:
            heartbeat.beat(self._shared)
            if arrivals := self._receive():
                self._scheduler.submit(arrivals)
            while self._gone:  # after `submit`, which may have had their last requests
                self._draining.append(self._gone.pop())
                self._scheduler.cancel_all(self._draining[-1])
            self._scheduler.step()
            if arrivals:
                self._spin_until = now() + self._spin_ns
            if self._draining:
                self._report_drained()

    def _receive(self) -> list[Arrival]:
        """All that the workers have sent, oldest first. It waits only if there is nothing to run."""
        timeout = 0 if now() <= self._spin_until or self._scheduler.has_work() else self._sleep_milliseconds
        arrivals: list[Arrival] = []
        until = 0
        # A socket holds about 200 KB. At that much for each pass, a large message would hold up the rest.
        while self._exchange(timeout, arrivals) and now() < (until := until or now() + self._exchange_ns):
            timeout = 1
        return sorted(arrivals, key=attrgetter("sent_at")) if len(arrivals) > 1 else arrivals

    def _exchange(self, milliseconds: float, arrivals: list[Arrival]) -> bool:
        """Reads and writes each socket that is ready, once. Returns whether one is midway in a message."""
        workers, is_midway = self._workers, False
        for worker in workers.values():
            if worker.unsent:
                self._poll.modify(worker.socket, select.POLLIN | select.POLLOUT)
        for fd, events in self._poll.poll(milliseconds):
            if fd in workers:
                worker = workers[fd]
                if events & select.POLLOUT:
                    self._poll.modify(fd, select.POLLIN)
                    worker.flush()
                self._read(worker, arrivals)
                is_midway |= worker.is_midway
            elif fd == self._woken:
                os.read(self._woken, 1 << 16)
            elif fd == self._parent.socket.fileno():
                self._read_parent()
            else:
                worker = WorkerConnection(*self._parent.receive_socket())
                workers[worker.socket.fileno()] = worker
                self._poll.register(worker.socket, select.POLLIN)
        return is_midway

    def _read(self, worker: WorkerConnection, arrivals: list[Arrival]) -> None:
        for batch in worker.receive():
            for sent_at, tenant, message in batch:
                if type(message) is tuple:
                    arrivals.append(Arrival(sent_at, InvokeTemplate._make(message), worker, tenant))
                elif isinstance(message, OutputsResized):
                    self._scheduler.resized(message)
                else:
                    arrivals.append(Arrival(sent_at, message, worker, tenant))
        if worker.is_gone:
            self._poll.unregister(worker.socket)
            self._workers.pop(worker.socket.fileno()).socket.close()
            self._gone.append(worker)

    def _read_parent(self) -> None:
        sync = self._scheduler.tiers.sync
        for message in self._parent.receive():
            if isinstance(message, TenantNames):
                self._tenant_names[:] = message.by_id
            elif sync and message.is_last:
                self._scheduler.run_in_background(self._save_and_report(sync))
            elif sync:
                sync.hurry()

    def _save_and_report(self, sync: StateSync) -> TaskCoroutine[None]:
        self._parent.send(CachesSaved((yield from sync.close())))

    def _name_tenants(self, stored: set[str]) -> list[str]:
        """Every tenant's name by its id, those included. A reload changes the list in place."""
        self._parent.send(StoredTenants(stored))
        while not (self._tenant_names and stored.issubset(self._tenant_names)):
            self._read_parent()
        return self._tenant_names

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
