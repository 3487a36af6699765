"""Which keys a row sees under all of a request's masks together, on the device that holds them.

Sequences, heads, rows and keys are named by int64 tensors that broadcast together, with keys on the last
axis. So the caller chooses how much is computed at once, and no mask is ever spread over all the pairs.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import KeyRanges
from attnd_kernels.views import like_scores, sparse_masks


class Runs(NamedTuple):
    """Runs of keys, along the last axis. One whose stop is not past its start is empty."""

    start: Tensor
    stop: Tensor

    def sizes(self) -> Tensor:
        return (self.stop - self.start).clamp_(min=0)

    def within(self, first: Tensor, stop: Tensor) -> "Runs":
        return Runs(self.start.maximum(first), self.stop.minimum(stop))

    def disjoint(self) -> "Runs":
        """The same keys, each in one run only, in ascending order. No start may be negative."""
        if self.start.shape[-1] == 1:
            return self
        start, order = self.start.sort(-1)
        stop = self.stop.gather(-1, order)
        return Runs(start.maximum(pad(stop.cummax(-1).values[..., :-1], (1, 0))), stop)


class Masks:
    """A request's masks, once `mask_tensors.normalise` has seen them. `masked_from` is as in `Paged`."""

    def __init__(
        self, problem: Problem, inputs: Mapping[str, Tensor], masked_from: Sequence[int] | None = None
    ) -> None:
        self.problem = problem
        self.key_ranges, self.block_mask, self.key_indices, self.positions = sparse = sparse_masks(
            problem, inputs
        )
        self.mask_values = like_scores(inputs["mask_values"], problem) if "mask_values" in inputs else None
        self.block_rows, self.block_keys = (problem.sparse and problem.sparse.block_size) or (1, 1)
        self.sparse_heads = sparse.heads
        tensors = [tensor for tensor in (*sparse, self.mask_values) if tensor is not None]
        self.device = tensors[0].device if tensors else torch.device("cpu")

        ranges = problem.ranges
        mask = (problem.sparse and problem.sparse.by_position) or ranges
        self.has_sinks = bool(mask.sinks.any())
        first_masked = np.broadcast_to(np.asarray(masked_from or 0, np.int64), problem.batch)
        fields = ranges.sq, ranges.sk, ranges.shift, first_masked, *mask[KeyRanges._fields.index("low") :]
        are_alike = all(field.strides == (0,) for field in fields)  # as in a large batch of equal lengths
        table = np.stack([field[:1] if are_alike else field for field in fields])
        self.sequences = torch.from_numpy(table).to(self.device).expand(-1, problem.batch)


class Rows:
    """Some rows of some query heads. Each index has size 1 on the last axis, and names a row that exists."""

    def __init__(self, masks: Masks, sequence: Tensor, head: Tensor, row: Tensor) -> None:
        self._masks, self.sequence, self.head, self.row = masks, sequence, head, row
        fields = masks.sequences[:, sequence]
        sq, self.sk, shift, self._masked_from, low, high, chunk, prefix, self._sinks = fields
        # `_placed` is the first key whose position comes from `token_positions`.
        if masks.positions is None:
            self._placed, self.position, place = self.sk, row + shift, row
        else:
            self._placed = self.sk - sq - (masks.positions.shape[1] - masks.problem.rows)
            self.position = place = self.key_positions(row + self.sk - sq)
        self._start = (place + low).clamp_(min=0) // chunk * chunk
        self._stop = (place + high).maximum(prefix)

    def entries(self, tensor: Tensor, *last: Tensor | int) -> Tensor:
        """Looks these rows up in a tensor whose first axes are sequences, heads and rows."""
        return tensor[(*self.leading(tensor), self.row if tensor.shape[2] > 1 else 0, *last)]

    def leading(self, tensor: Tensor) -> tuple[Tensor | int, Tensor | int]:
        batch, heads = tensor.shape[:2]
        share = self._masks.problem.heads // heads
        return self.sequence if batch > 1 else 0, self.head // share if heads > 1 else 0

    def key_positions(self, keys: Tensor) -> Tensor:
        positions = self._masks.positions
        if positions is None:
            return keys
        entry = keys - self._placed
        given = positions[self.sequence if len(positions) > 1 else 0, entry.clamp(min=0)]
        return torch.where(entry < 0, keys, given)

    def runs(self) -> Runs:
        """The keys that the structured mask and `key_ranges` show, each in one run.

        The keys that `token_positions` places all count as shown by the structured mask.
        """
        masks, stop = self._masks, self._stop.minimum(self._placed)
        parts = [(self._start.maximum(self._sinks), stop)]
        if masks.has_sinks:
            parts.append((torch.zeros_like(stop), stop.minimum(self._sinks)))
        if masks.positions is not None:
            parts.append((self._placed, self.sk))
        runs = Runs(
            *(torch.cat(torch.broadcast_tensors(*ends, stop)[:-1], -1) for ends in zip(*parts, strict=True))
        )
        if masks.key_ranges is None:
            return runs
        given = self._key_ranges(masks.key_ranges).disjoint()
        pairs = Runs(runs.start[..., None], runs.stop[..., None]).within(
            *(end[..., None, :] for end in given)
        )
        return Runs(pairs.start.flatten(-2), pairs.stop.flatten(-2))

    def listed(self, entries: slice) -> tuple[Tensor, Tensor]:
        """Those entries of `key_indices`, with padding replaced by some key, and whether each is seen."""
        assert self._masks.key_indices is not None
        places = torch.arange(entries.start, entries.stop, device=self.row.device)
        listed = self.entries(self._masks.key_indices, places).long()
        keys = listed.clamp(min=0).minimum(self.sk - 1)
        return keys, self.sees(keys) & (keys == listed)

    def sees(self, keys: Tensor) -> Tensor:
        """Whether all the masks but `key_indices` show these keys, which must exist."""
        masks, position = self._masks, self.key_positions(keys)
        seen: Tensor = (position < self._stop) & ((position >= self._start) | (position < self._sinks))
        if masks.key_ranges is not None:
            start, stop = (end.split(1, -1) for end in self._key_ranges(masks.key_ranges))
            inside = [(first <= keys) & (keys < end) for first, end in zip(start, stop, strict=True)]
            seen = seen & reduce(torch.logical_or, inside)
        if (blocks := masks.block_mask) is not None:
            seen = seen & blocks[(*self.leading(blocks), self._block_row(), keys // masks.block_keys)]
        if (values := masks.mask_values) is not None and values.shape[3]:
            column = keys - self._masked_from
            seen = seen & (self.entries(values, column.clamp(0, values.shape[3] - 1)) | (column < 0))
        return seen

    def _block_row(self) -> Tensor:
        """The rows of `block_mask`; or on a CPU, where it costs no wait to tell, the one that all lie in."""
        rows = self.row // self._masks.block_rows
        return rows[:1, :1] if rows.is_cpu and rows.min() == rows.max() else rows

    def _key_ranges(self, key_ranges: Tensor) -> Runs:
        each = torch.arange(key_ranges.shape[3], device=key_ranges.device)
        return Runs(*(self.entries(key_ranges, each, end).long().clamp_(min=0) for end in (0, 1)))
