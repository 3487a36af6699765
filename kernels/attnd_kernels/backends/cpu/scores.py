"""A request's bias and masks as one additive tensor, for one block at a time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from attnd_kernels.backends.base import Tensors
from attnd_kernels.backends.buckets import bucket_table, horizon, longest_sequence
from attnd_kernels.backends.cpu.blocks import Block
from attnd_kernels.backends.cpu.groups import Group
from attnd_kernels.backends.narrowing import narrowed
from attnd_kernels.row_masks import Rows
from attnd_kernels.spec.biases import default_slopes
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import LENGTH_LIMIT
from attnd_kernels.views import like_scores


class ScoreChanges:
    def __init__(
        self, problem: Problem, inputs: Tensors, dtype: torch.dtype, masked_from: Sequence[int] | None = None
    ) -> None:
        """`dtype` is that of the scores: float32 or float64. `masked_from` is as in `Paged`."""
        self.dtype, self._masked_from = dtype, masked_from
        self._bias = like_scores(inputs["bias_values"], problem) if problem.bias == "elementwise" else None
        self._visible = like_scores(inputs["mask_values"], problem) if "mask_values" in inputs else None
        self._slopes: torch.Tensor | None = None
        if problem.bias == "alibi":
            given = inputs.get("alibi_slopes")
            slopes = torch.from_numpy(default_slopes(problem.heads)) if given is None else given
            self._slopes = narrowed(slopes, dtype).reshape(-1, problem.heads, 1, 1)
            self._steep = bool((self._slopes.abs() > torch.finfo(dtype).max / LENGTH_LIMIT / 2).any())
        self._relative: tuple[torch.Tensor, torch.Tensor] | None = None
        if relative := problem.relative:
            values = inputs["bias_values"]
            buckets = bucket_table(relative, len(values), horizon(relative, longest_sequence(problem)))
            self._relative = values.T.to(dtype), buckets

    def __bool__(self) -> bool:
        return any(part is not None for part in (self._bias, self._visible, self._slopes, self._relative))

    def added(self, group: Group, heads: slice, block: Block) -> torch.Tensor:
        """The bias, and -inf where a key is hidden: `[n or 1, h or 1, rows, keys]`, to be read only."""
        keys = block.keys()
        size = len(block.start), len(keys)
        if self._slopes is not None:
            positions = np.arange(block.rows.start, block.rows.stop) + group.ranges.shift
            distance = torch.from_numpy(positions).int()[:, None] - torch.from_numpy(keys).int()
            added = self._alibi(distance, _part(self._slopes, group, heads, block))
        elif self._relative is not None:
            values, buckets = self._relative
            first = block.first_row + int(group.ranges.shift[0])
            rows = range(first, first + size[0])
            added = joined([_diagonals(values[heads], buckets, rows, s) for s in block.spans], 2)[None]
        elif self._bias is not None:
            bias = _part(self._bias, group, heads, block)
            as_it_is = bias.dtype == self.dtype and bias.shape[2:] == size and bias.stride(3) == 1
            if as_it_is and self._visible is None and block.is_full():
                return bias
            added = bias.new_empty((*bias.shape[:2], *size), dtype=self.dtype).copy_(bias)
        else:
            added = torch.zeros((1, 1, *size), dtype=self.dtype, device="cpu")
        if self._visible is not None and self._masked_from:
            first = self._masked_from[group.first]
            covered = torch.from_numpy(keys[keys >= first] - first)
            visible = _rows(self._visible, group, heads, block)
            visible = visible[..., covered if visible.shape[3] > 1 else covered * 0]
            visible = pad(visible, (len(keys) - len(covered), 0), value=True)
            added = torch.where(visible, added, -math.inf).contiguous()
        elif self._visible is not None:
            visible = _part(self._visible, group, heads, block)
            added = torch.where(visible, added, -math.inf).contiguous()
        block.hide(added)
        return added

    def bias_at(self, rows: Rows, keys: torch.Tensor) -> torch.Tensor | None:
        """The bias alone, for any keys of those rows."""
        if self._slopes is not None:
            return self._alibi(rows.key_positions(keys) - rows.position, rows.entries(self._slopes, 0))
        if self._relative is not None:
            values, buckets = self._relative
            reach, distance = len(buckets) // 2, rows.key_positions(keys) - rows.position
            return values[rows.head, buckets[distance.clamp_(-reach, reach) + reach]]
        if self._bias is not None:
            return rows.entries(self._bias, keys if self._bias.shape[3] > 1 else 0).to(self.dtype)
        return None

    def _alibi(self, distance: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
        added = distance.abs_().to(self.dtype) * -slopes
        if self._steep:  # a product that overflowed to -inf would mask its key
            added.clamp_(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max)
        return added


def joined(parts: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), axis)


def _diagonals(values: torch.Tensor, buckets: torch.Tensor, positions: range, keys: slice) -> torch.Tensor:
    """A relative bias as `[h, rows, keys]`. Each diagonal is looked up once; rows are copies."""
    reach = len(buckets) // 2
    distance = torch.arange(keys.start - positions[-1], keys.stop - positions[0], device="cpu")
    line = values.index_select(1, buckets[distance.clamp_(-reach, reach) + reach])
    return line.unfold(1, keys.stop - keys.start, 1).flip(1).contiguous()


def _part(tensor: torch.Tensor, group: Group, heads: slice, block: Block) -> torch.Tensor:
    """A block of a tensor that broadcasts to the scores. Its axes of size 1 stay so."""
    if tensor.shape[3] == 1:
        return _rows(tensor, group, heads, block)
    return joined([_rows(tensor[..., span], group, heads, block) for span in block.spans], 3)


def _rows(tensor: torch.Tensor, group: Group, heads: slice, block: Block) -> torch.Tensor:
    wanted = zip((group.sequences, heads, block.rows), tensor.shape, strict=False)
    return tensor[tuple(part if size > 1 else slice(None) for part, size in wanted)]
