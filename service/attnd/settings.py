"""How a server is configured."""

from dataclasses import dataclass, field
from typing import NamedTuple

from attnd_kernels.cgroups import usable_cores as usable_cores

DEFAULT_MAX_FLOPS = {"cuda": 1 << 50, "cpu": 1 << 42}


class TierSettings(NamedTuple):
    """The part of `Settings` that says where caches go besides the device."""

    host_cache_bytes: int = 0
    state_dir: str | None = None
    state_bytes: int | None = None
    sync_seconds: float = 5
    max_ttl_seconds: float | None = None  # which binds stored caches too


@dataclass(frozen=True, slots=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    device: str = "auto"
    max_body_bytes: int = 1 << 30
    max_flops: int | None = None  # by default, it depends on the device
    max_queue_bytes: int = 4 << 30
    max_queue_requests: int = 4096
    replica: str | None = None  # by default, made of the host's name and the port
    api_key: str | None = field(default=None, repr=False)
    cache_bytes: int | None = None  # by default, a share of the device's free memory
    workers: int | None = None  # by default, chosen from the cores
    stall_seconds: float = 30
    hang_seconds: float = 20
    spin_seconds: float | None = None  # by default, it depends on the device and the cores
    log_level: str = "info"
    drain_notice_seconds: float = 0
    drain_cache_seconds: float = 0
    shared_memory: str = "off"
    cors_origins: tuple[str, ...] = ()
    tenants: str | None = None  # the path of the file
    admin_key: str | None = field(default=None, repr=False)
    max_ttl_seconds: float | None = None
    host_cache_bytes: int = 0
    state_dir: str | None = None
    state_bytes: int | None = None  # by default, most of what that disk has free or the folder holds
    sync_seconds: float = 5
    drain_for: str = "unsaved"

    @property
    def tiers(self) -> TierSettings:
        return TierSettings(*(getattr(self, name) for name in TierSettings._fields))

    def flops_limit(self, device: str) -> int:
        return self.max_flops or DEFAULT_MAX_FLOPS[device.partition(":")[0]]


def spin_seconds_for(given: float | None, device: str) -> float:
    """How long to busy-poll after a request. Waking an idle core takes as long as a GPU's decode step."""
    if given is not None:
        return given
    return 0.002 if device.startswith("cuda") and usable_cores() >= 8 else 0
