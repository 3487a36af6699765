"""Gathers a request's sequences into groups that one operator call can take together."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import Ints, KeyRanges

BUDGET = 2**22  # elements in a scratch tensor, wherever the work can be cut that fine

Index = slice | torch.Tensor


class Group(NamedTuple):
    """Sequences with the same lengths and mask."""

    ranges: KeyRanges  # of any one of the sequences
    size: int
    sequences: Index  # along the batch axis
    q_at: Index  # along the first axis of `by_sequence`, for q, out and lse
    k_at: Index  # likewise for k and v
    first: int = 0  # the index of its first sequence


def groups(problem: Problem, alone: bool = False) -> Iterator[Group]:
    """The groups, which hold each sequence that has a row once. With `alone`, each has one sequence."""
    ranges = problem.ranges
    if problem.packed:
        q_starts, k_starts = ranges.sq.cumsum() - ranges.sq, ranges.sk.cumsum() - ranges.sk
    for alike in _alike(ranges):
        first = alike[0]
        one = KeyRanges(*(field[first : first + 1] for field in ranges))
        sq, sk = int(one.sq[0]), int(one.sk[0])
        if sq == 0:
            continue
        # Scattered sequences are copied to be gathered, so long ones go alone, as views.
        elements = problem.heads * max(sq * sk, (sq + sk) * max(problem.head_dim, problem.v_head_dim))
        most = 1 if alone else max(BUDGET // elements, 1)
        for begin in range(0, len(alike), most):
            members = alike[begin : begin + most]
            at = _index(members)
            if problem.packed:
                yield Group(
                    one,
                    len(members),
                    at,
                    _index(q_starts[members]),
                    _index(k_starts[members]),
                    int(members[0]),
                )
            else:
                yield Group(one, len(members), at, at, at, int(members[0]))


def head_runs(heads: slice, share: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Cuts query heads into runs of at most `most`, each with its key heads. `share` read each key head."""
    first = heads.start
    while first < heads.stop:
        if most >= share:  # whole key heads
            last = min(first + most // share * share, heads.stop)
        else:  # a part of one
            last = min(first + most, (first // share + 1) * share, heads.stop)
        yield slice(first, last), slice(first // share, (last - 1) // share + 1)
        first = last


def by_sequence(tensor: torch.Tensor, length: int, packed: bool) -> torch.Tensor:
    """A `bhsd` view without the padding. Packed tokens appear as a sequence starting at every token."""
    if not packed:
        return tensor if tensor.shape[2] == length else tensor[:, :, :length]
    _, heads, tokens, dim = tensor.shape
    return tensor.as_strided(
        (tokens - length + 1, heads, length, dim), (tensor.stride(2), *tensor.stride()[1:])
    )


def _alike(ranges: KeyRanges) -> list[Ints]:
    """The indices of the sequences, grouped by equal lengths and masks."""
    batch = len(ranges.sq)
    if batch <= 1:
        return [np.zeros(1, np.int64)] * batch
    varying = np.array([field for field in ranges if (field != field[0]).any()])
    if not len(varying):
        return [np.arange(batch)]
    order = np.lexsort(varying)  # stable, so each group stays ascending
    changes = np.diff(varying[:, order]).any(axis=0)
    return np.split(order, np.flatnonzero(changes) + 1)


def _index(places: Ints) -> Index:
    """A slice where the places are evenly spaced, since that indexes without a copy."""
    first, last = int(places[0]), int(places[-1])
    step = int(places[1]) - first if len(places) > 1 else 1
    if step > 0 and (len(places) <= 2 or (np.diff(places) == step).all()):
        return slice(first, last + 1, step)
    return torch.from_numpy(places)
