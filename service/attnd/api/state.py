"""What the routes of one worker share."""

import asyncio
from time import perf_counter

from starlette.types import Scope

from attnd.api.http.connection import connection_of
from attnd.api.http.slow_clients import StallPolicy
from attnd.api.templates import TemplateCache
from attnd.errors import ServiceError
from attnd.ipc.admission import AdmissionController, Lease, draining
from attnd.ipc.engine_client import EngineClient
from attnd.ipc.shared_state import DRAINING, RETIRING
from attnd.metrics import Metrics
from attnd.offload.client import OffloadClient
from attnd.offload.pool import OffloadPool
from attnd.parsing.tenants_file import load_tenants
from attnd.settings import Settings
from attnd.tenants import Tenants


class BusyPoller:
    """Keeps the event loop from sleeping for a moment, when a lone client is likely to come straight back."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._until: float | None = None

    def stay_awake(self) -> None:
        was_awake, self._until = self._until is not None, perf_counter() + self.seconds
        if not was_awake:
            self._spin(asyncio.get_running_loop())

    def _spin(self, loop: asyncio.AbstractEventLoop) -> None:
        """A loop that has a callback to run polls its sockets without sleeping."""
        if self._until is not None and perf_counter() < self._until:
            loop.call_soon(self._spin, loop)
        else:
            self._until = None


class AppState:
    def __init__(
        self,
        settings: Settings,
        replica: str,
        admission: AdmissionController,
        engine: EngineClient,
        offload: OffloadClient | OffloadPool,  # the pool itself in a program that has no supervisor
        metrics: Metrics,
        tenants: Tenants | None = None,
    ) -> None:
        self.settings, self.replica = settings, replica
        self.admission, self.arena = admission, admission.arena
        self.engine, self.offload, self.metrics = engine, offload, metrics
        self.templates, self.poller = TemplateCache(self.arena), BusyPoller()
        self.set_tenants(tenants or load_tenants(settings))

    def set_tenants(self, tenants: Tenants) -> None:
        self.tenants, self.metrics.tenant_names = tenants, tenants.names

    def admit(self, scope: Scope, bounded: bool = True) -> Lease:
        self.engine.require_ready()
        connection = connection_of(scope)
        lease = connection.lease = self.admission.admit(bounded, connection.tenant)
        self.stay_awake_if_alone()
        return lease

    def stay_awake_if_alone(self) -> None:
        if self.poller.seconds and self.admission.is_alone():  # with more, other processes need the cores
            self.poller.stay_awake()

    def require_ready(self) -> None:
        """Readiness as a proxy should see it. A server that is retiring is not ready, and yet serves."""
        if self.admission.shared.server[DRAINING]:
            raise draining()
        self.require_not_retiring()
        self.engine.require_ready()

    def require_not_retiring(self) -> None:
        if self.admission.shared.server[RETIRING]:
            raise ServiceError("unavailable", "the server is shutting down and makes no caches: try another")

    def stall_policy(self) -> StallPolicy:
        return StallPolicy(self.settings.stall_seconds, self.admission.is_under_pressure())
