"""Every structured mask, as a range of keys for each row and a leading run of sink tokens."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
OneRange = tuple[int, ...]  # the fields of `KeyRanges` for one sequence

LENGTH_LIMIT = 2**30  # lengths lie below it, so that a sum of two fits 32 bits and a product 64

_FEW = 16  # up to this many sequences, Python's arithmetic is faster than NumPy's
MANY = 2**14  # past this many sequences, a field that is the same for all is a read-only broadcast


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

    def area(self) -> int:
        """The visible pairs of all the sequences together."""
        if len(self.sq) <= _FEW:
            return sum(map(area_of, self.each()))
        if all(field.strides == (0,) for field in self):
            return len(self.sq) * area_of(tuple(field.item(0) for field in self))
        runs = (slice(first, first + MANY) for first in range(0, len(self.sq), MANY))
        return sum(sum(_area(np.minimum, *(field[run] for field in self)).tolist()) for run in runs)

    def each(self) -> Iterator[OneRange]:
        return zip(*(field.tolist() for field in self), strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # Every request crosses to the engine's process, and bytes pickle several times as fast as arrays.
        if len(self.sq) <= MANY:
            return _from_bytes, (np.array(self, np.int64).tobytes(),)
        return spread, (len(self.sq), *map(_compact, self))


def spread(batch: int, *fields: NDArray[np.integer[Any]] | int) -> KeyRanges:
    """`KeyRanges` from fields that each have an entry for every sequence, or one for them all."""
    return KeyRanges(*(np.broadcast_to(np.asarray(field, np.int64), batch) for field in fields))


def repeated(one: OneRange, batch: int) -> KeyRanges:
    """`KeyRanges` for sequences that all have the same range."""
    if batch > MANY:
        return spread(batch, *one)
    return KeyRanges(*np.array(one, np.int64).repeat(batch).reshape(len(one), batch))


def _from_bytes(content: bytes) -> KeyRanges:
    fields = len(KeyRanges._fields)
    return KeyRanges._make(np.ndarray((fields, len(content) // (8 * fields)), np.int64, bytearray(content)))


def _compact(field: Ints) -> NDArray[np.integer[Any]] | int:
    least, most = (field.item(0),) * 2 if field.strides == (0,) else (int(field.min()), int(field.max()))
    return least if least == most else field.astype(np.min_scalar_type(min(least, -1 - most)))


def key_span(one: OneRange) -> tuple[int, int]:
    """The first row's start, and the last row's stop."""
    sq, sk, _, low, high, chunk, prefix, _ = one
    return max(low, 0) // chunk * chunk, min(max(sq - 1 + high, prefix), sk)


def keys_seen(one: OneRange) -> int:
    """How many keys lie in the sequence's `key_span`, or among its sinks."""
    (start, stop), sq, sinks = key_span(one), one[0], one[-1]
    return stop - max(min(start, stop) - sinks, 0) if sq else 0


def area_of(one: OneRange) -> int:
    return keys_seen(one) if one[0] == 1 else int(_area(min, *one))


def _area(least: Callable[[Any, Any], Any], *fields: Any) -> Any:
    """The visible pairs of each sequence, given integers and `min`, or arrays and `np.minimum`."""
    sq, sk, _, low, high, chunk, prefix, sinks = fields

    def staircase(n: Any, step: Any, cap: Any) -> Any:
        """The sum over `t` in `[0, n)` of `min(t // step * step, cap)`."""
        rising = least(n, (cap + step - 1) // step * step)
        top = rising // step * step
        return top * (top - step) // 2 + top * (rising - top) + cap * (n - rising)

    def excess(offset: Any, step: Any, floor: Any) -> Any:
        """The sum over rows of how far the bound at `row + offset`, at most `sk`, lies above `floor`."""
        first, last = offset - least(offset, 0), offset + sq - least(offset + sq, 0)
        below_sk = staircase(last, step, sk) - staircase(first, step, sk)
        return below_sk - (staircase(last, step, floor) - staircase(first, step, floor))

    # A row sees all before its stop, but for the gap between the sinks and its start. Only a plain
    # band can start past its stop, and then the gap ends at the stop.
    return sq * prefix + excess(high, 1, prefix) - excess(least(low, high), chunk, sinks)
