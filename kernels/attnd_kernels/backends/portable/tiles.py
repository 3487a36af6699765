"""The parts of one mainloop iteration in plain Triton. The decode kernel uses them too."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import positions, table
from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import LOG2_E, NEG_INF
from attnd_kernels.backends.gpu.work import Work


class KeySpan(NamedTuple):
    start: tl.tensor
    stop: tl.tensor


@triton.jit
def key_rows(work: Work, operand: tl.constexpr, size: tl.constexpr, dim: tl.tensor) -> tl.tuple:
    """What `load_keys` needs to know of K or V."""
    start, stride = wk.address(work, operand, wk.key_head(work), 0), wk.row_stride(work, operand)
    return start, stride, tl.load(work.sequence + table.SK), dim, sc.within(work, size, dim)


@triton.jit
def load_keys(
    rows: tl.tuple, key: tl.tensor, place: wk.KeyLocation, KEYS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Loads a tile of K or V. Rows past the sequence's end are zeros, whatever the memory holds."""
    start, stride, length, dim, inside = rows
    offset = tl.arange(0, KEYS)
    starts = wk.vector_pointer(start + place.page_offset + (place.row + offset) * stride, DTYPE)
    exists = (key + offset < length) & place.is_kept
    return tl.load(starts[:, None] + dim, mask=exists[:, None] & inside, other=0.0)


@triton.jit
def unmasked_keys(work: Work, ROWS: tl.constexpr) -> KeySpan:
    """The keys that every row of the work tile sees. A key tile inside them needs no range mask."""
    first_row, last_row = wk.row_span(work, 0, ROWS, True)
    return KeySpan(wk.key_start(work, last_row), wk.key_stop(work, first_row))


@triton.jit
def apply_softcap_and_bias(
    scores: tl.tensor,
    work: Work,
    head: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    POSITIONS: tl.constexpr = False,
) -> tl.tensor:
    cap = wk.job_float(work, table.SOFTCAP)
    if cap != 0:
        scores = _softcap(scores, cap)
    kind = wk.job_int(work, table.BIAS_KIND)
    if kind != table.NO_BIAS:
        scores += _bias(work, kind, head, row, key, column, POSITIONS)
    return scores


@triton.jit
def apply_range_mask(
    scores: tl.tensor,
    work: Work,
    row: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    unmasked: KeySpan,
    KEYS: tl.constexpr,
    POSITIONS: tl.constexpr = False,
) -> tl.tensor:
    """Applies the structured mask and the sequence's end, unless the tile lies among the `unmasked` keys."""
    if (key < unmasked.start) | (key + KEYS > unmasked.stop):
        if POSITIONS:
            scores = positions.apply_mask(scores, work, row, key, column)
        else:
            keys, sinks = key + column, tl.load(work.sequence + table.SINKS)
            start, stop = wk.key_start(work, row)[:, None], wk.key_stop(work, row)[:, None]
            scores = tl.where((keys < stop) & ((keys >= start) | (keys < sinks)), scores, NEG_INF)
    return scores


@triton.jit
def online_softmax(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """Returns the tile's weights, the rescale of the output so far, and the new row maximum and row sum."""
    new_max = tl.maximum(row_max, tl.max(scores, -1))
    weights, rescale = (
        tl.exp2((scores - tl.expand_dims(new_max, -1)) * LOG2_E),
        tl.exp2((row_max - new_max) * LOG2_E),
    )
    return weights, rescale, new_max, tl.fma(row_sum, rescale, tl.sum(weights, -1))


@triton.jit
def accumulate_pv(
    out: tl.tensor, weights: tl.tensor, rescale: tl.tensor, v: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    rescale = tl.expand_dims(rescale, -1)
    if v.dtype == tl.float32:  # tensor cores truncate as they accumulate, so they sum only one tile
        out = tl.fma(out, rescale, tl.dot(weights, v, input_precision=PRECISION))
    else:
        out = tl.dot(weights.to(v.dtype), v, out * rescale)
    return out


@triton.jit
def _softcap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(scores / cap)`, to float32's precision: a series near 0, where `1 - exp` cancels."""
    x = scores / cap
    square = x * x
    series = tl.fma(square, tl.fma(square, tl.fma(square, -1382 / 155925, 62 / 2835), -17 / 315), 2 / 15)
    near = tl.fma(scores * square, tl.fma(square, series, -1 / 3), scores)
    exp_2x = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = (1 - exp_2x) / (1 + exp_2x) * tl.where(x < 0, -cap, cap)
    return tl.where(square < 0.12, near, far)


@triton.jit
def _bias(
    work: Work,
    kind: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    POSITIONS: tl.constexpr,
) -> tl.tensor:
    if POSITIONS:
        distance = positions.distances(work, row, key, column)
    else:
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
    """Reads whole 16-byte vectors. What they hold past the sequence's end is masked afterwards."""
    vector: tl.constexpr = 128 // dtype.primitive_bitwidth
    columns = tl.cdiv(tl.load(work.sequence + table.SK) - key, vector) * vector
    pointers = sc.tile_pointers(
        work, table.BIAS, head, row, key * wk.job_int(work, table.BIAS_STEP) + column, dtype
    )
    return tl.load(pointers, mask=wk.is_live(work, row)[:, None] & (column < columns), other=0.0).to(
        tl.float32
    )
