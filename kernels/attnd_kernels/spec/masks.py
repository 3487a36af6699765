"""The structured masks, and the keys that each shows."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import numpy as np

from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.ranges import LENGTH_LIMIT, Ints, KeyRanges, OneRange, repeated

Align = Literal["top_left", "bottom_right"]

FAR = 2 * LENGTH_LIMIT  # further than any key lies from any row's position


class Band(NamedTuple):
    """The mask fields of `KeyRanges`, within ±FAR but not yet clamped to the lengths."""

    low: Ints | int = -FAR
    high: Ints | int = FAR
    chunk: int = 1
    prefix: Ints | int = 0
    sinks: int = 0


@dataclass(frozen=True, slots=True)
class Mask(ABC):
    align: Align | None  # None where the request did not say

    @abstractmethod
    def band(self, shift: Ints | int, batch: int) -> Band: ...

    @abstractmethod
    def canonical(self) -> str:
        """One spelling for all that mean the same; it is valid input."""

    def as_generic(self, sq: int, sk: int) -> tuple[int, int] | None:
        """`y` and `x` as `g:y,x` would state this mask, if it is one band."""
        return None

    def shift(self, sq: Ints | int, sk: Ints | int) -> Ints | int:
        return 0 if self.align == "top_left" else sk - sq

    def ranges(self, sq: Ints | int, sk: Ints | int, batch: int) -> KeyRanges:
        """The mask over `batch` sequences. A length is one for them all, or one for each."""
        if self.align is None and batch:
            _require_square(sq, sk)
        shift = self.shift(sq, sk)
        low, high, chunk, prefix, sinks = self.band(shift, batch)
        if isinstance(sq, int) and isinstance(sk, int) and isinstance(prefix, int):
            # Python's arithmetic on one sequence takes less time than two NumPy calls.
            return repeated(self.one_range(sq, sk), batch)
        table = np.empty((len(KeyRanges._fields), batch), np.int64)
        for row, field in enumerate((sq, sk, shift, low, high, chunk, prefix, sinks)):
            table[row] = field
        ranges = KeyRanges(*table)
        for edge in (ranges.low, ranges.high):
            np.minimum(np.maximum(edge, -sq), sk, out=edge)
        np.minimum(ranges.prefix, sk, out=ranges.prefix)
        np.minimum(ranges.sinks, sk, out=ranges.sinks)
        if chunk > 1:
            np.minimum(chunk, np.maximum(np.maximum(sq, sk), 1), out=ranges.chunk)
        return ranges

    def over_equal_lengths(self, sq: int, sk: int, batch: int) -> KeyRanges | OneRange:
        """As `ranges`; but where all the sequences have the same range, only that one."""
        if self.align is None and sq != sk and batch:
            _require_square(sq, sk)
        return self.one_range(sq, sk)

    def one_range(self, sq: int, sk: int) -> OneRange:
        """The mask over one sequence, as plain integers.

        The mask must be the same for every sequence, and must have an alignment unless `sq == sk`.
        """
        shift = 0 if self.align == "top_left" else sk - sq
        low, high, chunk, prefix, sinks = cast(OneRange, self.band(shift, 1))
        # Every request comes through here, and `min` and `max` take ten times as long as these comparisons.
        low = -sq if low < -sq else sk if low > sk else low
        high = -sq if high < -sq else sk if high > sk else high
        chunk = min(chunk, max(sq, sk, 1)) if chunk > 1 else 1
        return sq, sk, shift, low, high, chunk, prefix if prefix < sk else sk, sinks if sinks < sk else sk

    def _as_json(self, kind: str, **fields: object) -> str:
        return json.dumps(
            {"type": kind, **fields, "align": self.align or "bottom_right"}, separators=(",", ":")
        )


@dataclass(frozen=True, slots=True)
class Full(Mask):
    def band(self, shift: Ints | int, batch: int) -> Band:
        return Band()

    def canonical(self) -> str:
        return "n"

    def as_generic(self, sq: int, sk: int) -> tuple[int, int]:
        return sq, sk


@dataclass(frozen=True, slots=True)
class Window(Mask):
    """Causal unless told otherwise. A negative side is unbounded."""

    left: int = -1
    right: int = 0
    sinks: int = 0

    def band(self, shift: Ints | int, batch: int) -> Band:
        left, right, sinks = self.left, self.right, self.sinks
        low = -FAR if left < 0 else shift - (left if left < FAR else FAR)
        high = FAR if right < 0 else shift + (right + 1 if right < FAR else FAR)
        return Band(low, high, 1, 0, sinks if sinks < FAR else FAR)

    def canonical(self) -> str:
        sinks = f":{self.sinks}" if self.sinks else ""
        return (
            f"{'t' if self.align == 'top_left' else 'b'}({max(self.left, -1)}:{max(self.right, -1)}{sinks})"
        )

    def as_generic(self, sq: int, sk: int) -> tuple[int, int] | None:
        if self.sinks and self.left >= 0:
            return None
        shift = int(self.shift(sq, sk))
        return (
            sq if self.left < 0 else self.left + 1 - shift,
            sk if self.right < 0 else self.right + 1 + shift,
        )


@dataclass(frozen=True, slots=True)
class Generic(Mask):
    """A band measured from the row's index. Its alignment only places the biases."""

    y: int
    x: int

    def band(self, shift: Ints | int, batch: int) -> Band:
        return Band(max(-FAR, min(1 - self.y, FAR)), max(-FAR, min(self.x, FAR)))

    def canonical(self) -> str:
        return f"g({self.y}:{self.x})"

    def as_generic(self, sq: int, sk: int) -> tuple[int, int]:
        return self.y, self.x


@dataclass(frozen=True, slots=True)
class Prefix(Mask):
    length: int | tuple[int, ...]

    def over_equal_lengths(self, sq: int, sk: int, batch: int) -> KeyRanges | OneRange:
        if isinstance(self.length, int):
            return Mask.over_equal_lengths(self, sq, sk, batch)
        return self.ranges(sq, sk, batch)

    def band(self, shift: Ints | int, batch: int) -> Band:
        if isinstance(self.length, int):
            return Band(high=shift + 1, prefix=min(self.length, FAR))
        if len(self.length) != batch:
            raise InvalidRequest(
                f"mask.length lists {len(self.length)} lengths, but must list {batch}, one for each sequence"
            )
        return Band(high=shift + 1, prefix=np.array([min(n, FAR) for n in self.length], np.int64))

    def canonical(self) -> str:
        return self._as_json("prefix", length=self.length)


@dataclass(frozen=True, slots=True)
class Chunked(Mask):
    size: int

    def band(self, shift: Ints | int, batch: int) -> Band:
        return Band(shift, shift + 1, chunk=min(self.size, FAR))

    def canonical(self) -> str:
        return self._as_json("chunked", size=self.size)


NO_MASK = Full("bottom_right")


def _require_square(sq: Ints | int, sk: Ints | int) -> None:
    differ = sq is not sk and sq != sk
    if differ if isinstance(differ, bool) else differ.any():
        first = np.argmax(differ)
        rows, keys = (length if isinstance(length, int) else length[first] for length in (sq, sk))
        raise InvalidRequest(
            f"mask has no alignment, which matters with {rows} rows and {keys} keys: "
            'set align to "top_left" (the string "t") or "bottom_right" (the string "b")'
        )
