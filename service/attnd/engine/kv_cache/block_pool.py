"""The block pool: the device memory of caches and resident tensors, under the one budget --cache-bytes.

Blocks are reference counted, so that forks share pages. They come in any size, since caches differ in shape.
If the free space is too fragmented for one, the pool is compacted, so no shape is refused while its bytes are
free. No allocator library can move blocks, which is why this one is written by hand.
"""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, groupby, pairwise
from operator import itemgetter

import numpy as np
import torch

from attnd.errors import StartupError
from attnd.tenants import DEFAULT, MAX_TENANTS
from attnd_kernels.cgroups import usable_memory
from attnd_kernels.pages import UNIT, Pages, PageTable
from attnd_kernels.spec.ranges import Ints

MOVE_BYTES = 32 << 20  # of scratch memory, through which a compaction moves blocks
_SCAN_UNITS = 1 << 14


class FreeList:
    """The pool's free runs, in units of 4 KiB."""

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

    def cheapest_merge(self, units: int, pinned: Ints) -> tuple[int, int] | None:
        """The first and last of neighbouring free runs that add up to `units`, with the least between them.

        None if every choice would have a block between them that starts at one of `pinned`.
        """
        sizes = self.stops - self.starts
        ends = sizes.cumsum()
        lasts = ends.searchsorted(ends - sizes + units)
        (firsts,) = (lasts < len(ends)).nonzero()
        pinned_before = np.sort(pinned).searchsorted(self.starts)
        firsts = firsts[pinned_before[lasts[firsts]] == pinned_before[firsts]]
        if not len(firsts):
            return None
        used_before = self.stops - ends
        first = int(firsts[(used_before[lasts[firsts]] - used_before[firsts]).argmin()])
        return first, int(lasts[first])

    def join(self, first: int, count: int, stop: int) -> None:
        """Replaces `count` runs by one that ends at `stop`, once all that was between them has moved down."""
        joined = slice(first, first + count)
        size = (self.stops[joined] - self.starts[joined]).sum()
        self.starts, self.stops = np.delete(self.starts, joined), np.delete(self.stops, joined)
        self.give_back(np.array([stop - size]), np.array([stop]))


@dataclass(slots=True, eq=False)
class Relocation:
    """What one compaction moved. A table catches up when it is next read, since there may be millions."""

    edges: Ints | None = (
        None  # of the runs that moved; None in the newest record, until a compaction fills it
    )
    distances: PageTable | None = None  # for each gap between the edges, and for either side
    next: "Relocation | None" = None


@dataclass(slots=True, eq=False)
class BlockTable:
    """A reference to each of some blocks of one size. It never changes, so forks share it whole."""

    _table: PageTable
    units: int  # of each block
    tenant: int
    _relocation: Relocation  # the first that `_table` does not reflect
    holders: int = 1

    @property
    def table(self) -> PageTable:
        """Where each block starts, in units."""
        while (relocation := self._relocation).next:
            assert relocation.edges is not None and relocation.distances is not None
            self._table = (
                self._table - relocation.distances[relocation.edges.searchsorted(self._table, "right")]
            )
            self._relocation = relocation.next
        return self._table


class BlockPool:
    """`on_used` is told `used` whenever that changes. `used_by` holds each tenant's part of it."""

    def __init__(
        self,
        memory: torch.Tensor,
        capacity: int,
        on_used: Callable[[int], None],
        used_by: memoryview | None = None,
    ) -> None:
        self.memory, self.capacity, self.used, self._on_used = memory, capacity, 0, on_used
        self.used_by = used_by or [0] * MAX_TENANTS
        self.pages = lru_cache(256)(partial(Pages, memory))
        self._free_list = FreeList(len(memory) // UNIT)
        self._references = np.zeros(len(memory) // UNIT, np.int32)  # tables, at each block's first unit
        self.tables: set[BlockTable] = set()
        self._relocation = Relocation()

    def take(self, wanted: Sequence[tuple[int, int]], tenant: int = DEFAULT) -> list[PageTable] | None:
        """Allocates `count` blocks for each `(units, count)`, for `add_table`. None asks for `compact`."""
        taken: list[Ints] = []
        for units, run in groupby(wanted, itemgetter(0)):  # most are of one size, and are taken together
            counts = [count for _, count in run]
            blocks = self._free_list.take(units, sum(counts)) if any(counts) else np.empty(0, np.int64)
            if blocks is None:
                ends = [starts + size for starts, (size, _) in zip(taken, wanted, strict=False)]
                if taken:
                    self._free_list.give_back(np.concatenate(taken), np.concatenate(ends))
                return None
            taken += [blocks[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
        self.charge(tenant, sum(units * count for units, count in wanted) * UNIT)
        return [blocks.astype(np.int32) for blocks in taken]

    def add_table(self, table: PageTable, units: int, tenant: int = DEFAULT) -> BlockTable:
        blocks = BlockTable(table, units, tenant, self._relocation)
        self._references[table] += 1
        self.tables.add(blocks)
        return blocks

    def release(self, tables: Iterable[BlockTable]) -> None:
        """Drops one holder of each table, and frees the blocks that no table then refers to."""
        dropped: defaultdict[tuple[int, int], list[PageTable]] = defaultdict(list)
        for blocks in tables:
            blocks.holders -= 1
            if not blocks.holders:
                self.tables.remove(blocks)
                dropped[blocks.tenant, blocks.units].append(blocks.table)
        starts, stops = [], []
        for (tenant, units), its_tables in dropped.items():
            found = np.concatenate(its_tables)
            np.subtract.at(self._references, found, np.int32(1))
            if len(freed := found[self._references[found] == 0]):
                starts.append((np.unique(freed) if len(its_tables) > 1 else freed).astype(np.int64))
                stops.append(starts[-1] + units)
                self.charge(tenant, -len(starts[-1]) * units * UNIT)
        if starts:
            self._free_list.give_back(np.concatenate(starts), np.concatenate(stops))

    def charge(self, tenant: int, size: int) -> None:
        self.used += size
        self.used_by[tenant] += size
        self._on_used(self.used)

    def is_shared(self, start: int) -> bool:
        return self._references.item(start) > 1

    def block(self, start: int, units: int) -> torch.Tensor:
        return self.memory[start * UNIT : (start + units) * UNIT]

    def compact(self, units: int, max_units: int = 2**62, pinned: Sequence[PageTable] = ()) -> bool:
        """Moves blocks down to make one free run of `units`, but stops after about `max_units` of them.

        The blocks in `pinned` stay, and False means that they are in the way. No other job that has yet to
        launch may hold an address.
        """
        free = self._free_list
        if not (merge := free.cheapest_merge(units, np.concatenate([*pinned, free.starts[:0]]))):
            return False
        first, last = merge
        if first == last:
            return True
        starts, stops = free.stops[first:last].copy(), free.starts[first + 1 : last + 1].copy()  # used runs
        count = min(int((stops - starts).cumsum().searchsorted(max_units)) + 1, len(starts))
        starts, stops = starts[:count], stops[:count]
        if (cut := starts[-1] + max_units - (stops - starts)[:-1].sum()) < stops[-1]:
            stops[-1] = self._next_block(cut, stops[-1])
        distances = (free.stops - free.starts)[first : first + count].cumsum()
        target = int(free.starts[first])
        sources = target + np.arange((stops - starts).sum()) + distances.repeat(stops - starts)
        self._move_down(sources, target)

        references = self._references[sources]
        self._references[sources] = 0
        self._references[target : target + len(sources)] = references
        free.join(first, count, int(stops[-1]))
        done, self._relocation = self._relocation, Relocation()
        done.edges, done.next = np.append(starts, stops[-1]), self._relocation
        done.distances = np.concatenate([[0], distances, [0]]).astype(np.int32)
        return True

    def _next_block(self, start: int, stop: int) -> int:
        """Where the first block from `start` on begins, or `stop`. A block always moves whole."""
        for first in range(start, stop, _SCAN_UNITS):
            if len(found := np.flatnonzero(self._references[first : min(first + _SCAN_UNITS, stop)])):
                return first + int(found[0])
        return stop

    def _move_down(self, sources: Ints, target: int) -> None:
        """Packs those units, which ascend, from `target` on."""
        rows, step = self.memory.view(torch.int64).view(-1, UNIT // 8), MOVE_BYTES // UNIT
        # Allocated first, since a move cannot be given up half way.
        spare = rows.new_empty(min(step, len(sources)), UNIT // 8)
        index = torch.from_numpy(sources).to(rows.device)
        for piece in index.split(step):
            rows[target : target + len(piece)] = torch.index_select(rows, 0, piece, out=spare[: len(piece)])
            target += len(piece)


def reserve_memory(device: torch.device, cache_bytes: int | None) -> tuple[torch.Tensor, int]:
    """The pool's memory and its budget. A GPU's is taken now; the host's only as it is written."""
    if cache_bytes is None:
        cache_bytes = (
            torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else usable_memory() // 4
        )
    size = max(cache_bytes // UNIT, 1) * UNIT
    try:
        if device.type == "cuda":
            return torch.empty(size, dtype=torch.uint8, device=device), cache_bytes
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8), cache_bytes
    except (torch.OutOfMemoryError, OSError):
        raise StartupError(f"--cache-bytes is {cache_bytes}, but {device} has not that much free") from None
