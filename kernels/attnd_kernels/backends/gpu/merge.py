"""The second kernel of split-KV: it merges the splits of each row, always in the same order."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST, finalize_softmax, read_epilogue_args, within
from attnd_kernels.backends.gpu.work import Work, address, pointer, read_work, sequence_stride, vector_pointer

# For a thread. Left alone, the assembler saves registers by starting few of a block's loads at a time.
MERGE_REGISTERS = 96


class Splits(NamedTuple):
    """Where one row's partial outputs, or its statistics, lie in scratch memory."""

    address: tl.tensor  # of the first split's
    stride: tl.tensor  # bytes from one split's to the next


def merge_options(width: int, pdl: bool) -> dict[str, int]:
    """For a kernel that calls `merge_row`. Every warp reads the tables, so a program has few."""
    return {"num_warps": -(-width // 256), "maxnreg": MERGE_REGISTERS, "launch_pdl": pdl}


@triton.jit
def merge_kernel(
    tables: tl.tuple, bases: tl.tuple, DTYPE: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr
) -> None:
    work = read_work(tables, bases, tl.program_id(0))
    partial = Splits(address(work, table.PARTIAL, work.head, work.row), sequence_stride(work, table.PARTIAL))
    stats = Splits(address(work, table.STATS, work.head, work.row), sequence_stride(work, table.STATS))
    merge_row(work, partial, stats, DTYPE, WIDTH, PDL)


@triton.jit
def merge_row(
    work: Work, partial: Splits, stats: Splits, DTYPE: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Merges one row of one head, BLOCK splits at a time. A thread sums its own columns in the splits'
    order, so the bits do not depend on the number of warps.

    With PDL (programmatic dependent launch), this kernel starts, and reads its tables, while the attention
    kernel still runs.
    """
    BLOCK: tl.constexpr = 8 if WIDTH <= 128 else 4  # as many as MERGE_REGISTERS hold
    splits = tl.load(work.sequence + table.SPLITS)
    column = tl.arange(0, WIDTH)
    inside = within(work, table.V_HEAD_DIM, column)
    epilogue_args = read_epilogue_args(work, work.head)
    out_row = pointer(address(work, table.OUT, work.head, work.row), DTYPE)
    if PDL:
        gdc_wait()

    row_max, row_sum, out = (
        tl.full((), LOWEST, tl.float32),
        tl.zeros((), tl.float32),
        tl.zeros((WIDTH,), tl.float32),
    )
    for first in range(0, splits, BLOCK):
        loaded: tl.tuple = ()
        new_max = row_max
        for n in tl.static_range(BLOCK):
            loaded += (_load_split(partial, stats, first + n, first + n < splits, column, inside),)
            new_max = tl.maximum(new_max, loaded[n][0])
        rescale = tl.exp2((row_max - new_max) * LOG2_E)
        row_sum, out = row_sum * rescale, out * rescale
        for n in tl.static_range(BLOCK):
            its_max, its_sum, its_out = loaded[n]
            weight = tl.exp2((its_max - new_max) * LOG2_E)
            row_sum, out = tl.fma(weight, its_sum, row_sum), tl.fma(weight, its_out, out)
        row_max = new_max

    out *= finalize_softmax(work, epilogue_args, work.head, work.row, row_max, row_sum)
    tl.store(out_row + column, out.to(DTYPE), mask=inside)


@triton.jit
def _load_split(
    partial: Splits, stats: Splits, split: tl.tensor, exists: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """A split's row maximum, row sum and output."""
    pair = pointer(stats.address + split * stats.stride, tl.float32)
    out = vector_pointer(partial.address + split * partial.stride, tl.float32) + column
    row_max, row_sum = tl.load(pair, mask=exists, other=LOWEST), tl.load(pair + 1, mask=exists, other=0.0)
    return row_max, row_sum, tl.load(out, mask=exists & inside, other=0.0)
