"""Changes to a tile of scores, and the end of a softmax. Plain Triton and Gluon both call these.

`row` is a vector with an entry for each row of the tile; `column` is `[1, keys]`, from 0; `key` is the
tile's first key.
"""

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.work import Work, address, has, is_live, job_int, pointer, vector_pointer

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
HIDDEN = tl.constexpr(float("-inf"))
# A running maximum starts here, never at -inf, so `HIDDEN - maximum` is never NaN. No score is lower.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def column_parts(column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two parts that add up to the column. In an accumulator, the first is the same for all of a thread's
    registers, and the second is a constant for each: code that keeps them apart holds no columns at all.
    """
    return column & 6, column & ~6


@triton.jit
def hide_masked(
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
    return tl.where((bits & (1 << (fixed & 31))) != 0, scores, HIDDEN)


@triton.jit
def per_head(work: Work, operand: tl.constexpr, head: tl.tensor) -> tl.tensor:
    return tl.load(pointer(address(work, operand, head, 0), tl.float32))


@triton.jit
def read_ending(work: Work, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What `finish` needs of the job: which operands it has, and the sink logit if there is one."""
    sinks = pointer(address(work, table.SINK_LOGITS, head, 0), tl.float32)
    return job_int(work, table.PRESENT), tl.load(sinks, mask=has(work, table.SINK_LOGITS), other=HIDDEN)


@triton.jit
def finish(
    work: Work,
    ending: tl.tuple,
    head: tl.tensor,
    row: tl.tensor,
    maximum: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """Stores `lse` if asked for, and returns what turns `exp(score - maximum)` into a probability.

    `total` is the sum of those exponentials: 0 for a row that saw no key.
    """
    present, sink = ending
    empty = total == 0
    share = total * 0 + 1
    if (present & (1 << table.SINK_LOGITS)) != 0:
        maximum = tl.where(empty, LOWEST, maximum)
        top = tl.maximum(maximum, sink)
        share = tl.exp2((maximum - top) * LOG2_E)
        total = total * share + tl.exp2((sink - top) * LOG2_E)
        maximum = top
    if (present & (1 << table.LSE)) != 0:
        lse = pointer(address(work, table.LSE, head, row), tl.float32)
        tl.store(lse, maximum + tl.log2(total) * LN_2, mask=is_live(work, row))
    return tl.where(empty, 0.0, share / total)


@triton.jit
def store_stats(
    work: Work, head: tl.tensor, row: tl.tensor, maximum: tl.tensor, total: tl.tensor, live: tl.tensor
) -> None:
    """A split keeps its maximum and sum apart: `lse` would lose the sum under a huge bias."""
    stats = pointer(address(work, table.STATS, head, row), tl.float32)
    tl.store(stats, maximum, mask=live)
    tl.store(stats + 1, total, mask=live)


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
