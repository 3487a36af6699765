"""Cuts a sequence's rows into blocks, each with only the keys that it can see."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.cpu.groups import BUDGET
from attnd_kernels.spec.ranges import Ints, KeyRanges


class Block(NamedTuple):
    """A run of rows that each see a key. It holds all their keys, unless `only` says otherwise."""

    start: Ints  # for each row
    stop: Ints
    first_row: int
    sinks: int
    only: slice | None = None  # a part of its keys, for `OnlineSoftmax`

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.start))

    @property
    def spans(self) -> list[slice]:
        """The keys that some row sees: one run, or the sink tokens and then a run."""
        if self.only:
            return [self.only]
        first, last = int(self.start[0]), int(self.stop[-1])
        if first <= self.sinks:
            return [slice(0, last)]
        return [
            span for span in (slice(0, min(self.sinks, last)), slice(first, last)) if span.start < span.stop
        ]

    def keys(self) -> Ints:
        return np.concatenate([np.arange(span.start, span.stop) for span in self.spans])

    def is_full(self) -> bool:
        """Whether each row sees all of `spans`."""
        return self._same_start() and bool(self.stop[0] == self.stop[-1])

    def is_triangle(self) -> bool:
        """Whether the first row sees the first key of `spans`, and each later row one more."""
        (span, *others), rows = self.spans, len(self.stop)
        stops = np.minimum(np.arange(span.start + 1, span.start + 1 + rows), span.stop)
        return not others and self._same_start() and np.array_equal(self.stop, stops)

    def hide(self, scores: torch.Tensor) -> None:
        """Writes -inf over the masked pairs of `[..., rows, keys]`, which lie only near its two sides."""
        keys = self.keys()
        past_sinks, last_start, first_stop = keys.searchsorted(
            (self.sinks, self.start[-1], self.stop[0])
        ).tolist()
        if past_sinks < last_start:
            early = keys[past_sinks:last_start] < self.start[:, None]
            scores[..., past_sinks:last_start].masked_fill_(torch.from_numpy(early), -math.inf)
        if first_stop < len(keys):
            late = keys[first_stop:] >= self.stop[:, None]
            scores[..., first_stop:].masked_fill_(torch.from_numpy(late), -math.inf)

    def height(self) -> int:
        """How many rows to put in a block: few under a narrow mask, where a tall block is mostly masked."""
        widest = int((self.stop - np.maximum(self.start - self.sinks, 0)).max())
        height = 64 if widest <= 512 else 256
        return max(1, min(height, BUDGET // max(widest, 1)))

    def part(self, begin: int, end: int) -> "Block":
        return Block(self.start[begin:end], self.stop[begin:end], self.first_row + begin, self.sinks)

    def split(self, height: int) -> Iterator["Block"]:
        # The last block goes first: under a causal mask the scratch tensors then shrink, and reuse memory
        # that is already mapped.
        for row in reversed(range(0, len(self.start), height)):
            yield self.part(row, row + height)

    def split_keys(self, width: int) -> Iterator["Block"]:
        for span in self.spans:
            for first in range(span.start, span.stop, width):
                yield self._replace(only=slice(first, min(first + width, span.stop)))

    def sliding(self, height: int) -> tuple[int, int]:
        """The rows, in whole blocks, over which a window slides one key with each row; perhaps none."""
        (moves,) = ((np.diff(self.start) == 1) & (np.diff(self.stop) == 1)).nonzero()
        if self.sinks or len(moves) < 2 * height or moves[-1] - moves[0] >= len(moves):
            return 0, 0
        return int(moves[0]), int(moves[0]) + (len(moves) + 1) // height * height

    def _same_start(self) -> bool:
        return bool(self.start[-1] <= max(self.sinks, self.start[0]))


def seeing_rows(ranges: KeyRanges) -> Block | None:
    """All the rows of one sequence that see a key. Under every structured mask they are one run."""
    rows, sinks = np.arange(ranges.sq[0]), int(ranges.sinks[0])
    start, stop = ranges.start(rows), ranges.stop(rows)
    (seeing,) = (stop > (0 if sinks else start)).nonzero()
    if not len(seeing):
        return None
    run = slice(int(seeing[0]), int(seeing[-1]) + 1)
    return Block(np.minimum(start[run], stop[run]), stop[run], run.start, sinks)
