"""The bucket of a relative bias at each distance, as a table that back ends look up."""

import math
from functools import lru_cache

import torch

from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.relative import Relative
from attnd_kernels.spec.sparse import position_limit


def longest_sequence(problem: Problem) -> int:
    """The longest query or key length, which bounds the distance between any row and key.

    With `token_positions`, it is the bound on positions instead.
    """
    if problem.sparse and problem.sparse.by_position:
        return position_limit(problem)
    return int(max(problem.ranges.sq.max(initial=0), problem.ranges.sk.max(initial=0)))


def horizon(relative: Relative, longest: int) -> int:
    """The largest distance that a bucket table must cover: past every pair, or well into the last bucket.

    It is rounded up to a power of two, so that few lengths need a new table.
    """
    return min(1 << max(longest, 255).bit_length(), 2 * relative.max_distance)


@lru_cache(16)
def bucket_table(relative: Relative, buckets: int, horizon: int) -> torch.Tensor:
    """The buckets of the distances from `-reach` to `reach`, on the CPU, to be read only.

    `reach` is the least that lets a farther distance, up to `horizon`, take the nearer end's bucket.
    """
    side = relative.side(buckets)
    exact = side // 2
    # Models learned their tables with the edges where float32 put them, so these are Transformers'
    # operations in its order. NumPy's logarithm, or a GPU's division, would move some edges by one.
    far = torch.arange(exact, max(horizon + 1, exact), device="cpu").float()
    steps = (far / exact).log() / math.log(relative.max_distance / exact) * (side - exact)
    near = torch.arange(min(exact, horizon + 1), device="cpu")
    left = torch.cat([near, exact + steps.clamp(max=side).long()]).clamp(max=side - 1)
    reach = int((left != left[-1]).nonzero().max()) + 1
    left = left[: reach + 1]
    right = left[1:] + side if relative.bidirectional else torch.zeros_like(left[1:])
    return torch.cat([left.flip(0), right])
