"""Questions about all that a request's masks show, for a server to ask before it computes.

The answers depend on the values of tensors whose size a client chooses. So each function here is a generator
that works in pieces of bounded size, and yields between them. `inputs` have been through
`mask_tensors.normalise`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from attnd_kernels.row_masks import Masks, Rows, Runs
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import Ints, KeyRanges

TILE = 128  # the rows, and the keys, that a kernel is taken to visit together
PIECE = {"cpu": 2**18, "cuda": 2**22}  # elements in the largest tensor of a piece


class Pairs(NamedTuple):
    """Counts of pairs of a row and a key, over all sequences and query heads."""

    shown: int  # or more: it leaves out `mask_values`, and the mask over the keys of `token_positions`
    visited: int  # in the tiles that hold a shown pair; with `key_indices`, the entries of its lists


def count_pairs(problem: Problem, inputs: Mapping[str, Tensor]) -> Iterator[Pairs]:
    """Yields the counts so far, at least once. The last are the whole."""
    masks = Masks(problem, {name: tensor for name, tensor in inputs.items() if name != "mask_values"})
    share, listed = problem.heads // masks.sparse_heads, masks.key_indices
    entries = 0 if listed is None else int(problem.ranges.sq.sum()) * problem.heads * listed.shape[3]
    unmasked = problem.area * problem.heads  # a mask never makes a request count for more than this
    pairs = nothing = Pairs(0, entries)
    for tiles in _row_tiles(masks, masks.sparse_heads, problem.ranges.sk > 0):
        for shown, visited in tiles.counts():
            visited = entries or min(pairs.visited + share * visited, unmasked)
            yield (pairs := Pairs(pairs.shown + share * shown, visited))
    if pairs is nothing:
        yield pairs


def sees_between(
    problem: Problem,
    inputs: Mapping[str, Tensor],
    first: Sequence[int],
    stop: Sequence[int],
    masked_from: Sequence[int] | None = None,
) -> Iterator[int | None]:
    """Looks for a sequence `b` in which some row sees a key from `first[b]` to before `stop[b]`.

    It yields None after each piece that has none, or else yields that `b` and ends.
    """
    span = np.array([first, stop], np.int64).reshape(2, problem.batch)
    suspects = _structured_mask_sees(problem.ranges, *span)
    if not suspects.any():
        return
    if not problem.sparse and "mask_values" not in inputs:
        yield int(suspects.argmax())
        return
    masks = Masks(problem, inputs, masked_from)
    heads = max(masks.sparse_heads, 1 if masks.mask_values is None else masks.mask_values.shape[1])
    spans = torch.from_numpy(span).to(masks.device)
    for tiles in _row_tiles(masks, heads, suspects):
        for seeing in tiles.seeing(*spans[:, tiles.rows.sequence]):
            found = tiles.rows.sequence.flatten()[seeing].tolist()
            yield found[0] if found else None
            if found:
                return


def _structured_mask_sees(ranges: KeyRanges, first: Ints, stop: Ints) -> NDArray[np.bool_]:
    """The ranges of a sequence's rows touch each other, unless they are all empty."""
    stop = np.minimum(stop, ranges.stop(ranges.sq - 1))
    in_range = (ranges.low < ranges.high) & (np.maximum(first, ranges.start(0)) < stop)
    sees: NDArray[np.bool_] = (ranges.sq > 0) & (in_range | (first < np.minimum(stop, ranges.sinks)))
    return sees


def _row_tiles(masks: Masks, heads: int, wanted: NDArray[np.bool_]) -> Iterator["_RowTiles"]:
    """All the rows of the `wanted` sequences, in that many evenly spaced query heads."""
    problem = masks.problem
    sq = problem.ranges.sq * wanted
    height = min(TILE, int(sq.max(initial=1)))
    counts = -(-sq // height) * heads
    ends, width = counts.cumsum(), 16 if masks.key_indices is None else max(masks.key_indices.shape[3], 1)
    elements = height * width
    if masks.block_mask is not None:
        elements = max(elements, _block_rows(masks, height) * masks.block_mask.shape[3])
    total, step = int(counts.sum()), max(PIECE[masks.device.type] // elements, 1)
    for begin in range(0, total, step):
        tile = np.arange(begin, min(begin + step, total))
        sequence = ends.searchsorted(tile, side="right")
        tile -= ends[sequence] - counts[sequence]
        places = sequence, tile % heads * (problem.heads // heads), tile // heads * height, sq[sequence]
        yield _RowTiles(masks, torch.from_numpy(np.stack(places)).to(masks.device), height)


def _block_rows(masks: Masks, height: int) -> int:
    """The most rows of `block_mask` that a tile of rows can touch."""
    return min((height + masks.block_rows - 2) // masks.block_rows + 1, height)


class _RowTiles:
    """Tiles of rows, each in one head of one sequence. Tensors are `[tiles, rows, keys or runs]`."""

    def __init__(self, masks: Masks, places: Tensor, height: int) -> None:
        sequence, head, first_row, sq = places[:, :, None, None]
        row = first_row + torch.arange(height, device=masks.device)[:, None]
        self._masks, self._live = masks, row < sq
        self.rows = Rows(masks, sequence, head, row.minimum(sq - 1))  # a short tile repeats its last row

    def counts(self) -> Iterator[list[int]]:
        """The pairs shown, and those visited but for `key_indices`, in parts that add up."""
        masks, live = self._masks, self._live
        if masks.key_indices is not None:
            for entries in self._spans(0, masks.key_indices.shape[3]):
                yield [int((self.rows.listed(entries)[1] & live).sum()), 0]
            return
        runs = self.rows.runs()
        start, stop = (end.flatten(1)[:, None] for end in runs)
        stop = torch.where(start < stop, (stop + TILE - 1) // TILE * TILE, 0).minimum(self.rows.sk)
        whole_tiles = Runs(start // TILE * TILE, stop).disjoint()

        def totals(shown: Tensor, visited: Tensor) -> list[int]:
            return torch.stack([(shown * live).sum(), (visited * live.sum(1, keepdim=True)).sum()]).tolist()

        if masks.block_mask is None:
            yield totals(runs.sizes(), whole_tiles.sizes())
            return
        pooled = -(-TILE // masks.block_keys)  # blocks in a tile of keys
        for first_key, blocks, block_row in self._blocks(pooled):
            touched = pad(blocks.any(1, keepdim=True), (0, -blocks.shape[2] % pooled))
            touched = touched.unflatten(2, (-1, pooled)).any(3)
            yield totals(
                _keys_in_blocks(runs, first_key, blocks, block_row, masks.block_keys),
                _keys_in_blocks(whole_tiles, first_key, touched, 0, masks.block_keys * pooled),
            )

    def seeing(self, first: Tensor, stop: Tensor) -> Iterator[Tensor]:
        """Whether each tile sees a key from `first` to before `stop`, in parts to be ORed."""
        masks, rows = self._masks, self.rows

        def any_between(keys: Tensor, seen: Tensor) -> Tensor:
            return (seen & (first <= keys) & (keys < stop)).flatten(1).any(1)

        runs = rows.runs().within(first, stop)
        sizes = runs.sizes()
        if not sizes.any():
            yield sizes.flatten(1).any(1)
        elif masks.key_indices is not None:
            for entries in self._spans(0, masks.key_indices.shape[3]):
                yield any_between(*rows.listed(entries))
        elif masks.mask_values is not None or masks.positions is not None:
            lowest, highest = int(runs.start[sizes > 0].min()), int(runs.stop[sizes > 0].max())
            for span in self._spans(lowest, highest):
                keys = torch.arange(span.start, span.stop, device=masks.device).minimum(rows.sk - 1)
                yield any_between(keys, rows.sees(keys))
        elif masks.block_mask is not None:
            for first_key, blocks, block_row in self._blocks(1):
                yield _keys_in_blocks(runs, first_key, blocks, block_row, masks.block_keys).flatten(1).any(1)
        else:
            yield sizes.flatten(1).any(1)

    def _spans(self, first: int, stop: int) -> Iterator[slice]:
        step = max(PIECE[self._masks.device.type] // self._live.numel(), 1)
        return (slice(begin, min(begin + step, stop)) for begin in range(first, stop, step))

    def _blocks(self, multiple: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """These tiles' rows of `block_mask`, in parts whose widths are a multiple of that many blocks.

        Each comes with its first key, and with which of its rows each row of a tile lies in.
        """
        masks, rows = self._masks, self.rows
        assert masks.block_mask is not None
        block_row = rows.row // masks.block_rows
        lowest, highest = block_row[:, :1], block_row[:, -1:]
        down = torch.arange(_block_rows(masks, block_row.shape[1]), device=masks.device)[:, None]
        places = (*rows.leading(masks.block_mask), (lowest + down).minimum(highest))
        step = max(PIECE[masks.device.type] // (len(lowest) * len(down) * multiple), 1) * multiple
        for first in range(0, masks.block_mask.shape[3], step):
            blocks = masks.block_mask[..., first : first + step][places][:, :, 0]
            yield first * masks.block_keys, blocks, block_row - lowest


def _keys_in_blocks(
    runs: Runs, first_key: int, blocks: Tensor, block_row: Tensor | int, width: int
) -> Tensor:
    """How many of each run's keys lie in true blocks. `blocks` is `[tiles, rows of blocks, blocks]`."""
    count = blocks.shape[2]
    before = pad(pad(blocks, (0, 1)).cumsum(2), (1, 0)).flatten(1)  # the true blocks before each

    def below(key: Tensor) -> Tensor:
        key = (key - first_key).clamp_(0, count * width)
        place = (block_row * (count + 2) + key // width).flatten(1)
        whole, with_this = (before.gather(1, place + n).view(key.shape) for n in (0, 1))
        return whole * width + (with_this - whole) * (key % width)

    return (below(runs.stop) - below(runs.start)).clamp_(min=0)
