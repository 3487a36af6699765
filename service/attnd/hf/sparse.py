"""States a model's masks as `key_ranges`, and its selected keys as `key_indices`."""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

from attnd.hf.masks import LazyMask
from attnd.wire.tensors import Array
from attnd_kernels.spec.sparse import MAX_RANGES

PIECE_PAIRS = 2**24  # of a mask that are evaluated at once, over all its sequences
RANGE_BYTES = 8


def as_ranges(visible: Callable[[slice], torch.Tensor], batch: int, sq: int, sk: int) -> torch.Tensor | None:
    """`[b, h, sq, n, 2]`, if each row's keys are a few runs that take fewer bytes than its bools.

    `visible` gives some rows of the mask, which is never built whole.
    """
    most, pieces = min(MAX_RANGES, (sk - 1) // RANGE_BYTES), []
    step = max(PIECE_PAIRS // max(batch * sk, 1), 1)
    for first in range(0, sq if most > 0 else 0, step):
        rows = visible(slice(first, min(first + step, sq)))
        # An edge stands at each run's start and at its stop.
        edges = pad(rows.expand(-1, -1, min(step, sq - first), sk), (1, 1)).diff()
        counts = edges.sum(3).flatten()
        if counts.max() > 2 * most:
            return None
        row, key = edges.flatten(0, 2).nonzero(as_tuple=True)
        ends = torch.zeros(len(counts), 2 * most, dtype=torch.int32, device=key.device)
        ends[row, torch.arange(len(row), device=key.device) - (counts.cumsum(0) - counts)[row]] = key.int()
        pieces.append(ends.view(*edges.shape[:3], most, 2))
    if not pieces:
        return None
    ranges = torch.cat(pieces, 2)
    return ranges[:, :, :, : max(int((ranges[..., 1] > 0).sum(3).max()), 1)].contiguous()


def among(ranges: torch.Tensor, keys: Array) -> torch.Tensor | None:
    """The ranges as counted among `keys`, bool `[b, sk]`; or None if they hold any other key."""
    moved = _looked_up(pad(torch.tensor(keys, device=ranges.device).cumsum(1), (1, 0)), ranges)
    return moved if bool((moved.diff() == ranges.diff()).all()) else None


def as_lists(indices: torch.Tensor, sk: int) -> torch.Tensor:
    """A model's `indices` as `[b, h, sq, n]`. In Transformers a key listed twice counts once."""
    lists = (indices[:, None] if indices.ndim == 3 else indices).sort().values
    is_repeat = lists == pad(lists[..., :-1], (1, 0), value=-1)
    return lists.masked_fill(is_repeat | (lists < 0) | (lists >= sk), -1).int()


def under_mask(lists: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
    """The lists without the keys that a dense mask hides, which then need not be sent.

    None if it is not such a mask, or adds a bias to a listed key.
    """
    if mask is None or isinstance(mask, LazyMask):
        return None
    if mask.ndim != 4 or mask.shape[1] not in (1, lists.shape[1]) or mask.shape[3] == 1:
        return None
    found = mask.expand(*lists.shape[:3], -1).gather(3, lists.clamp(min=0).long())
    if not mask.is_floating_point():
        return lists.masked_fill(found == 0, -1)
    hidden = found <= torch.finfo(mask.dtype).min
    return lists.masked_fill(hidden, -1) if bool((hidden | (found == 0) | (lists < 0)).all()) else None


def listed_among(lists: torch.Tensor, keys: Array) -> torch.Tensor:
    """The lists as counted among `keys`, bool `[b, sk]`. Any other key becomes padding."""
    kept = torch.tensor(keys, device=lists.device)
    return _looked_up(pad((kept.cumsum(1) - 1).masked_fill(~kept, -1), (1, 0), value=-1), lists + 1)


def _looked_up(table: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`table[b, places[b, ...]]`, where `places` may have one `b` for all."""
    places = places.expand(len(table), *places.shape[1:])
    return table.gather(1, places.flatten(1).long()).view(places.shape).int()
