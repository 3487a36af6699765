"""The structured masks, and the keys that each shows."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.ranges import LENGTH_LIMIT, MANY, Ints, KeyRanges, OneRange, spread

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
            one = self.one_range(sq, sk)
            if batch > MANY:
                return spread(batch, *one)
            return KeyRanges(*np.array(one, np.int64).repeat(batch).reshape(len(one), batch))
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

    def one_range(self, sq: int, sk: int) -> OneRange:
        """The mask over one sequence, as plain integers.

        The mask must be the same for every sequence, and must have an alignment unless `sq == sk`.
        """
        shift = int(self.shift(sq, sk))
        low, high, chunk, prefix, sinks = self.band(shift, 1)
        edges = max(-sq, min(int(low), sk)), max(-sq, min(int(high), sk))
        return sq, sk, shift, *edges, min(chunk, max(sq, sk, 1)), min(int(prefix), sk), min(sinks, sk)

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
        low = -FAR if self.left < 0 else shift - min(self.left, FAR)
        high = FAR if self.right < 0 else shift + min(self.right + 1, FAR)
        return Band(low, high, sinks=min(self.sinks, FAR))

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
