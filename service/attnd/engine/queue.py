"""The bounds on admitted requests, and the memory that each of them holds."""

from attnd.engine.arena import Arena, Block
from attnd.engine.board import DRAINING, REFUSED_AT, SUPERVISOR, Board, now
from attnd.engine.heap import SharedAllocator
from attnd.engine.tickets import fence
from attnd.errors import ServiceError

PRESSED_NANOSECONDS = 2 * 10**9  # after a refusal


class Queue:
    """Counts requests and their bytes, from before the body is read until the answer is sent.

    The bounds are the whole server's. A worker counts a request first and looks at the sum after, so two
    that race for the last place may both refuse, and never both admit.
    """

    def __init__(self, arena: Arena, max_requests: int, max_bytes: int, seat: int = SUPERVISOR) -> None:
        self.arena, self.board, self.seat = arena, Board(arena), seat
        self.allocator = SharedAllocator(arena, seat)
        self.max_requests, self.max_bytes = max_requests, max_bytes
        if seat == SUPERVISOR:
            self.board.open_seat(seat)

    @property
    def requests(self) -> int:
        return self.board.total(self.board.requests)

    @property
    def bytes(self) -> int:
        return self.board.total(self.board.bytes)

    def admit(self, bounded: bool = True) -> "Lease":
        """Unless it is `bounded`, the lease is never refused for bytes."""
        lease = Lease(self, bounded)
        fence()
        if self.board.server[DRAINING]:
            lease.release()
            raise draining()
        if self.requests > self.max_requests:
            lease.release()
            raise self.refusal(f"the queue holds its limit of {self.max_requests} requests")
        return lease

    def refusal(self, cause: str) -> ServiceError:
        self.board.server[REFUSED_AT] = now()
        return ServiceError("overloaded", f"{cause}: try again shortly")

    def is_pressed(self) -> bool:
        """Whether somebody wants, or may soon want, the room that a slow caller holds."""
        server = self.board.server
        if server[DRAINING] or (server[REFUSED_AT] and now() - server[REFUSED_AT] < PRESSED_NANOSECONDS):
            return True
        return 2 * self.requests > self.max_requests or 2 * self.bytes > self.max_bytes


def draining() -> ServiceError:
    return ServiceError("unavailable", "the server is shutting down and ran nothing: try another, or later")


class Lease:
    """One request's place in the queue. It ends when every holder has released it."""

    __slots__ = ("_blocks", "_bounded", "_holders", "_queue", "bytes")

    def __init__(self, queue: Queue, bounded: bool = True) -> None:
        queue.board.requests[queue.seat] += 1
        self._queue, self._bounded = queue, bounded
        self._blocks: list[Block] = []
        self.bytes = 0
        self._holders = 1

    def charge(self, size: int) -> None:
        """Counts bytes that the request holds. A lone request always fits."""
        queue = self._queue
        self._count(size)
        if queue.bytes > queue.max_bytes and queue.requests > 1 and self._bounded:
            self._count(-size)
            raise self._full(size)

    def take(self, size: int) -> Block:
        self.charge(size)
        block = self._queue.allocator.allocate(size)
        if block is None:
            raise self._full(size)
        self._blocks.append(block)
        return block

    def shrink(self, block: Block, size: int) -> Block:
        smaller = self._queue.allocator.shrink(block, size)
        self._blocks[self._blocks.index(block)] = smaller
        self._count(size - block.size)
        return smaller

    def give_back(self, block: Block) -> None:
        self._blocks.remove(block)
        self._queue.allocator.free(block)
        self._count(-block.size)

    def hold(self) -> None:
        """Keeps the blocks for another process, which may use them after the caller has been answered."""
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            for block in self._blocks:
                self._queue.allocator.free(block)
            self._count(-self.bytes)
            self._queue.board.requests[self._queue.seat] -= 1

    def _count(self, size: int) -> None:
        self.bytes += size
        self._queue.board.bytes[self._queue.seat] += size

    def _full(self, size: int) -> ServiceError:
        queue = self._queue
        return queue.refusal(
            f"the request needs {size} more bytes, but the queue holds {queue.bytes} of its {queue.max_bytes}"
        )
