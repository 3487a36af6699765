"""The messages between the supervisor and its child processes."""

from typing import NamedTuple

from attnd.settings import Settings
from attnd.tenants import Tenants

CONNECTION, ENGINE_LINK = 0, 1  # tags of the sockets that a worker is handed


class Status(NamedTuple):
    """From the engine, and passed on to the workers: once the device is open, and after each compile."""

    device: str
    device_name: str
    backend: str
    fallback: str | None
    compiles: int
    warm: bool  # the common kernels are compiled
    cache_bytes: int = 0  # the pool's capacity


class WorkerDrained(NamedTuple):
    """From the engine: the worker in that slot has disconnected, and all its requests have ended."""

    slot: int


class StartupFailed(NamedTuple):
    """From the engine: it cannot start, and trying again would not help."""

    reason: str


class StoredTenants(NamedTuple):
    """From the engine, at start: the state folder has caches of these. `TenantNames` answers it."""

    names: set[str]


class TenantNames(NamedTuple):
    """To the engine, also after each reload. The state folder knows tenants by name, since ids change."""

    by_id: list[str]


class SaveCaches(NamedTuple):
    """To the engine, at shutdown: once at the signal, and for the last time when no request is left."""

    is_last: bool


class CachesSaved(NamedTuple):
    """From the engine, for the last `SaveCaches`."""

    unsaved: int  # caches that the disk would not take whole


class WorkerConfig(NamedTuple):
    """A worker's first message. The settings hold the API key, so they cannot go on its command line."""

    settings: Settings
    slot: int
    status: Status | None
    tenants: Tenants  # sent again, alone, after a reload


class Started:
    """From a worker: it takes connections."""


class Shutdown:
    """To a worker: close the connections and exit."""
