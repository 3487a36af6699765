"""How a server is configured."""

from dataclasses import dataclass, field

DEFAULT_MAX_FLOPS = {"cuda": 1 << 50, "cpu": 1 << 42}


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

    def flops_limit(self, device: str) -> int:
        return self.max_flops or DEFAULT_MAX_FLOPS[device.partition(":")[0]]
