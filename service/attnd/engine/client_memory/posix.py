"""A client's POSIX shared memory.

It is read and written as a file. Were it mapped, a client that shrank it would kill the engine with SIGBUS.
"""

import os
import re
import stat
from collections.abc import Callable
from functools import partial

import torch

from attnd.engine.task import TaskCoroutine
from attnd.engine.transfers import Piece, Transfers
from attnd.errors import ServiceError, invalid, shown
from attnd.ipc.commands import SystemRegion

_FOLDER = "/dev/shm"


class SystemMemory:
    kind = "system"

    def __init__(self, region: SystemRegion, transfers: Transfers) -> None:
        self.region, self._transfers, self._fd = region, transfers, _open(region.key)
        found = os.fstat(self._fd)
        if not stat.S_ISREG(found.st_mode) or region.offset + region.byte_size > found.st_size:
            self.close()
            raise invalid(
                f"offset {shown(region.offset)} and byte_size {shown(region.byte_size)} reach past "
                f"the {found.st_size} bytes of the shared memory {shown(region.key)}"
            )

    def close(self) -> None:
        os.close(self._fd)

    def view(self, offset: int, size: int) -> torch.Tensor | None:
        return None

    def read(self, offset: int, size: int, device: torch.device) -> TaskCoroutine[torch.Tensor]:
        content = torch.empty(size, dtype=torch.uint8, device=device)
        yield from self._transfers.move(self._pieces(self._read, offset, content), size, inward=True)
        return content

    def write(self, offset: int, content: torch.Tensor) -> TaskCoroutine[None]:
        yield from self._transfers.move(
            self._pieces(self._write, offset, content), len(content), inward=False
        )

    def _pieces(
        self, copy: Callable[[int, torch.Tensor], None], offset: int, content: torch.Tensor
    ) -> list[Piece]:
        start, step = self.region.offset + offset, self._transfers.piece_bytes
        return [partial(copy, start + n, content[n : n + step]) for n in range(0, len(content), step)]

    def _read(self, start: int, piece: torch.Tensor) -> None:
        on_host = _pinned_like(piece) if piece.is_cuda else piece
        if os.preadv(self._fd, [on_host.numpy().data], start) != len(piece):
            raise self._shrunk()
        if piece.is_cuda:
            piece.copy_(on_host)

    def _write(self, start: int, piece: torch.Tensor) -> None:
        on_host = _pinned_like(piece).copy_(piece) if piece.is_cuda else piece
        if os.fstat(self._fd).st_size < start + len(piece):
            raise self._shrunk()
        try:
            written = os.pwrite(self._fd, on_host.numpy().data, start)
        except OSError:
            written = 0
        if written != len(piece):
            raise invalid(f"the region {shown(self.region.name)} cannot be written: is {_FOLDER} full?")

    def _shrunk(self) -> ServiceError:
        return invalid(f"the region {shown(self.region.name)} has shrunk since it was registered")


def _open(key: str) -> int:
    """As `shm_open`: a name, and no path."""
    if not re.fullmatch(r"/*[^/\0]{1,255}", key):
        raise invalid(f'key is {shown(key)}, but must be a name with no slash inside, such as "/tensors"')
    try:
        return os.open(
            f"{_FOLDER}/{key.lstrip('/')}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        )
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "a bad name")
        raise invalid(
            f"key is {shown(key)}, which the server cannot open ({cause}): "
            f"it must share the caller's {_FOLDER}, and be allowed to read and write that file"
        ) from None


def _pinned_like(piece: torch.Tensor) -> torch.Tensor:
    return torch.empty(len(piece), dtype=torch.uint8, pin_memory=True)
