"""Checks a response against attention in float64 NumPy. It shares no code with the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from attnd.bench.bodies import read_rows
from attnd.errors import ServiceError
from attnd.wire.tensors import Array

ROWS, HEADS = 16, 3  # the most that are compared in one response
# Relative to a row's largest value. Rounding stays well inside; a wrong mask or key is far outside.
TOLERANCE = {"bfloat16": 2**-5, "float16": 2**-8, "float32": 1e-4}


class Mask(NamedTuple):
    """A window of keys on each side of a row's position, aligned bottom-right; -1 is unbounded."""

    left: int = -1
    right: int = -1

    def __str__(self) -> str:
        return {NO_MASK: "n", CAUSAL: "b"}.get(self, f"b:{self.left},{self.right}")


NO_MASK, CAUSAL = Mask(), Mask(-1, 0)


@dataclass
class Expected:
    """A check of one request. The first and last rows and heads are compared, and some between."""

    q: Array  # [rows, heads, d]
    keys: Sequence[Array]  # the sequence's keys in chunks, each [tokens, key heads, d]
    values: Sequence[Array]
    mask: Mask = NO_MASK

    def __call__(self, response: bytes) -> str | None:
        try:
            count, out = read_rows(response, self._rows)
        except (ServiceError, ValueError, LookupError, TypeError):
            return f"it holds no readable `out` of shape {[1, *self.q.shape]}"
        if (count, *out.shape[1:]) != self.q.shape:
            return f"`out` has shape {[1, count, *out.shape[1:]]}, not {[1, *self.q.shape]}"
        for head, exact in self.exact.items():
            errors = np.abs(out[:, head] - exact).max(axis=1)
            allowed = TOLERANCE[self.q.dtype.name] * np.abs(exact).max(axis=1)
            for row, error, most in zip(self._rows, errors, allowed, strict=True):
                if not error <= most:  # NaN too
                    return f"row {row} of head {head} is off by {error:.3g}, where {most:.3g} is allowed"
        return None

    @cached_property
    def exact(self) -> dict[int, Array]:
        """The compared rows of each compared head."""
        return {head: self._attend(head) for head in _spread(self.q.shape[1], HEADS)}

    @property
    def _rows(self) -> list[int]:
        return _spread(len(self.q), ROWS)

    def _attend(self, head: int) -> Array:
        rows, heads, size = self.q.shape
        key_head = head // (heads // self.keys[0].shape[1])
        q = self.q[self._rows, head].astype(np.float64) / np.sqrt(size)
        positions = np.array(self._rows)[:, None] + sum(map(len, self.keys)) - rows
        out, total, start = np.zeros((len(q), size)), np.zeros((len(q), 1)), 0
        for keys, values in zip(self.keys, self.values, strict=True):
            # The workloads' scores are far too small to overflow float64, so no maximum is subtracted.
            weights = np.exp(q @ keys[:, key_head].astype(np.float64).T)
            indexes = np.arange(start, start + len(keys))
            if self.mask.left >= 0:
                weights[indexes < positions - self.mask.left] = 0
            if self.mask.right >= 0:
                weights[indexes > positions + self.mask.right] = 0
            out += weights @ values[:, key_head].astype(np.float64)
            total += weights.sum(axis=1, keepdims=True)
            start += len(keys)
        return out / total


def _spread(count: int, most: int) -> list[int]:
    return [int(index) for index in np.linspace(0, count - 1, min(count, most)).round()]
