"""A block pool: one tier's memory, under one budget. Each block holds a page, or a resident tensor.

Blocks come in any size, since caches differ in shape. If the free space is too fragmented for one, the pool
is compacted, so no shape is refused while its bytes are free. No allocator library can move blocks, which is
why this one is written by hand.
"""

import mmap
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from attnd.engine.kv_cache.columns import ABSENT, Flags, Ids, extended
from attnd.errors import StartupError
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

    def take_each(self, units: Ints) -> Ints | None:
        """As `take`, for a block of each of those sizes."""
        if len(sizes := set(units.tolist())) == 1:
            return self.take(sizes.pop(), len(units))
        starts = np.full(len(units), ABSENT, np.int64)
        for size in sorted(sizes, reverse=True):
            if (blocks := self.take(size, int((units == size).sum()))) is None:
                self.give_back(starts[units > size], (starts + units)[units > size])
                return None
            starts[units == size] = blocks
        return starts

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


class BlockPool:
    """`on_used` is told `used` whenever that changes."""

    def __init__(self, memory: torch.Tensor, capacity: int, on_used: Callable[[int], None]) -> None:
        self.memory, self.capacity, self.used, self._on_used = memory, capacity, 0, on_used
        self.pages = lru_cache(256)(partial(Pages, memory))
        self.starts: PageTable = np.empty(0, np.int32)  # by page id: the unit where it lies, or ABSENT
        self.compactions = 0
        self._free_list = FreeList(len(memory) // UNIT)
        self._owners = np.zeros(len(memory) // UNIT, np.int32)  # at each block's first unit: its page id + 1

    @property
    def room(self) -> int:
        return self.capacity - self.used

    def cover(self, page_ids: int) -> None:
        """Lets `starts` be read for that many ids."""
        if len(self.starts) < page_ids:
            self.starts = extended(self.starts, page_ids, ABSENT)

    def holds(self, ids: Ids) -> Flags:
        return self.starts[ids] >= 0

    def place(self, ids: Ids, units: Ints) -> bool:
        """Gives each of those pages a block of its size, or none of them. False asks for `compact`."""
        if (starts := self._free_list.take_each(units)) is None:
            return False
        self.starts[ids], self._owners[starts] = starts, ids + 1
        self.charge(int(units.sum()) * UNIT)
        return True

    def remove(self, ids: Ids, units: Ints) -> None:
        """Frees the blocks of those pages that have one here."""
        starts = self.starts[ids].astype(np.int64)
        starts, units = starts[starts >= 0], units[starts >= 0]
        self.starts[ids], self._owners[starts] = ABSENT, 0
        self._free_list.give_back(starts, starts + units)
        self.charge(-int(units.sum()) * UNIT)

    def charge(self, size: int) -> None:
        self.used += size
        self._on_used(self.used)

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

        owners = self._owners[sources]
        self._owners[sources] = 0
        self._owners[target : target + len(sources)] = owners
        (firsts,) = owners.nonzero()
        self.starts[owners[firsts] - 1] = target + firsts
        free.join(first, count, int(stops[-1]))
        self.compactions += 1
        return True

    def _next_block(self, start: int, stop: int) -> int:
        """Where the first block from `start` on begins, or `stop`. A block always moves whole."""
        for first in range(start, stop, _SCAN_UNITS):
            if len(found := np.flatnonzero(self._owners[first : min(first + _SCAN_UNITS, stop)])):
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


def reserve_memory(
    device: torch.device, cache_bytes: int | None, flag: str = "--cache-bytes"
) -> tuple[torch.Tensor, int]:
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
        raise StartupError(f"{flag} is {cache_bytes}, but {device} has not that much free") from None
