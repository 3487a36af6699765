"""Applies `key_ranges` and `block_mask` to a tile, straight from the request's tensors.

Both show a row a few runs of keys, and a run is the keys before its stop that are not before its start. So a
kernel needs only its own way to say "the keys before n": a tile of bools in plain Triton, or a bitmask for
each thread in `hopper`.
"""

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import NEG_INF
from attnd_kernels.backends.gpu.work import Work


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
    visible = _columns_before(row * 0 + KEYS, column)
    return tl.where(
        keep_visible(visible, work, head, row, key, KEYS, _columns_before, column), scores, NEG_INF
    )


@triton.jit
def keep_visible(
    visible: tl.tensor,
    work: Work,
    head: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    KEYS: tl.constexpr,
    before: tl.constexpr,
    columns: tl.tensor,
) -> tl.tensor:
    """Takes from `visible` what the job's sparse masks hide in the tile at `key`.

    `before(n, columns)` gives each row's first `n` columns, in the form of `visible`.
    """
    live, nothing = wk.is_live(work, row), visible ^ visible
    if wk.has(work, table.KEY_RANGES):
        bounds = wk.pointer(wk.mask_address(work, table.KEY_RANGES, head, row), tl.int32)
        shown = nothing
        for n in tl.range(wk.job_int(work, table.RANGE_COUNT), num_stages=1):
            start = tl.maximum(tl.load(bounds + 2 * n, mask=live, other=0), key) - key
            stop = tl.maximum(tl.load(bounds + 2 * n + 1, mask=live, other=0), key) - key
            shown |= before(stop, columns) & ~before(start, columns)
        visible &= shown
    if wk.has(work, table.BLOCK_MASK):
        height, width = wk.job_int(work, table.BLOCK_ROWS), wk.job_int(work, table.BLOCK_KEYS)
        blocks = wk.pointer(wk.mask_address(work, table.BLOCK_MASK, head, row // height), tl.int8)
        last_key = tl.minimum(key + KEYS, tl.load(work.sequence + table.SK)) - 1
        shown = nothing
        for block in tl.range(key // width, last_key // width + 1, num_stages=1):
            is_set = tl.load(blocks + block, mask=live, other=0) != 0
            start = block * width - key
            shown |= before(tl.where(is_set, start + width, 0), columns) & ~before(row * 0 + start, columns)
        visible &= shown
    return visible


@triton.jit
def _columns_before(n: tl.tensor, column: tl.tensor) -> tl.tensor:
    return column < n[:, None]
