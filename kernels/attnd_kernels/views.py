"""Views of a request's tensors in one axis order, whatever its layout."""

from collections.abc import Mapping
from typing import NamedTuple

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


class SparseMasks(NamedTuple):
    """A request's sparse masks and `token_positions`; None for each that did not come.

    `b` is 1 or the batch size. `h` is 1, the key heads or the query heads: query head `n` reads entry
    `n // (heads // h)`.
    """

    key_ranges: torch.Tensor | None  # [b, h, rows or 1, ranges, 2]
    block_mask: torch.Tensor | None  # [b, h, blocks of rows, blocks of keys]
    key_indices: torch.Tensor | None  # [b, h, rows, listed keys]
    # [b, n]. A sequence with `sq` rows uses its first `n - (problem.rows - sq)` entries, for that many last
    # keys. So row `i` has entry `n - problem.rows + i`.
    token_positions: torch.Tensor | None

    @property
    def heads(self) -> int:
        """How many heads have masks of their own: the largest `h`."""
        return max([mask.shape[1] for mask in self[:3] if mask is not None], default=1)


def sparse_masks(problem: Problem, inputs: Mapping[str, torch.Tensor]) -> SparseMasks:
    def view(name: str, leading: str, wanted: str, own: str) -> torch.Tensor | None:
        if (tensor := inputs.get(name)) is None:
            return None
        return canonical(tensor, (leading + own)[-tensor.dim() :], wanted + own)

    axes = problem.score_axes
    return SparseMasks(
        view("key_ranges", axes, "bh", "qne"),
        view("block_mask", axes, "bh", "qk"),
        view("key_indices", axes, "bh", "qn"),
        view("token_positions", "b", "b", "n"),
    )
