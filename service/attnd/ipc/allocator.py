"""Allocates the arena: processes claim chunks of it, and each cuts its own blocks from its chunks.

It is written by hand because each chunk must name its owner, so that a dead process's memory can be freed.
"""

import bisect
import contextlib
import fcntl
import mmap
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from attnd.ipc.arena import WARM_BYTES, Arena, Block
from attnd.ipc.shared_state import STATE_BYTES, SUPERVISOR

CHUNK_BYTES = 256 << 10
CLAIM_BYTES = 2 << 20  # the least that a process claims at once
RECENT_BLOCK_BYTES, RECENT_BYTES = 64 << 10, 4 << 20  # the largest block that is kept for reuse; all of them
SPARE_BYTES = 8 << 20  # the most that a process keeps claimed but unused

_USED, _IDLE = 2, 1  # a free chunk whose pages are resident: freed since the last sweep, or before it


def create_arena(size: int) -> Arena:
    """An arena with at least `size` bytes for blocks. The chunk table and `SharedState` follow them."""
    chunks = -(-size // CHUNK_BYTES)
    return Arena.create(chunks * CHUNK_BYTES + -(-2 * chunks // CHUNK_BYTES) * CHUNK_BYTES + STATE_BYTES)


class ChunkHeap:
    """The table of each chunk's owner. Its lock is a file lock, which is released if its holder dies."""

    def __init__(self, arena: Arena) -> None:
        self._arena, end = arena, len(arena.memory) - STATE_BYTES
        self._count = end // (CHUNK_BYTES + 2)
        self._start = end - 2 * self._count
        self._owners, self._marks = np.frombuffer(
            arena.memory, np.uint8, 2 * self._count, self._start
        ).reshape(2, -1)

    def claim(self, slot: int, size: int) -> Block | None:
        """The lowest free chunks that hold `size` bytes."""
        count = -(-size // CHUNK_BYTES)
        with self._locked():
            first = (
                self._arena.memory.find(bytes(count), self._start, self._start + self._count) - self._start
            )
            if first < 0:
                return None
            self._owners[first : first + count] = slot
        return Block(first * CHUNK_BYTES, count * CHUNK_BYTES)

    def release(self, start: int, stop: int) -> None:
        self._disown(np.arange(start // CHUNK_BYTES, stop // CHUNK_BYTES))

    def release_all(self, slot: int) -> None:
        self._disown(self.chunks_of(slot))

    def chunks_of(self, slot: int) -> NDArray[np.intp]:
        return np.flatnonzero(self._owners == slot)

    def release_idle_pages(self) -> Iterator[None]:
        """Returns to the system the cold chunks that have been free since the last call. Yields often."""
        cold = WARM_BYTES // CHUNK_BYTES
        marked = self._marks[cold:].nonzero()[0] + cold
        idle = marked[self._marks[marked] == _IDLE]
        self._marks[marked] = _IDLE
        for chunk in idle.tolist():
            try:
                # The lock's holder may be frozen, and only the supervisor can kill it.
                with self._locked(fcntl.LOCK_NB):
                    if self._owners[chunk] or self._marks[chunk] != _IDLE:
                        continue
                    self._owners[chunk] = SUPERVISOR
            except (BlockingIOError, PermissionError):
                continue
            with contextlib.suppress(AttributeError, OSError):  # not every system can; the pages get reused
                self._arena.memory.madvise(mmap.MADV_REMOVE, chunk * CHUNK_BYTES, CHUNK_BYTES)
            self._marks[chunk] = self._owners[chunk] = 0
            yield

    def _disown(self, chunks: NDArray[np.intp]) -> None:
        """Takes no lock, so it writes by index: a slice fill may write a byte again after its next claim."""
        self._marks[chunks] = _USED
        self._owners[chunks] = 0

    @contextlib.contextmanager
    def _locked(self, flags: int = 0) -> Iterator[None]:
        fcntl.lockf(self._arena.fd, fcntl.LOCK_EX | flags)
        try:
            yield
        finally:
            fcntl.lockf(self._arena.fd, fcntl.LOCK_UN)


class Allocator:
    """A first-fit free list of whole memory pages, lowest first so that they are warm. For one process."""

    def __init__(self, arena: Arena) -> None:
        self._memory = arena.memory
        self._free = [(0, len(arena.memory))]  # (start, stop), sorted, never adjacent

    def allocate(self, size: int) -> Block | None:
        needed = whole_pages(size)
        for index, (start, stop) in enumerate(self._free):
            if stop - start > needed:
                self._free[index] = (start + needed, stop)
                return Block(start, size)
            if stop - start == needed:
                del self._free[index]
                return Block(start, size)
        return None

    def free(self, block: Block) -> None:
        self._give_back(block.offset, block.offset + whole_pages(block.size))

    def shrink(self, block: Block, size: int) -> Block:
        if whole_pages(size) < whole_pages(block.size):
            self._give_back(block.offset + whole_pages(size), block.offset + whole_pages(block.size))
        return Block(block.offset, size)

    def _give_back(self, start: int, stop: int) -> None:
        if stop > WARM_BYTES:
            cold = max(start, WARM_BYTES)
            with contextlib.suppress(AttributeError, OSError):  # not every system can; the pages get reused
                self._memory.madvise(mmap.MADV_REMOVE, cold, stop - cold)
        self._join(start, stop)

    def _join(self, start: int, stop: int) -> int:
        """Adds a free run, and returns the index of the one that it is now part of."""
        first = last = bisect.bisect(self._free, (start, stop))
        if first > 0 and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == stop:
            stop = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, stop)]
        return first


def whole_pages(size: int) -> int:
    """The bytes of the pages that hold `size` bytes; at least one, so that every block has its own offset."""
    return size + -size % mmap.PAGESIZE or mmap.PAGESIZE


class SharedAllocator(Allocator):
    """An allocator that claims chunks as it needs them, and returns those that it has to spare."""

    def __init__(self, arena: Arena, slot: int) -> None:
        super().__init__(arena)
        self._heap, self._slot, self._free = ChunkHeap(arena), slot, []
        self._spare = 0  # bytes in `_free`

    def allocate(self, size: int) -> Block | None:
        block = super().allocate(size)
        if block is None and (claimed := self._heap.claim(self._slot, max(size, CLAIM_BYTES))):
            self._join(claimed.offset, claimed.offset + claimed.size)
            self._spare += claimed.size
            block = super().allocate(size)
        if block:
            self._spare -= whole_pages(size)
        return block

    def _give_back(self, start: int, stop: int) -> None:
        index = self._join(start, stop)
        self._spare += stop - start
        start, stop = self._free[index]
        first, last = -(-start // CHUNK_BYTES) * CHUNK_BYTES, stop // CHUNK_BYTES * CHUNK_BYTES
        # No spare chunk is kept past WARM_BYTES, so that the next block lands in resident memory.
        if first < last and (last > WARM_BYTES or self._spare > SPARE_BYTES):
            self._free[index : index + 1] = [run for run in ((start, first), (last, stop)) if run[0] < run[1]]
            self._heap.release(first, last)
            self._spare -= last - first


class RecyclingAllocator(SharedAllocator):
    """Keeps freed small blocks by their size, since every decode step asks for the same two."""

    def __init__(self, arena: Arena, slot: int) -> None:
        super().__init__(arena, slot)
        self._recent: defaultdict[int, list[Block]] = defaultdict(list)
        self._room = RECENT_BYTES

    def allocate(self, size: int) -> Block | None:
        if blocks := self._recent.get(size):
            self._room += size + mmap.PAGESIZE
            return blocks.pop()
        return super().allocate(size)

    def free(self, block: Block) -> None:
        if block.size > RECENT_BLOCK_BYTES or block.offset >= WARM_BYTES:
            super().free(block)
            return
        self._recent[block.size].append(block)
        self._room -= block.size + mmap.PAGESIZE
        if self._room < 0:
            for kept in chain.from_iterable(self._recent.values()):
                super().free(kept)
            self._recent.clear()
            self._room = RECENT_BYTES
