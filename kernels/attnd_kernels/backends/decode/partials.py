"""The softmax of some of a row's keys, and how such parts add up to the same bits however they were computed.

A row's arithmetic is fixed by its sequence alone. Each key tile gets a softmax of its own; a split folds its
tiles from left to right; and `merge_row` joins the splits. So a launch is free to give a program a whole
split, or to *spread* a split's tiles over several programs and leave the folding to the merge kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attnd_kernels.backends.decode import entries, records
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.merge import Splits, merge_row
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST


class Partial(NamedTuple):
    row_max: tl.tensor
    row_sum: tl.tensor  # of `exp(score - row_max)`
    out: tl.tuple  # the values under those weights: one tile; or for fp8, its even and its odd columns


@triton.jit
def empty(ROWS: tl.constexpr, WIDTH: tl.constexpr, PAIRED: tl.constexpr) -> Partial:
    """Folding it with another partial changes no bit of that."""
    zeros = tl.zeros((ROWS, WIDTH // 2 if PAIRED else WIDTH), tl.float32)
    out = (zeros, zeros) if PAIRED else (zeros,)
    return Partial(tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32), out)


@triton.jit
def fold(left: Partial, right: Partial) -> Partial:
    row_max = tl.maximum(left.row_max, right.row_max)
    a, b = tl.exp2((left.row_max - row_max) * LOG2_E), tl.exp2((right.row_max - row_max) * LOG2_E)
    out: tl.tuple = ()
    for piece in tl.static_range(len(left.out)):
        out += (tl.fma(left.out[piece], a[:, None], right.out[piece] * b[:, None]),)
    return Partial(row_max, tl.fma(left.row_sum, a, right.row_sum * b), out)


@triton.jit
def whole_out(partial: Partial) -> tl.tensor:
    return tl.interleave(partial.out[0], partial.out[1]) if len(partial.out) == 2 else partial.out[0]


@triton.jit
def store(scratch: tl.tuple, slot: tl.tensor, live: tl.tensor, partial: Partial) -> None:
    """`scratch` is a `records.Scratch`, and `slot` has a row of it for each row of the partial."""
    out = whole_out(partial)
    stats_at, out_at = _pointers(scratch, slot, tl.arange(0, out.shape[1])[None, :])
    tl.store(stats_at, partial.row_max, mask=live)
    tl.store(stats_at + 1, partial.row_sum, mask=live)
    tl.store(out_at, out, mask=live[:, None])


@triton.jit
def merge_kernel(
    tables: tl.tuple,
    scratch: tl.tuple,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPREAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges the splits: one program for each row of each head, in their order in the scratch memory."""
    entry = entries.read_entry(tables, tl.program_id(0))
    sequence, program = entry.sequence, entry.program
    pack, rows = tl.load(sequence + table.PACK), tl.load(sequence + table.SQ)
    work = entries.work_of(entry, program // (rows * pack) * pack + program % pack, program // pack % rows)
    slot, stride = (
        (entry.scratch_row + program).to(tl.int64),
        (tl.load(sequence + table.HEADS) * rows).to(tl.int64),
    )
    if SPREAD:
        _fold_splits(scratch, sequence, slot, stride, WIDTH, PDL)
        stride *= tl.load(sequence + records.SPLIT_TILES)
    partial_at, stats_at = scratch
    partial = Splits(partial_at + slot * (4 * WIDTH), stride * (4 * WIDTH))
    merge_row(work, partial, Splits(stats_at + slot * 8, stride * 8), DTYPE, WIDTH, PDL)


@triton.jit
def _fold_splits(
    scratch: tl.tuple,
    sequence: tl.tensor,
    slot: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Folds the tiles of each of a row's splits, a few splits at a time, into the place of its first tile."""
    tiles, split_tiles = tl.load(sequence + records.KEY_TILES), tl.load(sequence + records.SPLIT_TILES)
    AT_ONCE: tl.constexpr = 4 if WIDTH <= 256 else 2  # splits, so that a thread has at most four columns
    UNROLLED: tl.constexpr = 16  # tiles whose loads are in flight together
    dim = tl.arange(0, WIDTH)[None, :]
    if PDL:
        gdc_wait()
    for first in range(0, tiles, AT_ONCE * split_tiles):
        begin = first + tl.arange(0, AT_ONCE) * split_tiles
        end, total = tl.minimum(begin + split_tiles, tiles), empty(AT_ONCE, WIDTH, False)
        for step in range(0, tl.minimum(split_tiles, tiles), UNROLLED):
            maxima: tl.tuple = ()
            sums: tl.tuple = ()
            outs: tl.tuple = ()
            for n in tl.static_range(UNROLLED):
                stats, out = _pointers(scratch, slot + (begin + step + n) * stride, dim)
                live = begin + step + n < end
                maxima += (tl.load(stats, mask=live, other=LOWEST),)
                sums += (tl.load(stats + 1, mask=live, other=0.0),)
                outs += (tl.load(out, mask=live[:, None], other=0.0),)
            tl.debug_barrier()  # no warp may overwrite what another has yet to read
            for n in tl.static_range(UNROLLED):
                total = fold(total, Partial(maxima[n], sums[n], (outs[n],)))
        store(scratch, slot + begin * stride, begin < end, total)
    tl.debug_barrier()


@triton.jit
def _pointers(scratch: tl.tuple, slot: tl.tensor, dim: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """To the row maxima of those rows of scratch memory, each followed by its sum; and to their outputs."""
    partial_at, stats_at = scratch
    out = wk.vector_pointer(partial_at + slot * (4 * dim.shape[1]), tl.float32)[:, None] + dim
    return wk.pointer(stats_at + slot * 8, tl.float32), out
