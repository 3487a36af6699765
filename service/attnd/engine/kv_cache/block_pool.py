"""The block pool: the device memory of caches and resident tensors, under the one budget --cache-bytes.

Blocks are reference counted, so that forks share pages. They come in any size, since caches differ in shape.
If the free space is too fragmented for one, the pool is compacted, so no shape is refused while its bytes are
free. No allocator library can move blocks, which is why this one is written by hand.
"""

import contextlib
import mmap
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch

from attnd.errors import StartupError
from attnd_kernels.pages import UNIT, Pages, PageTable
from attnd_kernels.spec.ranges import Ints

MOVE_BYTES = 32 << 20  # that a compaction moves at a time


class FreeList:
    """The pool's free runs, in units."""

    def __init__(self, units: int) -> None:
        # The runs are sorted, never empty and never adjacent.
        self.starts: Ints = np.zeros(min(units, 1), np.int64)
        self.stops: Ints = self.starts + units

    def take(self, units: int, count: int) -> Ints | None:
        """The starts of `count` blocks, lowest first; or None if the free runs are too small for them."""
        if len(self.starts) and (stop := self.starts.item(0) + units * count) < self.stops.item(0):
            start, self.starts[0] = self.starts.item(0), stop
            return np.arange(start, stop, units)
        fitting = (self.stops - self.starts) // units
        ends = fitting.cumsum()
        if not len(ends) or ends[-1] < count:
            return None
        used = int(ends.searchsorted(count)) + 1
        taken = fitting[:used]
        taken[-1] -= ends[used - 1] - count
        before = taken.cumsum() - taken
        blocks: Ints = (self.starts[:used] - before * units).repeat(taken) + np.arange(count) * units
        self.starts[:used] += taken * units
        left = self.starts < self.stops
        self.starts, self.stops = self.starts[left], self.stops[left]
        return blocks

    def give_back(self, starts: Ints, stops: Ints) -> None:
        if not len(starts):
            return
        # No two overlap, so the two lists sort into the same order.
        starts = np.sort(np.concatenate([self.starts, starts]), kind="stable")
        stops = np.sort(np.concatenate([self.stops, stops]), kind="stable")
        apart = starts[1:] > stops[:-1]
        self.starts, self.stops = starts[np.append(True, apart)], stops[np.append(apart, True)]

    def join(self, units: int) -> tuple[Ints, Ints, Ints]:
        """Joins neighbouring free runs into one of that size, choosing those with the least between them.

        Returns the used runs between them, which the caller must move down: starts, stops and distances.
        """
        sizes = self.stops - self.starts
        ends = sizes.cumsum()
        lasts = ends.searchsorted(ends - sizes + units)
        (firsts,) = (lasts < len(ends)).nonzero()
        taken_before = self.stops - ends
        first = int(firsts[(taken_before[lasts[firsts]] - taken_before[firsts]).argmin()])
        last = int(lasts[first])

        distances = sizes[first : last + 1].cumsum()
        runs = self.stops[first:last].copy(), self.starts[first + 1 : last + 1].copy(), distances[:-1]
        self.starts[last] = self.stops[last] - distances[-1]
        joined = slice(first, last)
        self.starts, self.stops = np.delete(self.starts, joined), np.delete(self.stops, joined)
        return runs


@dataclass(slots=True, eq=False)
class BlockTable:
    """A reference to each of some blocks of one size. A compaction rewrites `table`."""

    table: PageTable  # where each block starts, in units
    units: int  # of each block
    charge: int  # bytes of the budget that the table itself takes


class BlockPool:
    """`on_used` is told `used` whenever that changes."""

    def __init__(self, memory: torch.Tensor, capacity: int, on_used: Callable[[int], None]) -> None:
        self.memory, self.capacity, self.used, self._on_used = memory, capacity, 0, on_used
        self.pages = lru_cache(256)(partial(Pages, memory))
        self._free_list = FreeList(len(memory) // UNIT)
        self._references = np.zeros(len(memory) // UNIT, np.int32)  # at each block's first unit
        self._tables: set[BlockTable] = set()

    def take(self, wanted: Sequence[tuple[int, int]]) -> list[PageTable] | None:
        """Allocates `count` blocks for each `(units, count)`, for `add_table`. None asks for `compact`."""
        taken: list[Ints] = []
        for units, count in wanted:
            blocks = self._free_list.take(units, count) if count else np.empty(0, np.int64)
            if blocks is None:
                for starts, (size, _) in zip(taken, wanted, strict=False):
                    self._free_list.give_back(starts, starts + size)
                return None
            taken.append(blocks)
        self.charge(sum(units * count for units, count in wanted) * UNIT)
        return [blocks.astype(np.int32) for blocks in taken]

    def add_table(self, table: PageTable, units: int, charge: int = 0) -> BlockTable:
        blocks = BlockTable(table, units, charge)
        self._references[table] += 1
        self._tables.add(blocks)
        self.charge(charge)
        return blocks

    def release(self, tables: Sequence[BlockTable]) -> None:
        starts, stops = [], []
        for blocks in tables:
            self._tables.remove(blocks)
            self._references[blocks.table] -= 1
            starts.append(blocks.table[self._references[blocks.table] == 0].astype(np.int64))
            stops.append(starts[-1] + blocks.units)
            self.charge(-len(starts[-1]) * blocks.units * UNIT - blocks.charge)
        if tables:
            self._free_list.give_back(np.concatenate(starts), np.concatenate(stops))

    def shorten(self, blocks: BlockTable, count: int, charge: int) -> None:
        tail = BlockTable(blocks.table[count:], blocks.units, blocks.charge - charge)
        blocks.table, blocks.charge = blocks.table[:count].copy(), charge
        self._tables.add(tail)
        self.release([tail])

    def charge(self, size: int) -> None:
        self.used += size
        self._on_used(self.used)

    def is_shared(self, start: int) -> bool:
        return self._references.item(start) > 1

    def block(self, start: int, units: int) -> torch.Tensor:
        return self.memory[start * UNIT : (start + units) * UNIT]

    def compact(self, units: int) -> None:
        """Makes one free run of that many units. No job that has yet to launch may hold an address."""
        # Allocated first, since a move cannot be given up half way.
        spare = self.memory.new_empty(min(MOVE_BYTES, len(self.memory)))
        starts, stops, distances = self._free_list.join(units)
        for start, stop, distance in zip(starts.tolist(), stops.tolist(), distances.tolist(), strict=True):
            for first in range(start, stop, len(spare) // UNIT):
                count = min(stop - first, len(spare) // UNIT)
                source = self.block(first, count)
                if count > distance:  # it overlaps where it goes
                    source = spare[: len(source)].copy_(source)
                self.block(first - distance, count).copy_(source)
            references = self._references[start:stop].copy()
            self._references[start:stop] = 0
            self._references[start - distance : stop - distance] = references
        if len(starts):
            edges = np.append(starts, stops[-1])
            moved = np.concatenate([[0], distances, [0]]).astype(np.int32)
            for blocks in self._tables:
                blocks.table = blocks.table - moved[edges.searchsorted(blocks.table, "right")]


def reserve_memory(device: torch.device, cache_bytes: int | None) -> tuple[torch.Tensor, int]:
    """The pool's memory and its budget. A GPU's is taken now; the host's only as it is written."""
    if cache_bytes is None:
        cache_bytes = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _host_bytes() // 4
    size = max(cache_bytes // UNIT, 1) * UNIT
    try:
        if device.type == "cuda":
            return torch.empty(size, dtype=torch.uint8, device=device), cache_bytes
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8), cache_bytes
    except (torch.OutOfMemoryError, OSError):
        raise StartupError(f"--cache-bytes is {cache_bytes}, but {device} has not that much free") from None


def _host_bytes() -> int:
    """The machine's memory, or a container's limit."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for name in "memory.max", "memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes)
