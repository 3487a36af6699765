"""One program for each tile of rows: an online softmax over the key tiles that the tile can see.

A RICH kernel also takes softcap, biases, `mask_values` and `probs`. Each is switched on by the job, at
run time, so requests that use different ones share a launch.
"""

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import HIDDEN, LOG2_E, LOWEST
from attnd_kernels.backends.gpu.work import Walk, Work


@triton.jit
def portable_kernel(
    tables: tl.tuple,
    bases: tl.tuple,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    RICH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    work = wk.read_work(tables, bases, tl.program_id(0))
    head, row = wk.locate(work, tl.arange(0, ROWS), True)
    live, dim = wk.is_live(work, row), tl.arange(0, WIDTH)[None, :]
    q_pointers = sc.tile_pointers(work, table.Q, head, row, dim, DTYPE)
    q = tl.load(q_pointers, mask=live[:, None] & sc.within(work, table.HEAD_DIM, dim), other=0.0)
    masked = wk.has(work, table.MASK_TILES) if RICH else False
    walk = wk.plan_walk(work, ROWS, KEYS, True, masked)
    k_rows = _key_rows(work, table.K, table.HEAD_DIM, dim)
    v_rows = _key_rows(work, table.V, table.V_HEAD_DIM, dim)
    first_row, last_row = wk.row_span(work, 0, ROWS, True)
    # Every row sees every key between these two.
    interior = wk.key_start(work, last_row), wk.key_stop(work, first_row)
    rows = q, head, row, wk.job_float(work, table.SCALE), interior

    maximum, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(walk.steps):
        key, scores = _scores(work, walk, step, rows, k_rows, masked, KEYS, RICH, PRECISION)
        top = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp2((scores - top[:, None]) * LOG2_E), tl.exp2((maximum - top) * LOG2_E)
        maximum, total = top, tl.fma(total, decay, tl.sum(weights, 1))
        v = _load_keys(v_rows, key, KEYS, DTYPE)
        if q.dtype == tl.float32:  # the matrix units truncate as they add, so they get short sums only
            out = tl.fma(out, decay[:, None], tl.dot(weights, v, input_precision=PRECISION))
        else:
            out = tl.dot(weights.to(DTYPE), v, out * decay[:, None])

    stored = live[:, None] & sc.within(work, table.V_HEAD_DIM, dim)
    if tl.load(work.sequence + table.SPLITS) > 1:
        sc.store_stats(work, head, row, maximum, total, live)
        tl.store(sc.tile_pointers(work, table.PARTIAL, head, row, dim, tl.float32), out, mask=stored)
    else:
        factor = sc.finish(work, sc.read_ending(work, head), head, row, maximum, total)[:, None]
        tl.store(
            sc.tile_pointers(work, table.OUT, head, row, dim, DTYPE), (out * factor).to(DTYPE), mask=stored
        )
        if RICH:  # noqa: SIM102 (one test is made when compiling, the other when running)
            if wk.has(work, table.PROBS):
                probs = wk.pointer(wk.address(work, table.PROBS, head, row), tl.float32)[:, None]
                for step in tl.range(walk.steps, num_stages=1):
                    key, scores = _scores(work, walk, step, rows, k_rows, masked, KEYS, RICH, PRECISION)
                    keys = key + tl.arange(0, KEYS)[None, :]
                    inside = live[:, None] & (keys < tl.load(work.sequence + table.SK))
                    tl.store(
                        probs + keys, tl.exp2((scores - maximum[:, None]) * LOG2_E) * factor, mask=inside
                    )


@triton.jit
def _key_rows(work: Work, operand: tl.constexpr, size: tl.constexpr, dim: tl.tensor) -> tl.tuple:
    """What `_load_keys` needs to know of K or V."""
    start, stride = wk.address(work, operand, wk.key_head(work), 0), wk.row_stride(work, operand)
    return start, stride, tl.load(work.sequence + table.SK), dim, sc.within(work, size, dim)


@triton.jit
def _load_keys(key_rows: tl.tuple, key: tl.tensor, KEYS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A tile of K or V. Rows past the sequence are zeros, whatever memory holds there."""
    start, stride, length, dim, inside = key_rows
    keys = key + tl.arange(0, KEYS)
    starts = wk.vector_pointer(start + keys * stride, DTYPE)
    return tl.load(starts[:, None] + dim, mask=(keys < length)[:, None] & inside, other=0.0)


@triton.jit
def _scores(
    work: Work,
    walk: Walk,
    step: tl.tensor,
    rows: tl.tuple,
    k_rows: tl.tuple,
    masked: tl.tensor,
    KEYS: tl.constexpr,
    RICH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A step's first key, and its finished scores."""
    q, head, row, scale, interior = rows
    key, mixed = wk.key_tile(walk, step, KEYS, masked)
    column = tl.arange(0, KEYS)[None, :]
    scores = tl.dot(q, tl.trans(_load_keys(k_rows, key, KEYS, q.dtype)), input_precision=PRECISION) * scale
    if RICH:
        cap = wk.job_float(work, table.SOFTCAP)
        if cap != 0:
            scores = _softcap(scores, cap)
        kind = wk.job_int(work, table.BIAS_KIND)
        if kind != table.NO_BIAS:
            scores += _bias(work, kind, head, row, key, column)
        if mixed:
            scores = sc.hide_masked(scores, work, head, row, key, column)
    if (key < interior[0]) | (key + KEYS > interior[1]):
        keys, sinks = key + column, tl.load(work.sequence + table.SINKS)
        start, stop = wk.key_start(work, row)[:, None], wk.key_stop(work, row)[:, None]
        scores = tl.where((keys < stop) & ((keys >= start) | (keys < sinks)), scores, HIDDEN)
    return key, scores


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
