"""Copies tables to the device, into memory that lasts for one launch, for a job, or for good."""

from collections.abc import Callable, Hashable
from threading import get_ident
from typing import Any

import numpy as np
import torch

from attnd_kernels.backends.gpu import driver

SEGMENT_BYTES = 1 << 18  # the largest table for a ring: allocating for a larger one is little beside its work
SEGMENTS = 4
ALIGN = 128  # bytes: each table starts a cache line

Copy = Callable[[int, int, int, int], None]  # as `driver.copy`


class Staging:
    """Tables in memory of their own, which they keep while this object lives."""

    def __init__(self, content: bytes, device: torch.device) -> None:
        self.source = torch.empty(len(content), dtype=torch.uint8, device="cpu", pin_memory=_is_gpu(device))
        self.source.numpy().data[:] = content
        self.memory = torch.empty(len(content), dtype=torch.uint8, device=device)
        self.memory.copy_(self.source, non_blocking=True)
        self.address = self.memory.data_ptr()


class Ring:
    """A ring buffer in pinned memory, and its twin on the device, for one thread's launches on one stream.

    A table costs one asynchronous copy and no allocation. The stream orders that copy after the kernels that
    read what it overwrites. Before the host writes to a segment again, an event must show that the segment's
    last copy has finished.
    """

    def __init__(self, device: torch.device, stream: int) -> None:
        size, self._device, self._stream = SEGMENTS * SEGMENT_BYTES, device, stream
        self._source = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=_is_gpu(device))
        self._host, self._host_address = self._source.numpy().data, self._source.data_ptr()
        self._address = self._host_address  # Triton's interpreter reads the host's memory
        self._copied: list[driver.Event] = []
        if _is_gpu(device):
            driver.use_device(device.index)
            self._memory = driver.Memory(size)
            self._address, self._copied = self._memory.address, [driver.Event() for _ in range(SEGMENTS)]
        self._is_reachable = _is_gpu(device) and driver.is_reachable(self._host_address)
        self._segment = self._used = 0
        # For the ring's user: what it has sent to the current segment, and so need not send again.
        self.sent: dict[Hashable, Any] = {}

    def send(self, content: bytes, by_kernel: Copy | None = None) -> tuple[int, Staging | None]:
        """Starts to copy tables for the thread's next launch, and returns their address on the device.

        Tables too large for the ring come with the owner of their memory, to be held until that launch.
        `by_kernel` takes the place of the driver's copy, if kernels can read the ring's pinned memory.
        """
        size = len(content)
        if size > SEGMENT_BYTES:
            staging = Staging(content, self._device)
            return staging.address, staging
        if self._copied:
            driver.use_device(self._device.index)  # a new thread may have the id of the ring's maker
        if self._used + size > SEGMENT_BYTES:
            self._next_segment()
        start = self._segment * SEGMENT_BYTES + self._used
        self._used += size + -size % ALIGN
        self._host[start : start + size] = content
        if self._copied:
            copy = by_kernel if by_kernel and self._is_reachable else driver.copy
            copy(self._address + start, self._host_address + start, size, self._stream)
        return self._address + start, None

    def _next_segment(self) -> None:
        following = (self._segment + 1) % SEGMENTS
        if self._copied:
            self._copied[self._segment].record(self._stream)
            self._copied[following].wait()
        self._segment, self._used = following, 0
        self.sent.clear()


_rings: dict[tuple[torch.device, int, int], Ring] = {}


def ring_for(device: torch.device, stream: int) -> Ring:
    """The calling thread's ring for that stream, which must be the current one."""
    key = device, stream, get_ident()
    return _rings.get(key) or _rings.setdefault(key, Ring(device, stream))


def lasting_copy(content: bytes, device: torch.device) -> torch.Tensor:
    """Those bytes on the device, for a cache or a CUDA graph to keep. They are there when this returns.

    The memory is not from torch's allocator. While torch warms up or captures a graph, that hands out the
    graph's own pool, which must hold nothing after the call but its results.
    """
    if not _is_gpu(device):
        return torch.tensor(np.frombuffer(content, np.uint8), device=device)
    with torch.cuda.device(device):
        driver.use_device(torch.cuda.current_device())
        memory = driver.Memory(len(content))
        memory.write(content)
        return torch.as_tensor(memory, device=device)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"
