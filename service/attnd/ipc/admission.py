"""Admission control: the limits --max-queue-requests and --max-queue-bytes, and each request's memory."""

from attnd.errors import ServiceError
from attnd.ipc.allocator import SharedAllocator
from attnd.ipc.arena import Arena, Block
from attnd.ipc.request_flags import fence
from attnd.ipc.shared_state import DRAINING, REFUSED_AT, SUPERVISOR, SharedState, now

PRESSURE_NANOSECONDS = 2 * 10**9  # how long the server counts as under pressure after a 429


class AdmissionController:
    """Counts requests and their bytes, from before the body is read until the response is sent.

    The limits are the whole server's. A worker counts a request first and reads the total after, so two
    workers that race for the last place may both refuse, but never both admit.
    """

    def __init__(self, arena: Arena, max_requests: int, max_bytes: int, slot: int = SUPERVISOR) -> None:
        self.arena, self.shared, self.slot = arena, SharedState(arena), slot
        self.allocator = SharedAllocator(arena, slot)
        self.max_requests, self.max_bytes = max_requests, max_bytes
        if slot == SUPERVISOR:
            self.shared.open_slot(slot)

    @property
    def requests(self) -> int:
        return self.shared.total(self.shared.requests)

    @property
    def bytes(self) -> int:
        return self.shared.total(self.shared.bytes)

    def admit(self, bounded: bool = True) -> "Lease":
        """Raises a 429 or a 503. A lease that is not `bounded` is never refused for its bytes."""
        lease = Lease(self, bounded)
        fence()
        if self.shared.server[DRAINING]:
            lease.release()
            raise draining()
        if self.requests > self.max_requests:
            lease.release()
            raise self.refusal(f"the queue holds its limit of {self.max_requests} requests")
        return lease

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


class Lease:
    """One admitted request, and its blocks of the arena. They are freed when its last holder releases it."""

    __slots__ = ("_admission", "_blocks", "_bounded", "_holders", "bytes")

    def __init__(self, admission: AdmissionController, bounded: bool = True) -> None:
        admission.shared.requests[admission.slot] += 1
        self._admission, self._bounded = admission, bounded
        self._blocks: list[Block] = []
        self.bytes = 0
        self._holders = 1

    def charge(self, size: int) -> None:
        """Counts bytes that the request holds, or raises a 429. A lone request always fits."""
        admission = self._admission
        self._count(size)
        if admission.bytes > admission.max_bytes and admission.requests > 1 and self._bounded:
            self._count(-size)
            raise self._full(size)

    def take(self, size: int) -> Block:
        self.charge(size)
        block = self._admission.allocator.allocate(size)
        if block is None:
            raise self._full(size)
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
            self._count(-self.bytes)
            self._admission.shared.requests[self._admission.slot] -= 1

    def _count(self, size: int) -> None:
        self.bytes += size
        self._admission.shared.bytes[self._admission.slot] += size

    def _full(self, size: int) -> ServiceError:
        admission = self._admission
        return admission.refusal(
            f"the request needs {size} more bytes, "
            f"but the queue holds {admission.bytes} of its {admission.max_bytes}"
        )
