"""One step of an online softmax in plain Triton, in parts.

The decode kernel uses them too. Its scores and columns may have one more axis, in front.
"""

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import HIDDEN, LOG2_E
from attnd_kernels.backends.gpu.work import Work


@triton.jit
def key_rows(work: Work, operand: tl.constexpr, size: tl.constexpr, dim: tl.tensor) -> tl.tuple:
    """What `load_keys` needs to know of K or V."""
    start, stride = wk.address(work, operand, wk.key_head(work), 0), wk.row_stride(work, operand)
    return start, stride, tl.load(work.sequence + table.SK), dim, sc.within(work, size, dim)


@triton.jit
def load_keys(
    rows: tl.tuple, key: tl.tensor, place: tl.tuple, KEYS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """A tile of K or V, at the `place` of `find_key`. Rows past the sequence are zeros, whatever is there."""
    start, stride, length, dim, inside = rows
    offset = tl.arange(0, KEYS)
    starts = wk.vector_pointer(start + place[0] + (place[1] + offset) * stride, DTYPE)
    return tl.load(starts[:, None] + dim, mask=(key + offset < length)[:, None] & inside, other=0.0)


@triton.jit
def interior(work: Work, ROWS: tl.constexpr) -> tl.tuple:
    """Every row of the tile sees every key between these two."""
    first_row, last_row = wk.row_span(work, 0, ROWS, True)
    return wk.key_start(work, last_row), wk.key_stop(work, first_row)


@triton.jit
def change(
    scores: tl.tensor, work: Work, head: tl.tensor, row: tl.tensor, key: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Applies the job's softcap and bias."""
    cap = wk.job_float(work, table.SOFTCAP)
    if cap != 0:
        scores = _softcap(scores, cap)
    kind = wk.job_int(work, table.BIAS_KIND)
    if kind != table.NO_BIAS:
        scores += _bias(work, kind, head, row, key, column)
    return scores


@triton.jit
def hide_edges(
    scores: tl.tensor,
    work: Work,
    row: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    interior: tl.tuple,
    KEYS: tl.constexpr,
) -> tl.tensor:
    if (key < interior[0]) | (key + KEYS > interior[1]):
        keys, sinks = key + column, tl.load(work.sequence + table.SINKS)
        start, stop = wk.key_start(work, row)[:, None], wk.key_stop(work, row)[:, None]
        scores = tl.where((keys < stop) & ((keys >= start) | (keys < sinks)), scores, HIDDEN)
    return scores


@triton.jit
def weigh(scores: tl.tensor, maximum: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The tile's weights, what the earlier ones shrink by, and the new maximum and sum."""
    top = tl.maximum(maximum, tl.max(scores, -1))
    weights, decay = tl.exp2((scores - tl.expand_dims(top, -1)) * LOG2_E), tl.exp2((maximum - top) * LOG2_E)
    return weights, decay, top, tl.fma(total, decay, tl.sum(weights, -1))


@triton.jit
def add_values(
    out: tl.tensor, weights: tl.tensor, decay: tl.tensor, v: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    decay = tl.expand_dims(decay, -1)
    if v.dtype == tl.float32:  # the matrix units truncate as they add, so they get short sums only
        out = tl.fma(out, decay, tl.dot(weights, v, input_precision=PRECISION))
    else:
        out = tl.dot(weights.to(v.dtype), v, out * decay)
    return out


@triton.jit
def _softcap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(scores / cap)`, to float32's precision: a series near 0, where `1 - exp` cancels."""
    x = scores / cap
    square = x * x
    series = tl.fma(square, tl.fma(square, tl.fma(square, -1382 / 155925, 62 / 2835), -17 / 315), 2 / 15)
    near = tl.fma(scores * square, tl.fma(square, series, -1 / 3), scores)
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = (1 - decay) / (1 + decay) * tl.where(x < 0, -cap, cap)
    return tl.where(square < 0.12, near, far)


@triton.jit
def _bias(
    work: Work, kind: tl.tensor, head: tl.tensor, row: tl.tensor, key: tl.tensor, column: tl.tensor
) -> tl.tensor:
    distance = (key - row - tl.load(work.sequence + table.SHIFT))[:, None] + column
    if kind == table.ALIBI:
        bias = -sc.per_head(work, table.SLOPES, head)[:, None] * tl.abs(distance).to(tl.float32)
    elif kind == table.RELATIVE:
        reach = wk.job_int(work, table.REACH)
        by_distance = wk.pointer(wk.address(work, table.BIAS, head, 0), tl.float32) + (
            reach + table.RELATIVE_MARGIN
        )
        bias = tl.load(by_distance[:, None] + tl.minimum(tl.maximum(distance, -reach), reach))
    elif kind == table.DENSE_FLOAT32:
        bias = _dense_bias(work, head, row, key, column, tl.float32)
    elif kind == table.DENSE_FLOAT16:
        bias = _dense_bias(work, head, row, key, column, tl.float16)
    else:
        bias = _dense_bias(work, head, row, key, column, tl.bfloat16)
    return bias


@triton.jit
def _dense_bias(
    work: Work, head: tl.tensor, row: tl.tensor, key: tl.tensor, column: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Reads whole vectors. What they hold past the sequence's end is hidden afterwards."""
    vector: tl.constexpr = 128 // dtype.primitive_bitwidth
    columns = tl.cdiv(tl.load(work.sequence + table.SK) - key, vector) * vector
    pointers = sc.tile_pointers(
        work, table.BIAS, head, row, key * wk.job_int(work, table.BIAS_STEP) + column, dtype
    )
    return tl.load(pointers, mask=wk.is_live(work, row)[:, None] & (column < columns), other=0.0).to(
        tl.float32
    )
