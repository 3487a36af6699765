"""The shared memory through which tensors pass between processes."""

import bisect
import contextlib
import math
import mmap
import os
import tempfile
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

# Freed pages below this offset stay mapped: touching a fresh page costs more than filling it.
WARM_BYTES = 512 << 20


class Block(NamedTuple):
    offset: int
    size: int


class Slot(NamedTuple):
    """A row-major tensor in the arena."""

    offset: int
    size: int  # bytes
    shape: tuple[int, ...]
    dtype: str


class Arena:
    """One sparse, nameless file that every process maps. It ends with the last of them."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.memory = mmap.mmap(fd, 0)
        self._view = memoryview(self.memory)

    @classmethod
    def create(cls, size: int) -> "Arena":
        if hasattr(os, "memfd_create"):
            fd = os.memfd_create("attnd-arena")  # unlike /dev/shm, which containers keep small
        else:
            with tempfile.TemporaryFile() as file:
                fd = os.dup(file.fileno())
        os.ftruncate(fd, size)
        return cls(fd)

    def view(self, block: Block) -> memoryview:
        return self._view[block.offset : block.offset + block.size]

    def array(self, slot: Slot) -> NDArray[Any]:
        return np.frombuffer(self.memory, slot.dtype, math.prod(slot.shape), slot.offset).reshape(slot.shape)


class Allocator:
    """Hands out whole pages of an arena, lowest first so that they are warm. One process owns it."""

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
