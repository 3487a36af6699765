"""Every structured mask, as a range of keys for each row and a leading run of sink tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class KeyRanges(NamedTuple):
    """The lengths and masks of some sequences; each field has one entry a sequence.

    Row `i` sees key `j` when `j < stop(i)`, and `j >= start(i)` or `j < sinks`. Neither bound ever
    falls as `i` grows, so a block of rows is described by its first and its last.

    Fields are clamped to what can matter, so that kernels need only 32 bits: `low` and `high` lie
    in `[-sq, sk]`, `prefix` and `sinks` in `[0, sk]`, and `chunk` in `[1, max(sq, sk, 1)]`.
    """

    sq: Ints
    sk: Ints
    shift: Ints  # row i stands at position i + shift, which biases measure from
    low: Ints  # -sq where the left side is unbounded
    high: Ints  # sk where the right side is unbounded
    chunk: Ints  # 1 unless the mask is chunked
    prefix: Ints
    sinks: Ints

    def start(self, row: Ints | int) -> Ints:
        """The first key of each row's range. It may lie past `stop`: the range is then empty."""
        first: Ints = np.maximum(row + self.low, 0) // self.chunk * self.chunk
        return first

    def stop(self, row: Ints | int) -> Ints:
        """One past the last key that each row sees."""
        last: Ints = np.minimum(np.maximum(row + self.high, self.prefix), self.sk)
        return last
