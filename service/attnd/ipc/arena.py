"""The arena: the shared memory through which tensors pass between processes."""

import math
import mmap
import os
import tempfile
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

# Freed memory below this offset stays resident, since a page fault costs more than filling the page.
WARM_BYTES = 512 << 20


class Block(NamedTuple):
    offset: int
    size: int


class TensorRef(NamedTuple):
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

    def array(self, slot: TensorRef) -> NDArray[Any]:
        return np.frombuffer(self.memory, slot.dtype, math.prod(slot.shape), slot.offset).reshape(slot.shape)
