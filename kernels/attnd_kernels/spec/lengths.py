"""Checks `q_lens` and `kv_lens`, and the limits on a request's size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnd_kernels.spec.errors import InvalidRequest, TooLarge, quoted, shown
from attnd_kernels.spec.layouts import Sizes
from attnd_kernels.spec.parsing import as_integer
from attnd_kernels.spec.ranges import LENGTH_LIMIT, Ints

Lens = Sequence[int] | NDArray[np.integer[Any]]

MAX_SEQUENCE_HEADS = 2**22


class Lengths(NamedTuple):
    batch: int
    sq: Ints | int  # one for each sequence, or one for them all
    sk: Ints | int
    rows: int  # as in `Problem`
    keys: int


def padded_lengths(q: Sizes, k: Sizes, q_lens: Lens | None, kv_lens: Lens | None) -> Lengths:
    _limit_batch(q.batch, q.heads)
    limit_length("q", q.length)
    limit_length("k", k.length)
    sq = q.length if q_lens is None else _read("q_lens", q_lens, q.batch, "q", q.length)[0]
    sk = k.length if kv_lens is None else _read("kv_lens", kv_lens, q.batch, "k", k.length)[0]
    return Lengths(q.batch, sq, sk, q.length, k.length)


def packed_lengths(q: Sizes, k: Sizes, q_lens: Lens | None, kv_lens: Lens | None) -> Lengths:
    if q_lens is None:
        raise InvalidRequest('q_lens is missing, but layout "thd" needs the length of each sequence')
    batch = _count("q_lens", q_lens)
    _limit_batch(batch, q.heads)
    sq, rows = _read_packed("q_lens", q_lens, batch, "q", q.length)
    if kv_lens is not None:
        sk, keys = _read_packed("kv_lens", kv_lens, batch, "k", k.length)
        return Lengths(batch, sq, sk, rows, keys)
    if k.length != q.length:
        raise InvalidRequest(f"kv_lens is missing, but is needed: k has {k.length} tokens and q {q.length}")
    return Lengths(batch, sq, sq, rows, rows)


def limit_length(name: str, length: int) -> None:
    if length >= LENGTH_LIMIT:
        raise TooLarge(f"{name} has a length of {shown(length)}, but it must be under {LENGTH_LIMIT}")


def _limit_batch(batch: int, heads: int) -> None:
    # Even an empty batch has tables with an entry for each head.
    if max(batch, 1) * heads > MAX_SEQUENCE_HEADS:
        raise TooLarge(
            f"q has {shown(batch)} sequences of {shown(heads)} heads, "
            f"but sequences times heads must be at most {MAX_SEQUENCE_HEADS}"
        )


def _count(name: str, lens: object) -> int:
    if isinstance(lens, np.ndarray):
        if lens.ndim != 1 or lens.dtype.kind not in "iu":
            raise InvalidRequest(
                f"{name} is {lens.dtype} with {lens.ndim} axes, but must be a list of integers"
            )
    elif not isinstance(lens, list | Sequence) or isinstance(lens, str | bytes):
        raise InvalidRequest(
            f"{name} is {quoted(lens)}, but must be a list of integers, one for each sequence"
        )
    return len(lens)


def _read(name: str, lens: Lens, batch: int, tensor: str, length: int) -> tuple[Ints, int]:
    """The lengths, and the longest of them."""
    if (count := _count(name, lens)) != batch:
        raise InvalidRequest(f"{name} lists {count} lengths, but must list {batch}, one for each sequence")
    if not batch:
        return np.empty(0, np.int64), 0
    if isinstance(lens, np.ndarray):
        shortest, longest = int(lens.min()), int(lens.max())
    else:
        if set(map(type, lens)) != {int}:
            lens = [as_integer(f"{name}[{index}]", n) for index, n in enumerate(lens)]
        shortest, longest = min(lens), max(lens)
    if shortest < 0 or longest > length:
        came = shown(shortest if shortest < 0 else longest)
        raise InvalidRequest(f"{name} holds {came}, but each must be 0 to {length}, the length of {tensor}")
    limit_length(name, longest)
    return np.asarray(lens, np.int64), longest


def _read_packed(name: str, lens: Lens, batch: int, tensor: str, tokens: int) -> tuple[Ints, int]:
    lengths, longest = _read(name, lens, batch, tensor, tokens)
    if (total := int(lengths.sum())) != tokens:
        raise InvalidRequest(f"{name} sums to {total}, but must sum to {tokens}, the tokens in {tensor}")
    return lengths, longest
