"""Applies `key_ranges` and `block_mask` to a tile, straight from the request's tensors.

Both show a row a few runs of keys, and a run is the keys before its stop that are not before its start. So a
kernel needs only its own way to say "the keys before n": a tile of bools in plain Triton, or a bitmask for
each thread in `hopper`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import NEG_INF
from attnd_kernels.backends.gpu.work import Work


class RowRanges(NamedTuple):
    """Where `key_ranges` lies for one sequence and head."""

    address: tl.tensor  # of the first row's ranges
    stride: tl.tensor  # bytes between rows
    count: tl.tensor  # of each row's ranges; 0 if the job has none


@triton.jit
def has_sparse_masks(work: Work) -> tl.tensor:
    return wk.has(work, table.KEY_RANGES) | wk.has(work, table.BLOCK_MASK)


@triton.jit
def apply_sparse_masks(
    scores: tl.tensor,
    work: Work,
    head: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """The arguments are as in `scores.py`. `column` may have one more axis in front."""
    ranges, visible = find_ranges(work, head), _columns_before(row * 0 + KEYS, column)
    if ranges.count > 0:
        visible = in_ranges(ranges, work, row, key, _columns_before, column)
    if wk.has(work, table.BLOCK_MASK):
        visible &= in_blocks(work, head, row, key, KEYS, _columns_before, column)
    return tl.where(visible, scores, NEG_INF)


@triton.jit
def find_ranges(work: Work, head: tl.tensor) -> RowRanges:
    address, stride = wk.mask_address(work, table.KEY_RANGES, head, 0), wk.row_stride(work, table.KEY_RANGES)
    return RowRanges(address, stride, wk.job_int(work, table.RANGE_COUNT))


@triton.jit
def in_ranges(
    ranges: RowRanges, work: Work, row: tl.tensor, key: tl.tensor, before: tl.constexpr, columns: tl.tensor
) -> tl.tensor:
    """What `key_ranges` shows of the tile at `key`. `before(n, columns)` is each row's first n columns."""
    bounds, live = wk.pointer(ranges.address + row * ranges.stride, tl.int32), wk.is_live(work, row)
    shown = before(row * 0, columns)
    for n in tl.range(ranges.count, num_stages=1):
        start = tl.maximum(tl.load(bounds + 2 * n, mask=live, other=0), key) - key
        stop = tl.maximum(tl.load(bounds + 2 * n + 1, mask=live, other=0), key) - key
        shown |= before(stop, columns) & ~before(start, columns)
    return shown


@triton.jit
def in_blocks(
    work: Work,
    head: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    KEYS: tl.constexpr,
    before: tl.constexpr,
    columns: tl.tensor,
) -> tl.tensor:
    """As `in_ranges`, for `block_mask`."""
    height, width = wk.job_int(work, table.BLOCK_ROWS), wk.job_int(work, table.BLOCK_KEYS)
    blocks = wk.pointer(wk.mask_address(work, table.BLOCK_MASK, head, row // height), tl.int8)
    last_key, live = tl.minimum(key + KEYS, tl.load(work.sequence + table.SK)) - 1, wk.is_live(work, row)
    shown = before(row * 0, columns)
    for block in tl.range(key // width, last_key // width + 1, num_stages=1):
        is_set, start = tl.load(blocks + block, mask=live, other=0) != 0, block * width - key
        shown |= before(tl.where(is_set, start + width, 0), columns) & ~before(row * 0 + start, columns)
    return shown


@triton.jit
def _columns_before(n: tl.tensor, column: tl.tensor) -> tl.tensor:
    return column < n[:, None]
