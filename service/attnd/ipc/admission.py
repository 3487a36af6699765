"""Admission control: the limits --max-queue-requests and --max-queue-bytes, and each request's memory."""

import contextlib
from collections.abc import Iterator

from attnd.errors import ServiceError
from attnd.ipc.allocator import RecyclingAllocator
from attnd.ipc.arena import Arena, Block
from attnd.ipc.request_flags import fence
from attnd.ipc.shared_state import DRAINING, REFUSED_AT, SUPERVISOR, SharedState, now
from attnd.tenants import ADMIN, DEFAULT_TENANT, Tenant

PRESSURE_NANOSECONDS = 2 * 10**9  # how long the server counts as under pressure after a 429
# An eighth of the queue's bytes is kept for small requests. With the default limits that holds a full queue
# of them, so no number of large uploads can shut out a decode step.
SMALL_BYTES, RESERVE_DIVISOR = 128 << 10, 8


class AdmissionController:
    """Counts requests and their bytes, from before the body is read until the response is sent.

    The limits are the whole server's. A worker counts a request first and reads the total after, so two
    workers that race for the last place may both refuse, but never both admit.
    """

    def __init__(self, arena: Arena, max_requests: int, max_bytes: int, slot: int = SUPERVISOR) -> None:
        self.arena, self.shared, self.slot = arena, SharedState(arena), slot
        self.allocator = RecyclingAllocator(arena, slot)
        self.max_requests, self.max_bytes = max_requests, max_bytes
        if slot == SUPERVISOR:
            self.shared.open_slot(slot)

    @property
    def requests(self) -> int:
        return self.shared.total(self.shared.requests)

    @property
    def bytes(self) -> int:
        return self.shared.total(self.shared.bytes)

    def admit(self, bounded: bool = True, tenant: Tenant = DEFAULT_TENANT) -> "Lease":
        """Raises a 429 or a 503. A lease that is not `bounded` is never refused for its bytes."""
        lease = Lease(self, bounded and tenant.id != ADMIN, tenant)
        fence()
        try:
            if self.shared.server[DRAINING]:
                raise draining()
            # If the reserve can hold every admitted request, this one's small charges need no further check.
            requests = self.requests
            fits_reserve = requests * SMALL_BYTES * RESERVE_DIVISOR <= self.max_bytes
            if share := tenant.queue_share:
                its_requests = self.shared.total(self.shared.tenant_requests[tenant.id])
                if its_requests > (limit := max(int(share * self.max_requests), 1)):
                    raise _past_share(tenant, f"{limit} requests")
                fits_reserve &= its_requests * SMALL_BYTES * RESERVE_DIVISOR <= share * self.max_bytes
            if requests > self.max_requests and tenant.id != ADMIN:  # who is needed most when it is full
                raise self.refusal(f"the queue holds its limit of {self.max_requests} requests")
        except ServiceError:
            lease.release()
            raise
        lease.unchecked_bytes = SMALL_BYTES if fits_reserve else 0
        return lease

    def is_alone(self) -> bool:
        """Whether the whole server has one request, and this process has it."""
        return self.shared.requests[self.slot] == 1 and self.requests == 1

    def refusal(self, cause: str) -> ServiceError:
        self.shared.server[REFUSED_AT] = now()
        return ServiceError("overloaded", f"{cause}: try again shortly")

    def is_under_pressure(self) -> bool:
        """Whether another request wants, or may soon want, the memory that a slow client holds."""
        server = self.shared.server
        if server[DRAINING] or (server[REFUSED_AT] and now() - server[REFUSED_AT] < PRESSURE_NANOSECONDS):
            return True
        return 2 * self.requests > self.max_requests or 2 * self.bytes > self.max_bytes


def draining() -> ServiceError:
    return ServiceError("unavailable", "the server is shutting down and ran nothing: try another, or later")


def _past_share(tenant: Tenant, limit: str) -> ServiceError:
    cause = f"the tenant {tenant.name} has used its queue_share of {tenant.queue_share:g}, which is {limit}"
    return ServiceError("overloaded", f"{cause}: try again shortly")


def _fits(own: int, total: int, requests: int, limit: int) -> bool:
    """Whether a request may hold `own` bytes, when that many `requests` would then hold `total`."""
    reserved = limit // RESERVE_DIVISOR
    if total <= limit - reserved:
        return True
    if own <= SMALL_BYTES and (total <= limit or requests * SMALL_BYTES <= reserved):
        return True
    return total - own <= min((requests - 1) * SMALL_BYTES, reserved)  # it is alone, but for small ones


class Lease:
    """One admitted request, and its blocks of the arena. They are freed when its last holder releases it."""

    __slots__ = (
        "_admission",
        "_blocks",
        "_bounded",
        "_holders",
        "_rows",
        "_slot",
        "bytes",
        "tenant",
        "unchecked_bytes",
    )

    def __init__(
        self, admission: AdmissionController, bounded: bool = True, tenant: Tenant = DEFAULT_TENANT
    ) -> None:
        self._admission, self._bounded, self.tenant = admission, bounded, tenant
        self._blocks: list[Block] = []
        self.bytes = self.unchecked_bytes = 0
        self._holders = 1
        # The rows of the shared state that count its requests and its bytes: the server's, and its tenant's.
        shared, self._slot = admission.shared, admission.slot
        self._rows = [(shared.requests, shared.bytes)]
        if tenant.queue_share:
            self._rows.append((shared.tenant_requests[tenant.id], shared.tenant_bytes[tenant.id]))
        for requests, _ in self._rows:
            requests[self._slot] += 1

    def charge(self, size: int, may_refuse: bool = True) -> None:
        """Counts bytes that the request holds, or raises a 429. A lone request always fits."""
        self._count(size)
        if (
            self.bytes > self.unchecked_bytes
            and may_refuse
            and self._bounded
            and (refusal := self._refusal(size))
        ):
            self._count(-size)
            raise refusal

    @contextlib.contextmanager
    def charged(self, size: int, may_refuse: bool = True) -> Iterator[None]:
        """As `charge`, for memory that is held only inside."""
        self.charge(size, may_refuse)
        try:
            yield
        finally:
            self._count(-size)

    def take(self, size: int, may_refuse: bool = True) -> Block:
        self.charge(size, may_refuse)
        block = self._admission.allocator.allocate(size)
        if block is None:
            raise self._full(size, self._admission.bytes - size)
        self._blocks.append(block)
        return block

    def shrink(self, block: Block, size: int) -> Block:
        smaller = self._admission.allocator.shrink(block, size)
        self._blocks[self._blocks.index(block)] = smaller
        self._count(size - block.size)
        return smaller

    def give_back(self, block: Block) -> None:
        self._blocks.remove(block)
        self._admission.allocator.free(block)
        self._count(-block.size)

    def hold(self) -> None:
        """Adds a holder: the engine may still use the blocks after the client has had a timeout."""
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            for block in self._blocks:
                self._admission.allocator.free(block)
            for requests, sizes in self._rows:
                sizes[self._slot] -= self.bytes
                requests[self._slot] -= 1
            self.bytes = 0

    def _count(self, size: int) -> None:
        self.bytes += size
        for _, sizes in self._rows:
            sizes[self._slot] += size

    def _refusal(self, size: int) -> ServiceError | None:
        admission, shared, tenant = self._admission, self._admission.shared, self.tenant
        if tenant.queue_share:
            limit = int(tenant.queue_share * admission.max_bytes)
            used = (
                shared.total(shared.tenant_bytes[tenant.id]),
                shared.total(shared.tenant_requests[tenant.id]),
            )
            if not _fits(self.bytes, *used, limit):
                return _past_share(tenant, f"{limit} bytes")
        total, limit = admission.bytes, admission.max_bytes
        if _fits(self.bytes, total, admission.requests, limit):
            return None
        return self._full(size, total - size)

    def _full(self, size: int, held: int) -> ServiceError:
        limit = self._admission.max_bytes
        return self._admission.refusal(
            f"the request needs {size} more bytes, but the queue holds {held} of its {limit}, "
            f"and keeps {limit // RESERVE_DIVISOR} for small requests"
        )
