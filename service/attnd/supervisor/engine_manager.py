"""Starts the engine, connects it to the workers, and restarts it when it dies or hangs."""

import asyncio
import json
import logging
import socket
from collections.abc import Callable
from typing import NoReturn

from attnd.errors import StartupError
from attnd.ipc.admission import AdmissionController
from attnd.ipc.commands import MAX_CACHES, MAX_REGIONS
from attnd.ipc.control import (
    CachesSaved,
    SaveCaches,
    StartupFailed,
    Status,
    StoredTenants,
    TenantNames,
    WorkerDrained,
)
from attnd.ipc.engine_client import EngineClient
from attnd.ipc.process import ChildProcess
from attnd.ipc.shared_state import CACHE_CAPACITY, ENGINE, ENGINE_GAUGES, NO_QUOTA, READY, SUPERVISOR
from attnd.metrics import Metrics
from attnd.parsing.tenants_file import load_tenants
from attnd.settings import Settings
from attnd.supervisor import self_test
from attnd.supervisor.watchdog import Watchdog, run_with_restarts
from attnd.tenants import MAX_TENANTS, Tenants

log = logging.getLogger(__name__)

START_SECONDS = 900  # to compile the common kernels with few cores and no cache


class EngineManager(EngineClient):
    """It is a client of the engine too, for the self-test."""

    def __init__(
        self, device: str, admission: AdmissionController, metrics: Metrics, settings: Settings | None = None
    ) -> None:
        super().__init__(admission)
        self.on_start: Callable[[], None] = lambda: None  # a new engine needs a link to each worker
        self.on_status: Callable[[Status], None] = lambda status: None
        self.on_tenants: Callable[[Tenants], None] = lambda tenants: None  # the state folder has added names
        self.on_drained: Callable[[int], None] = lambda slot: None  # that worker's link has closed
        self._device, self._settings = device, settings or Settings()
        self._shared, self._metrics = admission.shared, metrics
        self._child: ChildProcess | None = None
        self._drained: dict[int, asyncio.Event] = {}  # by slot, for each open link
        self._compiles = 0  # of the current process
        self._has_passed = False  # the self-test
        self._is_warm = False  # the current process
        self._saved: asyncio.Future[int | None] | None = None
        self._has_died = False  # a warm engine, since `start_saving`
        self.set_tenants(load_tenants(self._settings))

    def set_tenants(self, tenants: Tenants) -> None:
        """Puts their quotas where the engine reads them. Call it before any worker hears of the tenants."""
        self.tenants, shared, active = tenants, self._shared, tenants.active()
        with_regions = sum(tenant.shared_memory for tenant in active)
        for tenant in active:
            even_share = MAX_CACHES // len(active)
            shared.max_caches[tenant.id] = even_share if tenant.max_caches is None else tenant.max_caches
            shared.max_cache_bytes[tenant.id] = NO_QUOTA if tenant.cache_bytes is None else tenant.cache_bytes
            shared.max_regions[tenant.id] = MAX_REGIONS // with_regions if tenant.shared_memory else 0
        if self._child:
            self._child.send(TenantNames(tenants.names))

    def start_saving(self) -> None:
        self._has_died = False
        if self._child:
            self._child.send(SaveCaches(is_last=False))

    def finish_saving(self) -> asyncio.Future[int | None]:
        """Call it once no request is left. It gives how many are unsaved, or None if the engine died."""
        self._saved = asyncio.get_running_loop().create_future()
        if self._has_died and self._settings.state_dir is not None and not self._is_warm:
            self._saved.set_result(None)
        elif self._child and self._is_warm and self._settings.state_dir is not None:
            self._child.send(SaveCaches(is_last=True))
        else:  # an engine that is starting holds nothing that the folder lacks
            self._saved.set_result(0)
        return self._saved

    def open_link(self, slot: int) -> socket.socket | None:
        """Returns the worker's end of a new socket to the engine, or None while there is no engine."""
        if self._child is None:
            return None
        ours, theirs = socket.socketpair()
        with theirs:
            self._child.send_socket(slot, theirs)
        self._drained[slot] = asyncio.Event()
        return ours

    async def wait_drained(self, slot: int) -> None:
        """Waits until the engine can no longer touch the blocks of a worker that has died."""
        if slot in self._drained:
            await self._drained[slot].wait()

    async def supervise(self) -> NoReturn:
        """Runs until cancelled, or raises StartupError."""
        await run_with_restarts("the engine", self._run_process, self._metrics.engine_restarts)

    async def _run_process(self) -> bool:
        # A restart must not turn `auto` from a lost GPU to the CPU.
        device, settings = self.status.device if self.status else self._device, self._settings
        self._shared.open_slot(ENGINE)
        arguments = device, *map(json.dumps, (settings.cache_bytes, settings.spin_seconds, settings.tiers))
        self._child = child = await ChildProcess.start(
            "attnd.engine.main", self._arena, *arguments, computes=True
        )
        self._compiles, self._has_passed = 0, False
        own_link = self.open_link(SUPERVISOR)
        assert own_link is not None
        self.on_start()
        watchdog = Watchdog("the engine", START_SECONDS, settings.hang_seconds)
        watching = watchdog.watch(child, lambda: self._shared.heartbeats[ENGINE], self._update_readiness)
        tasks = [asyncio.create_task(watching)]
        try:
            await self.connect(own_link)
            while True:
                match await child.receive():
                    case Status() as status:
                        self._is_warm |= status.warm
                        self._publish(status)
                        if status.warm and len(tasks) == 1:
                            tasks.append(asyncio.create_task(self._run_self_test(child, status)))
                    case WorkerDrained(slot):
                        self._drained.pop(slot).set()
                        self.on_drained(slot)
                    case StoredTenants(names):
                        self._add_tenant_names(names)
                    case CachesSaved(unsaved):
                        self._end_saving(unsaved)
                    case StartupFailed(reason):
                        raise StartupError(reason)
        except EOFError:
            pass
        finally:
            self._has_died |= self._is_warm
            self._shared.server[READY], self._child, self._is_warm = False, None, False
            self._end_saving(None)
            for task in tasks:
                task.cancel()
            exit_status = await child.stop()
            for gauge in ENGINE_GAUGES:
                self._shared.server[gauge] = 0
            for tenant_id in range(len(self.tenants.names)):
                self._shared.cache_bytes[tenant_id] = self._shared.caches[tenant_id] = 0
            while self._drained:
                self._drained.popitem()[1].set()
        log.error("the engine died with status %d", exit_status)
        return self._has_passed

    def _add_tenant_names(self, stored: set[str]) -> None:
        """A tenant that has left the file keeps its stored caches until they expire, as after a reload."""
        names = self.tenants.names + sorted(stored.difference(self.tenants.names))
        if len(names) > MAX_TENANTS:
            raise StartupError(f"--tenants and the caches in --state-dir have over {MAX_TENANTS - 2} tenants")
        self.set_tenants(self.tenants._replace(names=names))
        self.on_tenants(self.tenants)

    def _end_saving(self, unsaved: int | None) -> None:
        if self._saved and not self._saved.done():
            self._saved.set_result(unsaved)

    def _update_readiness(self, silent_seconds: float) -> None:
        self._shared.server[READY] = self._has_passed and silent_seconds < self._settings.hang_seconds / 2

    async def _run_self_test(self, child: ChildProcess, status: Status) -> None:
        try:
            await self_test.run(self, self._admission)
        except Exception:
            log.exception("the engine failed its first request")
            child.process.kill()
        else:
            self._shared.server[READY] = self._has_passed = True
            log.info("ready on %s (%s), back end %s", status.device, status.device_name, status.backend)

    def _publish(self, status: Status) -> None:
        self.status, self._shared.server[CACHE_CAPACITY] = status, status.cache_bytes
        self._metrics.describe_build(status.device, status.backend, status.fallback)
        if status.compiles > self._compiles:  # the compiling threads report in any order
            self._metrics.kernel_compiles.inc(status.compiles - self._compiles)
            self._compiles = status.compiles
        self.on_status(status)
