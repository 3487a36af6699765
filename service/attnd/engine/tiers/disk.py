"""The state folder's pages: blocks in one long run of bytes, which is cut into files of a fixed size.

A block is written once and never changed. A page that has gained tokens gets a new block, and its old one
lives on while a record in the index lists it. So a crash in a write damages nothing that the index names.
"""

import contextlib
import ctypes
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from attnd.engine.kv_cache.block_pool import FreeList
from attnd.engine.kv_cache.columns import NO_IDS, ColumnTable, Ids
from attnd_kernels.pages import UNIT
from attnd_kernels.spec.ranges import Ints

FILE_BYTES = 256 << 20
ALL_UNITS = 1 << 48

_libc = ctypes.CDLL(None)
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it needs


class PageFiles:
    """Any thread may call these."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, number: int) -> Path:
        return self._folder / f"pages-{number:06}"

    def paths(self) -> list[Path]:
        return sorted(self._folder.glob("pages-" + "[0-9]" * 6))

    def names_at(self, offsets: Ints) -> list[str]:
        return [self.path(number).name for number in np.unique(offsets // FILE_BYTES).tolist()]

    def write(self, offset: int, content: memoryview) -> None:
        for number, at, part in _by_file(offset, len(content)):
            with _opened(self.path(number), os.O_WRONLY | os.O_CREAT) as file:
                rest = content[part]
                while rest:
                    written = os.pwrite(file, rest, at)
                    at, rest = at + written, rest[written:]

    def read(self, offset: int, target: memoryview) -> None:
        """What a file lacks reads as zeros, which the block's checksum then shows."""
        for number, at, part in _by_file(offset, len(target)):
            rest = target[part]
            with contextlib.suppress(FileNotFoundError), _opened(self.path(number), os.O_RDONLY) as file:
                while rest and (count := os.preadv(file, [rest], at)):
                    at, rest = at + count, rest[count:]
            rest[:] = bytes(len(rest))

    def flush(self, runs: Iterable[tuple[int, int]]) -> None:
        """Returns once those runs, each an offset and a size, would survive a power cut."""
        numbers = {number for run in runs for number, _, _ in _by_file(*run)}
        for path in *map(self.path, numbers), self._folder:
            with _opened(path, os.O_RDONLY) as file:
                os.fsync(file)

    def discard(self, runs: Iterable[tuple[int, int]]) -> None:
        """Punches holes. Where the file system cannot, the space stays taken until it is written again."""
        if sys.platform != "linux":
            return
        for number, at, part in (piece for run in runs for piece in _by_file(*run)):
            with contextlib.suppress(OSError), _opened(self.path(number), os.O_WRONLY) as file:
                # Not `mmap.madvise`, which would hold the GIL, and so the engine, while the disk works.
                _libc.fallocate(file, _PUNCH_HOLE, ctypes.c_int64(at), ctypes.c_int64(part.stop - part.start))


class DiskBlocks(ColumnTable):
    """Pages and records refer to blocks. `on_used` is told the blocks' bytes whenever that changes."""

    def __init__(self, files: PageFiles, on_used: Callable[[int], None]) -> None:
        super().__init__()
        self.files, self.used, self._on_used = files, 0, on_used
        self._free_list = FreeList(ALL_UNITS)
        self._discarder = ThreadPoolExecutor(1, "discard")
        self._discarding: deque[tuple[Future[None], Ints, Ints]] = deque()  # each with its starts and stops

        self.start: Ints = np.empty(0, np.int64)  # in units
        self.units: Ints = np.empty(0, np.int64)
        self.checksum = np.empty(0, np.uint32)
        self.references = NO_IDS

    def allocate(self, units: Ints) -> Ids:
        """Blocks with one reference each."""
        discarded = []
        while self._discarding and self._discarding[0][0].done():
            discarded.append(self._discarding.popleft()[1:])
        if discarded:  # all at once, since each `give_back` sorts the whole list
            self._free_list.give_back(*map(np.concatenate, zip(*discarded, strict=True)))
        starts = self._free_list.take_each(units)
        assert starts is not None
        return self._add(starts, units)

    def adopt(self, starts: Ints, units: Ints, checksums: Ints) -> Ids:
        """As `allocate`, for all the folder's blocks at start. They ascend and do not overlap."""
        paths = self.files.paths()
        end = (int(paths[-1].name.partition("-")[2]) + 1) * FILE_BYTES // UNIT if paths else 0
        end = max(end, int((starts + units).max(initial=0)))
        self._free_list.starts[0] = end
        # A crash leaves blocks that no record lists.
        gap_starts, gap_stops = np.append(0, starts + units), np.append(starts, end)
        self._discard(gap_starts[gap_starts < gap_stops], gap_stops[gap_starts < gap_stops])
        ids = self._add(starts, units)
        self.checksum[ids] = checksums
        return ids

    def refer(self, ids: Ids) -> None:
        np.add.at(self.references, ids, np.int32(1))

    def release(self, ids: Ids) -> None:
        np.subtract.at(self.references, ids, np.int32(1))
        if len(freed := np.unique(ids[self.references[ids] == 0])):
            self._discard(self.start[freed], self.start[freed] + self.units[freed])
            self._charge(-int(self.units[freed].sum()) * UNIT)
            self._free_rows(freed)

    def _add(self, starts: Ints, units: Ints) -> Ids:
        ids = self._allocate_rows(len(starts))
        self.start[ids], self.units[ids], self.references[ids] = starts, units, 1
        self._charge(int(units.sum()) * UNIT)
        return ids

    def _discard(self, starts: Ints, stops: Ints) -> None:
        """The space is used again only after its hole has been punched."""
        runs = FreeList(0)
        runs.give_back(starts, stops)
        in_bytes = zip(
            (runs.starts * UNIT).tolist(), ((runs.stops - runs.starts) * UNIT).tolist(), strict=True
        )
        self._discarding.append(
            (self._discarder.submit(self.files.discard, in_bytes), runs.starts, runs.stops)
        )

    def _charge(self, size: int) -> None:
        self.used += size
        self._on_used(self.used)


def _by_file(offset: int, size: int) -> Iterator[tuple[int, int, slice]]:
    """Cuts a run of bytes at the files' ends, into a file's number, an offset in it, and its slice."""
    done = 0
    while done < size:
        number, at = divmod(offset + done, FILE_BYTES)
        count = min(size - done, FILE_BYTES - at)
        yield number, at, slice(done, done + count)
        done += count


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    file = os.open(path, flags, 0o600)
    try:
        yield file
    finally:
        os.close(file)
