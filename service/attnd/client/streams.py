"""File adapters for a cache's import (`Source`) and export (`Sink`). Each holds one chunk at a time."""

import io
import os
from typing import IO

from attnd.client.connection import PIECE_BYTES
from attnd.client.errors import InvalidRequest

Path = str | os.PathLike[str]


class _Stream:
    def __init__(self, name: str, file: IO[bytes], method: str) -> None:
        if isinstance(file, io.TextIOBase) or not hasattr(file, method):
            raise InvalidRequest(f"{name} is a {type(file).__name__}, but must be a path or a binary file")
        self._file, self._moved = file, 0
        self._start = file.tell() if hasattr(file, "seekable") and file.seekable() else None


class Source(_Stream):
    """The body of an import. `size` is None for a file that cannot seek, such as a pipe."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__("source", file, "read")
        self.size = None
        if self._start is not None:
            self.size = file.seek(0, os.SEEK_END) - self._start
            file.seek(self._start)

    def read(self) -> bytes:
        wanted = PIECE_BYTES if self.size is None else min(PIECE_BYTES, self.size - self._moved)
        chunk = self._file.read(wanted)
        if wanted and not chunk and self.size is not None:
            raise InvalidRequest(f"source ended after {self._moved} bytes, but had {self.size} at first")
        self._moved += len(chunk)
        return chunk

    def rewind(self) -> bool:
        """Seeks back to the start for a retry. False if bytes were consumed and the file cannot seek."""
        if self._start is not None:
            self._file.seek(self._start)
            self._moved = 0
        return not self._moved


class Sink(_Stream):
    def __init__(self, file: IO[bytes], is_ours: bool) -> None:
        super().__init__("target", file, "write")
        self._is_ours = is_ours

    def write(self, chunk: bytes) -> None:
        self._moved += len(chunk)
        while chunk:  # an unbuffered file may write only a part
            count: int | None = self._file.write(chunk)
            chunk = b"" if count is None else chunk[count:]

    def rewind(self) -> bool:
        """Empties the file for a retry, or returns False. Never a user's file: it may hold other data."""
        if self._is_ours:
            self._file.seek(0)
            self._file.truncate()
            self._moved = 0
        return not self._moved
