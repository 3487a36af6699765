"""The mask tensors, read as they came: for a few rows, that costs less than launching `mask_tiles.py`.

`keys` is `[1, n]`, and need not be consecutive.
"""

import triton
import triton.language as tl

from attnd_kernels.backends.decode import records
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import NEG_INF
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.spec.sparse import MAX_RANGES

_MAX_RANGES = tl.constexpr(MAX_RANGES)


@triton.jit
def apply_mask_values(
    scores: tl.tensor, work: Work, head: tl.tensor, row: tl.tensor, keys: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """All the keys lie before `stop`."""
    masked_from = tl.load(work.sequence + records.MASKED_FROM)
    if stop > masked_from:
        covered = (keys >= masked_from) & (keys < tl.load(work.sequence + table.SK))
        rows = wk.pointer(wk.address(work, table.MASK_BITS, head, row), tl.int8)[:, None]
        offsets = (keys - masked_from).to(tl.int64) * tl.load(work.job + table.MASK_STEP)
        visible = tl.load(rows + offsets, mask=wk.is_live(work, row)[:, None] & covered, other=1)
        scores = tl.where(visible != 0, scores, NEG_INF)
    return scores


@triton.jit
def sparse_shows(
    work: Work, head: tl.tensor, row: tl.tensor, keys: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """Whether `key_ranges` and `block_mask` each show a row any of the RUN keys from each of `keys` on."""
    live, stops = wk.is_live(work, row), tl.minimum(keys + RUN, tl.load(work.sequence + table.SK))
    shown = live[:, None] & (keys < stops)
    if wk.has(work, table.KEY_RANGES):
        bounds = wk.pointer(wk.mask_address(work, table.KEY_RANGES, head, row), tl.int32)[:, None]
        found = shown ^ shown
        for n in tl.static_range(_MAX_RANGES):
            exists = live[:, None] & (n < wk.job_int(work, table.RANGE_COUNT))
            start, stop = (
                tl.load(bounds + 2 * n, mask=exists, other=0),
                tl.load(bounds + 2 * n + 1, mask=exists, other=0),
            )
            found |= tl.maximum(start, keys) < tl.minimum(stop, stops)
        shown &= found
    if wk.has(work, table.BLOCK_MASK):
        height, width = wk.job_int(work, table.BLOCK_ROWS), wk.job_int(work, table.BLOCK_KEYS)
        blocks = wk.pointer(wk.mask_address(work, table.BLOCK_MASK, head, row // height), tl.int8)[:, None]
        found = tl.load(blocks + keys // width, mask=shown, other=0) != 0
        if RUN > 1:
            for later in range(1, (width + (RUN - 2)) // width + 1):
                block = keys // width + later
                found |= tl.load(blocks + block, mask=shown & (block <= (stops - 1) // width), other=0) != 0
        shown &= found
    return shown
