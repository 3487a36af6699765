"""Converts a request's numbers to the dtype that a back end computes in."""

import torch


def narrowed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Converts with saturation, so that a finite number stays finite: -inf would mask a key."""
    if tensor.dtype == torch.float64 and dtype != torch.float64:
        largest = torch.finfo(dtype).max
        tensor = torch.where(tensor.isinf(), tensor, tensor.clamp(-largest, largest))
    return tensor.to(dtype)
