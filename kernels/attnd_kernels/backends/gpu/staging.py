"""Memory in which tables travel to the device."""

from collections import deque
from threading import get_ident

import torch

from attnd_kernels.backends.gpu import driver

REUSED_BYTES = 1 << 19  # at most: larger tables take no time beside their work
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
    """For a GPU. torch does not know of its copies, so it must outlive them."""

    def __init__(self, size: int, device: torch.device, stream: int) -> None:
        super().__init__(size, device)
        self._stream, self._source_address, self.sent = stream, self.source.data_ptr(), driver.Event()

    def send(self, size: int | None = None) -> None:
        driver.copy(self.address, self._source_address, size or len(self.content), self._stream)
        self.sent.record(self._stream)


_reusable: dict[tuple[int, torch.device, int, int, str], deque[Reusable]] = {}  # the last used comes last


def for_one_launch(size: int, device: torch.device, stream: int, use: str = "") -> Staging:
    """Holds at least `size` bytes until this thread next asks for that `use`. `stream` is the current one.

    The stream keeps the next copy behind the kernel that reads the last. The host has to see for itself
    that the last copy has left.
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
