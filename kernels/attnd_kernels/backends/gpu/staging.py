"""Memory in which tables travel to the device."""

from threading import get_ident

import torch

REUSED_BYTES = 1 << 19  # at most: larger tables take no time beside their work


class Staging:
    def __init__(self, size: int, device: torch.device) -> None:
        self.source = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self.content = self.source.numpy()
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.address = self.memory.data_ptr()

    def send(self, size: int | None = None) -> None:
        """Starts to copy `content`, or its start, to `memory`. A CUDA graph copies it at each replay."""
        if size is None:
            self.memory.copy_(self.source, non_blocking=True)
        else:
            self.memory[:size].copy_(self.source[:size], non_blocking=True)


class _Reusable(Staging):
    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # or only callers in that mode could write to it
            super().__init__(size, device)
        self._stream, self.sent = torch.cuda.current_stream(device), torch.cuda.Event()

    def send(self, size: int | None = None) -> None:
        super().send(size)
        self.sent.record(self._stream)


_reusable: dict[tuple[int, torch.device, int, int, str], _Reusable] = {}


def for_one_launch(size: int, device: torch.device, stream: int, use: str = "") -> Staging:
    """Holds at least `size` bytes until this thread next asks for that `use`. `stream` is the current one.

    The stream keeps the next copy behind the kernel that reads the last. The host has to see for itself
    that the last copy has left.
    """
    if device.type != "cuda" or size > REUSED_BYTES:
        return Staging(size, device)
    size = 1 << size.bit_length()
    key = size, device, stream, get_ident(), use
    found = _reusable.get(key)
    if found is None or not found.sent.query():
        found = _reusable[key] = _Reusable(size, device)
    return found
