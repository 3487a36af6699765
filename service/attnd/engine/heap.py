"""Shares the arena out among the processes, in granules that each carry their owner's seat."""

import contextlib
import fcntl
import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from attnd.engine.arena import WARM_BYTES, Allocator, Arena, Block, whole_pages
from attnd.engine.board import BOARD_BYTES, SUPERVISOR

GRANULE = 256 << 10
CLAIM_BYTES = 2 << 20  # the least that a process takes at once
SPARE_BYTES = 8 << 20  # the most that it keeps unused

_USED, _RESTED = 2, 1  # marks of a granule that may hold pages


def create_arena(size: int) -> Arena:
    """With at least `size` bytes for blocks. The granules' marks and the board come after them."""
    granules = -(-size // GRANULE)
    return Arena.create(granules * GRANULE + -(-2 * granules // GRANULE) * GRANULE + BOARD_BYTES)


class Heap:
    """The lock is the file's, which the system takes back from a process that dies."""

    def __init__(self, arena: Arena) -> None:
        self._arena, end = arena, len(arena.memory) - BOARD_BYTES
        self._count = end // (GRANULE + 2)
        self._start = end - 2 * self._count
        self._owners, self._marks = np.frombuffer(
            arena.memory, np.uint8, 2 * self._count, self._start
        ).reshape(2, -1)

    def claim(self, seat: int, size: int) -> Block | None:
        """The lowest free granules that hold `size` bytes."""
        count = -(-size // GRANULE)
        with self._locked():
            first = (
                self._arena.memory.find(bytes(count), self._start, self._start + self._count) - self._start
            )
            if first < 0:
                return None
            self._owners[first : first + count] = seat
        return Block(first * GRANULE, count * GRANULE)

    def release(self, start: int, stop: int) -> None:
        self._disown(np.arange(start // GRANULE, stop // GRANULE))

    def release_all(self, seat: int) -> None:
        self._disown(self.granules_of(seat))

    def granules_of(self, seat: int) -> NDArray[np.intp]:
        return np.flatnonzero(self._owners == seat)

    def tidy(self) -> Iterator[None]:
        """Gives the system the pages that have been free since the last call, yielding as it goes.

        Those below WARM_BYTES stay: touching a fresh page costs more than filling it.
        """
        cold = WARM_BYTES // GRANULE
        marked = self._marks[cold:].nonzero()[0] + cold
        rested = marked[self._marks[marked] == _RESTED]
        self._marks[marked] = _RESTED
        for granule in rested.tolist():
            try:
                # The lock's holder may be frozen, and only the supervisor can kill it.
                with self._locked(fcntl.LOCK_NB):
                    if self._owners[granule] or self._marks[granule] != _RESTED:
                        continue
                    self._owners[granule] = SUPERVISOR
            except (BlockingIOError, PermissionError):
                continue
            with contextlib.suppress(AttributeError, OSError):  # not every system can; the pages get reused
                self._arena.memory.madvise(mmap.MADV_REMOVE, granule * GRANULE, GRANULE)
            self._marks[granule] = self._owners[granule] = 0
            yield

    def _disown(self, granules: NDArray[np.intp]) -> None:
        """With no lock, so by index: filling a slice may write a byte again after somebody has claimed it."""
        self._marks[granules] = _USED
        self._owners[granules] = 0

    @contextlib.contextmanager
    def _locked(self, flags: int = 0) -> Iterator[None]:
        fcntl.lockf(self._arena.fd, fcntl.LOCK_EX | flags)
        try:
            yield
        finally:
            fcntl.lockf(self._arena.fd, fcntl.LOCK_UN)


class SharedAllocator(Allocator):
    """One process's blocks, cut from granules that it claims as it needs them."""

    def __init__(self, arena: Arena, seat: int) -> None:
        super().__init__(arena)
        self._heap, self._seat, self._free = Heap(arena), seat, []
        self._spare = 0  # bytes in `_free`

    def allocate(self, size: int) -> Block | None:
        block = super().allocate(size)
        if block is None and (claimed := self._heap.claim(self._seat, max(size, CLAIM_BYTES))):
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
        first, last = -(-start // GRANULE) * GRANULE, stop // GRANULE * GRANULE
        # Past the warm part nothing is kept, so that the next block is a warm one if it can be.
        if first < last and (last > WARM_BYTES or self._spare > SPARE_BYTES):
            self._free[index : index + 1] = [run for run in ((start, first), (last, stop)) if run[0] < run[1]]
            self._heap.release(first, last)
            self._spare -= last - first
