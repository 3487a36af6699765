"""The memory of caches and resident tensors: one budget, for blocks of any size.

Blocks are counted by reference, so that forks can share pages. When the free bytes lie in holes that are too
small, the blocks between some of them slide together: no shape is refused while its bytes are free.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch

from attnd.engine.holes import Holes
from attnd_kernels.pages import UNIT, Pages, PageTable
from attnd_kernels.spec.ranges import Ints

MOVE_BYTES = 32 << 20  # at a time


@dataclass(slots=True, eq=False)
class Holding:
    """A reference to each of some blocks of one size. The pool rewrites `table` when they move."""

    table: PageTable  # where each starts
    units: int
    charge: int  # bytes that it counts for besides its blocks


class Pool:
    """`post` is told `used` whenever that changes."""

    def __init__(self, memory: torch.Tensor, capacity: int, post: Callable[[int], None]) -> None:
        self.memory, self.capacity, self.used, self._post = memory, capacity, 0, post
        self.pages = lru_cache(256)(partial(Pages, memory))
        self._holes = Holes(len(memory) // UNIT)
        self._references = np.zeros(len(memory) // UNIT, np.int32)  # at each block's first unit
        self._holdings: set[Holding] = set()

    def take(self, wanted: Sequence[tuple[int, int]]) -> list[PageTable] | None:
        """For each size, that many blocks, which the caller must `hold` at once. None asks for `compact`."""
        taken: list[Ints] = []
        for units, count in wanted:
            blocks = self._holes.take(units, count) if count else np.empty(0, np.int64)
            if blocks is None:
                for starts, (size, _) in zip(taken, wanted, strict=False):
                    self._holes.give_back(starts, starts + size)
                return None
            taken.append(blocks)
        self.count(sum(units * count for units, count in wanted) * UNIT)
        return [blocks.astype(np.int32) for blocks in taken]

    def hold(self, table: PageTable, units: int, charge: int = 0) -> Holding:
        holding = Holding(table, units, charge)
        self._references[table] += 1
        self._holdings.add(holding)
        self.count(charge)
        return holding

    def release(self, holdings: Sequence[Holding]) -> None:
        starts, stops = [], []
        for holding in holdings:
            self._holdings.remove(holding)
            self._references[holding.table] -= 1
            starts.append(holding.table[self._references[holding.table] == 0].astype(np.int64))
            stops.append(starts[-1] + holding.units)
            self.count(-len(starts[-1]) * holding.units * UNIT - holding.charge)
        if holdings:
            self._holes.give_back(np.concatenate(starts), np.concatenate(stops))

    def shorten(self, holding: Holding, blocks: int, charge: int) -> None:
        tail = Holding(holding.table[blocks:], holding.units, holding.charge - charge)
        holding.table, holding.charge = holding.table[:blocks].copy(), charge
        self._holdings.add(tail)
        self.release([tail])

    def count(self, size: int) -> None:
        self.used += size
        self._post(self.used)

    def is_shared(self, start: int) -> bool:
        return self._references.item(start) > 1

    def block(self, start: int, units: int) -> torch.Tensor:
        return self.memory[start * UNIT : (start + units) * UNIT]

    def compact(self, units: int) -> None:
        """Makes one hole of that many free units. No job that is yet to be launched may hold an address."""
        # Taken first: a move cannot be given up half way.
        spare = self.memory.new_empty(min(MOVE_BYTES, len(self.memory)))
        starts, stops, distances = self._holes.join(units)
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
            edges, moved = (
                np.append(starts, stops[-1]),
                np.concatenate([[0], distances, [0]]).astype(np.int32),
            )
            for holding in self._holdings:
                holding.table = holding.table - moved[edges.searchsorted(holding.table, "right")]
