"""The bounds on admitted requests, and the memory that each of them holds."""

from attnd.engine.arena import Allocator, Arena, Block
from attnd.errors import ServiceError


class Queue:
    """Counts requests and their bytes, from before the body is read until the answer is sent."""

    def __init__(self, arena: Arena, max_requests: int, max_bytes: int) -> None:
        self.arena = arena
        self.allocator = Allocator(arena)
        self.max_requests, self.max_bytes = max_requests, max_bytes
        self.requests = self.bytes = 0

    def admit(self) -> "Lease":
        if self.requests >= self.max_requests:
            raise ServiceError(
                "overloaded", f"the queue holds its limit of {self.max_requests} requests: try again shortly"
            )
        return Lease(self)


class Lease:
    """One request's place in the queue. It ends when every holder has released it."""

    __slots__ = ("_blocks", "_bounded", "_bytes", "_holders", "_queue")

    def __init__(self, queue: Queue, bounded: bool = True) -> None:
        queue.requests += 1
        self._queue, self._bounded = queue, bounded
        self._blocks: list[Block] = []
        self._bytes = 0
        self._holders = 1

    def charge(self, size: int) -> None:
        """Counts bytes that the request holds. A lone request always fits."""
        queue = self._queue
        if queue.bytes + size > queue.max_bytes and queue.requests > 1 and self._bounded:
            raise self._full(size)
        self._count(size)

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
            self._count(-self._bytes)
            self._queue.requests -= 1

    def _count(self, size: int) -> None:
        self._bytes += size
        self._queue.bytes += size

    def _full(self, size: int) -> ServiceError:
        queue = self._queue
        return ServiceError(
            "overloaded",
            f"the request needs {size} more bytes, but the queue holds {queue.bytes} of its "
            f"{queue.max_bytes}: try again shortly",
        )
