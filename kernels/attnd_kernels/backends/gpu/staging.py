"""Pinned staging buffers, through which tables are copied to the device."""

from collections import deque
from threading import get_ident

import torch

from attnd_kernels.backends.gpu import driver

REUSED_BYTES = 1 << 19  # the largest buffer to reuse: allocating a larger one is negligible beside its work
MOST_IN_FLIGHT = 16  # buffers of one size, past which the host waits for the oldest


class Staging:
    def __init__(self, size: int, device: torch.device) -> None:
        self.source = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self.content = self.source.numpy()
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.address = self.memory.data_ptr()

    def send(self, size: int | None = None) -> None:
        """Starts to copy `content`, or at least its start, to `memory`. A graph does so at each replay."""
        self.memory.copy_(self.source, non_blocking=True)


class Reusable(Staging):
    """A staging buffer that copies through the driver. torch cannot see those copies, so it must outlive
    them.
    """

    def __init__(self, size: int, device: torch.device, stream: int) -> None:
        super().__init__(size, device)
        self._stream, self._source_address, self.sent = stream, self.source.data_ptr(), driver.Event()

    def send(self, size: int | None = None) -> None:
        driver.copy(self.address, self._source_address, size or len(self.content), self._stream)
        self.sent.record(self._stream)


# The most recently used buffer comes last.
_reusable: dict[tuple[int, torch.device, int, int, str], deque[Reusable]] = {}


def for_one_launch(size: int, device: torch.device, stream: int, use: str = "") -> Staging:
    """A buffer of at least `size` bytes, valid until this thread next asks for that `use` on `stream`.

    `stream` is the current one. It orders the next copy after the kernel that reads the device side. Before
    the host side is overwritten, an event must show that the last copy has finished.
    """
    if device.type != "cuda" or size > REUSED_BYTES:
        return Staging(size, device)
    size = 1 << size.bit_length()
    key = size, device, stream, get_ident(), use
    buffers = _reusable.get(key) or _reusable.setdefault(key, deque())
    if len(buffers) >= MOST_IN_FLIGHT:
        buffers[0].sent.wait()
    if buffers and buffers[0].sent.has_passed():
        buffers.rotate(-1)
    else:
        torch.cuda.current_stream(device).query()  # gives a new thread its CUDA context
        buffers.append(Reusable(size, device, stream))
    return buffers[-1]
