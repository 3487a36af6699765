"""Joins the splits of a row's keys, always in the same order."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST, finish, read_ending, within
from attnd_kernels.backends.gpu.work import Work, address, pointer, read_work, vector_pointer


@triton.jit
def merge_kernel(
    tables: tl.tuple,
    bases: tl.tuple,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    work = read_work(tables, bases, tl.program_id(0))
    strides = work.job + table.STRIDES
    partial = address(work, table.PARTIAL, work.head, work.row), tl.load(strides + 3 * table.PARTIAL)
    stats = address(work, table.STATS, work.head, work.row), tl.load(strides + 3 * table.STATS)
    merge_row(work, partial, stats, DTYPE, WIDTH, BLOCK, EARLY)


@triton.jit
def merge_row(
    work: Work,
    partial: tl.tuple,
    stats: tl.tuple,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`partial` and `stats` are each the first split's address, and the bytes from one split to the next.

    An EARLY launch starts, and reads its tables, while the kernel before it still runs.
    """
    splits = tl.load(work.sequence + table.SPLITS)
    column = tl.arange(0, WIDTH)
    inside = within(work, table.V_HEAD_DIM, column)
    ending = read_ending(work, work.head)
    out_row = pointer(address(work, table.OUT, work.head, work.row), DTYPE)
    if EARLY:
        gdc_wait()

    maximum, total, out = (
        tl.full((), LOWEST, tl.float32),
        tl.zeros((), tl.float32),
        tl.zeros((WIDTH,), tl.float32),
    )
    for first in range(0, splits, BLOCK):
        split = first + tl.arange(0, BLOCK)
        live = split < splits
        pairs = pointer(stats[0] + split * stats[1], tl.float32)
        rows = vector_pointer(partial[0] + split * partial[1], tl.float32)
        maxima = tl.load(pairs, mask=live, other=LOWEST)
        parts = tl.load(rows[:, None] + column[None, :], mask=live[:, None] & inside[None, :], other=0.0)
        top = tl.maximum(maximum, tl.max(maxima))
        weights, decay = tl.exp2((maxima - top) * LOG2_E), tl.exp2((maximum - top) * LOG2_E)
        total = total * decay + tl.sum(weights * tl.load(pairs + 1, mask=live, other=0.0))
        out = out * decay + tl.sum(weights[:, None] * parts, 0)
        maximum = top

    out *= finish(work, ending, work.head, work.row, maximum, total)
    tl.store(out_row + column, out.to(DTYPE), mask=inside)
