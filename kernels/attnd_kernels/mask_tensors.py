"""Checks the values in a request's integer tensors, and gives them the dtypes that back ends read."""

import torch

from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import LENGTH_LIMIT
from attnd_kernels.spec.sparse import position_limit


def normalise(problem: Problem, inputs: dict[str, torch.Tensor]) -> None:
    """Makes `inputs` what `Backend.prepare` takes. A tensor that has the right dtype is not copied."""
    if "mask_values" in inputs:
        inputs["mask_values"] = as_bool(inputs["mask_values"])
    if problem.v_from_k and "k" in inputs:
        inputs["v"] = inputs["k"].narrow(problem.layout.index("d"), 0, problem.v_from_k)
    for name in problem.sparse.tensors if problem.sparse else ():
        tensor = converted(name, inputs[name])
        inputs[name] = _checked_positions(tensor, problem) if name == "token_positions" else tensor


def converted(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A sparse mask or `token_positions`, or any part of one, in the dtype that back ends read."""
    return as_bool(tensor, name) if name == "block_mask" else as_int32(tensor)


def as_bool(mask_values: torch.Tensor, name: str = "mask_values") -> torch.Tensor:
    if mask_values.dtype == torch.bool:
        return mask_values
    visible = mask_values == 1
    if not bool((visible | (mask_values == 0)).all()):
        raise InvalidRequest(f"{name} holds integers other than 0 and 1: use bias_values to weight keys")
    return visible


def as_int32(keys: torch.Tensor) -> torch.Tensor:
    """Numbers that lie before or past all possible keys still do so."""
    if keys.itemsize < 4 or keys.dtype == torch.int32:
        return keys.int()
    wide = keys.long()
    if keys.dtype == torch.uint64:
        wide = wide.masked_fill(wide < 0, LENGTH_LIMIT)
    return wide.clamp(-1, LENGTH_LIMIT).int()


def _checked_positions(positions: torch.Tensor, problem: Problem) -> torch.Tensor:
    limit = position_limit(problem)
    if positions.is_cuda and torch.cuda.is_current_stream_capturing():
        return positions.clamp(0, limit - 1)  # a CUDA graph cannot raise
    lowest, highest = torch.stack(positions.aminmax()).tolist() if positions.numel() else (0, 0)
    if lowest < 0 or highest >= limit:
        why = "" if limit == LENGTH_LIMIT else ", under a relative bias with so large a max_distance"
        side = "below 0" if lowest < 0 else f"of {limit} or more"
        raise InvalidRequest(
            f"token_positions holds a position {side}, but each must be 0 to {limit - 1}{why}"
        )
    return positions
