"""Tenants: the teams that share a server, each with its keys and quotas."""

from hashlib import blake2s
from typing import NamedTuple

MAX_TENANTS = 256  # with the two below, and with those that a reload has removed
DEFAULT, ADMIN = 0, 1  # the indices of --api-key's tenant, which is everybody's with no keys; of --admin-key


class Tenant(NamedTuple):
    name: str
    id: int  # its place in the shared state. It lasts as long as the server, whatever a reload changes.
    cache_bytes: int | None = None
    max_caches: int | None = None  # by default, an even share
    queue_share: float | None = None
    shared_memory: bool = False


DEFAULT_TENANT, ADMIN_TENANT = Tenant("default", DEFAULT, shared_memory=True), Tenant("admin", ADMIN)


class Tenants(NamedTuple):
    """Who may use the server. It holds no key, only their digests."""

    by_digest: dict[bytes, Tenant]
    names: list[str]  # by id
    needs_key: bool

    def find(self, key: bytes) -> Tenant | None:
        """Looks up the digest, so the time taken tells nothing of any key."""
        return self.by_digest.get(digest_of(key))

    def active(self) -> set[Tenant]:
        """Those that can send work."""
        return set(self.by_digest.values()) - {ADMIN_TENANT} if self.needs_key else {DEFAULT_TENANT}


def digest_of(key: bytes) -> bytes:
    return blake2s(key).digest()
