"""What a request with sparse masks costs. It depends on their values, which only the engine can read."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from attnd.engine.cost_model import CostModel
from attnd.engine.task import PAUSE, TaskCoroutine
from attnd.errors import too_large
from attnd_kernels.mask_tensors import converted
from attnd_kernels.spec.problem import Problem
from attnd_kernels.views import sparse_masks
from attnd_kernels.visibility import TILE, count_pairs


class Cost(NamedTuple):
    flops: int  # of the pairs that the masks show
    seconds: float  # an estimate, from the pairs that the kernels visit


def converted_in_pieces(name: str, tensor: torch.Tensor, piece_bytes: int) -> TaskCoroutine[torch.Tensor]:
    """As `mask_tensors.converted`, which on a large tensor would hold up other requests."""
    flat, step = tensor.reshape(-1), max(piece_bytes // tensor.itemsize, 1)
    if len(flat) <= step or (dtype := converted(name, flat[:0]).dtype) == tensor.dtype:
        return converted(name, tensor)
    whole = torch.empty_like(flat, dtype=dtype)
    for first in range(0, len(flat), step):
        whole[first : first + step] = converted(name, flat[first : first + step])
        yield PAUSE
    return whole.view(tensor.shape)


def sparse_cost(
    problem: Problem,
    tensors: Mapping[str, torch.Tensor],
    costs: CostModel,
    token_bytes: int,
    max_work: int,
    raise_if_cancelled: Callable[[], None],
) -> TaskCoroutine[Cost]:
    """Raises a 413 if the request visits more than `max_work`, unless that is 0."""
    pair_work = problem.pair_work // problem.heads
    for pairs in count_pairs(problem, tensors):
        visited = pairs.visited
        if max_work and visited * pair_work > max_work:
            raise too_large(
                f"the request takes at least {visited * pair_work} flops in the tiles or listed keys that "
                f"its masks touch, but --max-flops is {max_work}: split it"
            )
        yield PAUSE
        raise_if_cancelled()
    masks = sparse_masks(problem, tensors)
    # Each row reads its own listed keys. Otherwise a tile of rows shares them.
    sharing = 1 if masks.key_indices is not None else min(max(problem.rows, 1), TILE)
    key_bytes = visited // (problem.heads * sharing) * token_bytes if sharing < TILE else 0
    seconds = costs.job_seconds(problem, key_bytes, visited * pair_work, masks.heads)
    return Cost(pairs.shown * problem.pair_flops // problem.heads, seconds)
