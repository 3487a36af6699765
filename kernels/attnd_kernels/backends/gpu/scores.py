"""Masking and the softmax's epilogue, shared by the plain Triton and the Gluon kernels.

`row` is a vector with an entry for each row of the tile; `column` is `[1, keys]`, from 0; `key` is the tile's
first key.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.work import Work, address, has, is_live, job_int, pointer, vector_pointer

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
NEG_INF = tl.constexpr(float("-inf"))
# A row maximum starts here, never at -inf, so `NEG_INF - row_max` is never NaN. No finite score is lower.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class EpilogueArgs(NamedTuple):
    """What `finalize_softmax` needs of the job, loaded ahead of time."""

    present: tl.tensor  # `table.PRESENT`
    sink_logit: tl.tensor  # -inf if there is none


@triton.jit
def column_parts(column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Splits column indices into two parts that add up to them.

    In an MMA accumulator, the first part is the same for all of a thread's registers, and the second is a
    compile-time constant for each register. Code that keeps them apart spends no registers on column indices.
    """
    return column & 6, column & ~6


@triton.jit
def apply_mask_values(
    scores: tl.tensor, work: Work, head: tl.tensor, row: tl.tensor, key: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Applies `mask_values`, which comes as a bit for each key."""
    first_word = key // 32 * job_int(work, table.MASK_STEP)
    words = pointer(address(work, table.MASK_BITS, head, row), tl.int32) + first_word
    live = is_live(work, row)
    own, fixed = column_parts(column)
    bits = tl.load(words, mask=live, other=0)[:, None] >> own
    for word in tl.static_range(1, scores.shape[1] // 32):
        bits = tl.where(fixed >= 32 * word, tl.load(words + word, mask=live, other=0)[:, None] >> own, bits)
    return tl.where((bits & (1 << (fixed & 31))) != 0, scores, NEG_INF)


@triton.jit
def per_head(work: Work, operand: tl.constexpr, head: tl.tensor) -> tl.tensor:
    return tl.load(pointer(address(work, operand, head, 0), tl.float32))


@triton.jit
def read_epilogue_args(work: Work, head: tl.tensor) -> EpilogueArgs:
    sinks = pointer(address(work, table.SINK_LOGITS, head, 0), tl.float32)
    return EpilogueArgs(
        job_int(work, table.PRESENT), tl.load(sinks, mask=has(work, table.SINK_LOGITS), other=NEG_INF)
    )


@triton.jit
def finalize_softmax(
    work: Work,
    epilogue_args: EpilogueArgs,
    head: tl.tensor,
    row: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> tl.tensor:
    """Stores `lse` if asked for, and returns what turns `exp(score - row_max)` into a probability.

    `row_sum` is the sum of those exponentials: 0 for a row that saw no key.
    """
    present, sink = epilogue_args
    empty = row_sum == 0
    rescale = row_sum * 0 + 1
    if (present & (1 << table.SINK_LOGITS)) != 0:
        row_max = tl.where(empty, LOWEST, row_max)
        new_max = tl.maximum(row_max, sink)
        rescale = tl.exp2((row_max - new_max) * LOG2_E)
        row_sum = row_sum * rescale + tl.exp2((sink - new_max) * LOG2_E)
        row_max = new_max
    if (present & (1 << table.LSE)) != 0:
        lse = pointer(address(work, table.LSE, head, row), tl.float32)
        tl.store(lse, row_max + tl.log2(row_sum) * LN_2, mask=is_live(work, row))
    return tl.where(empty, 0.0, rescale / row_sum)


@triton.jit
def store_stats(
    work: Work, head: tl.tensor, row: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, live: tl.tensor
) -> None:
    """Stores a split's row maximum and row sum apart, since `lse` would lose the sum under a huge bias."""
    stats = pointer(address(work, table.STATS, head, row), tl.float32)
    tl.store(stats, row_max, mask=live)
    tl.store(stats + 1, row_sum, mask=live)


@triton.jit
def tile_pointers(
    work: Work, operand: tl.constexpr, head: tl.tensor, row: tl.tensor, column: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Pointers to some columns of an operand whose rows start on 16 bytes."""
    return vector_pointer(address(work, operand, head, row), dtype)[:, None] + column


@triton.jit
def within(work: Work, size: tl.constexpr, column: tl.tensor) -> tl.tensor:
    """Which columns lie inside HEAD_DIM or V_HEAD_DIM. Written so that whole vectors share a predicate."""
    return column < tl.load(work.job + size).to(tl.int32) // table.ALIGN * table.ALIGN
