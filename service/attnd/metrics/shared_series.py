"""Counters and histograms in shared memory. Each process adds to its own, and any can sum them all.

Written by hand: a sample takes 0.45 µs, where prometheus_client's multiprocess mode takes 7 and needs a
folder that outlives a crash.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_KEY_BYTES, _VALUES = 128, 28
_RECORD = struct.Struct(f"{_KEY_BYTES}s{_VALUES}d")

Key = tuple[str, ...]  # a metric's name, then its labels' values


class Histogram(NamedTuple):
    values: "memoryview[float]"  # the sum; then the counts, not cumulative, of which the last has no bound
    bounds: Sequence[float]

    def observe(self, value: float) -> None:
        values, bounds = self
        values[0] += value
        values[1 + bisect_left(bounds, value)] += 1


def observe_each(histograms: Iterable[Histogram], samples: Iterable[float]) -> None:
    for (values, bounds), sample in zip(histograms, samples, strict=False):
        values[0] += sample
        values[1 + bisect_left(bounds, sample)] += 1


def find(memory: memoryview, key: Key) -> "memoryview[float]":
    """The values of a series in one process's memory, which gains the series if it lacks it."""
    name = "\n".join(key).encode().ljust(_KEY_BYTES, b"\0")
    start = 0
    while memory[start] and memory[start : start + _KEY_BYTES] != name:
        start += _RECORD.size
    memory[start + 1 : start + _KEY_BYTES] = name[1:]
    memory[start] = name[0]  # written last, since a non-zero first byte shows the record to other processes
    return memory[start + _KEY_BYTES : start + _RECORD.size].cast("d")


def add_up(memories: Iterable[memoryview]) -> dict[Key, NDArray[np.float64]]:
    sums: dict[Key, NDArray[np.float64]] = {}
    for memory in memories:
        for start in range(0, len(memory), _RECORD.size):
            if not memory[start]:
                break
            name, *values = _RECORD.unpack_from(memory, start)
            key = tuple(name.rstrip(b"\0").decode().split("\n"))
            sums[key] = sums.get(key, 0) + np.array(values)
    return sums
