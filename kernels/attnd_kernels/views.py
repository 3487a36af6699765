"""Views of a request's tensors in one axis order, whatever its layout."""

import torch

from attnd_kernels.spec.problem import Problem


def canonical(tensor: torch.Tensor, layout: str, axes: str = "bhsd") -> torch.Tensor:
    """A view with the given axes; those that the layout lacks have size 1. Packed tokens count as `s`."""
    layout = layout.replace("t", "s")
    if layout == axes:
        return tensor
    shape = [tensor.shape[layout.index(axis)] if axis in layout else 1 for axis in axes]
    strides = [tensor.stride(layout.index(axis)) if axis in layout else 0 for axis in axes]
    return tensor.as_strided(shape, strides)


def like_scores(tensor: torch.Tensor, problem: Problem) -> torch.Tensor:
    """`probs`, or a tensor that broadcasts to it, as a view with four axes. Broadcast axes keep size 1."""
    layout = problem.score_axes + "qk"
    return canonical(tensor, layout[len(layout) - tensor.dim() :], "bhqk")
