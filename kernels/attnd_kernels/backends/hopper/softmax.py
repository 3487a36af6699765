"""From a tile of products to its softmax weights, in as few instructions for each as will do.

A plain product costs one `max`, one multiply-add and one `exp2`: the scale and the row's maximum both
go into the multiply-add. That subtracts `maximum * gain` as rounded, so all of a row's weights share a
small factor, which the division by their sum removes. For a huge maximum the rounding error itself is
huge, and the weights would overflow. Such a row rounds its gain down to a power of two, which makes
the product exact; its scores are by then too far apart for that to change a weight that counts.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST
from attnd_kernels.backends.hopper import rings
from attnd_kernels.backends.hopper.layouts import accumulator, columns, heads_and_rows
from attnd_kernels.backends.hopper.tasks import Task

HUGE = gl.constexpr(2.0**26)  # below it, the shared factor is between 1/4 and 4


@gluon.jit
def to_scores(
    products: gl.tensor, task: Task, step: gl.tensor, bias_ring: gl.tuple, tile: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Caps, biases and masks a tile. Only a tile on an edge of the mask pays for a predicate."""
    layout: gl.constexpr = accumulator(C.keys)
    work, scores = task.work, products
    key, mixed = wk.key_tile(task.walk, step, C.keys, C.masked)
    head, row = heads_and_rows(work, layout, C)
    column = columns(C.keys, layout)
    if C.softcap:
        scores = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [scores * task.squash], gl.float32, True, 1)
    if C.bias == table.ALIBI:
        own, fixed = sc.column_parts(column)
        distance = gl.abs((sc.distance_to(work, row, key)[:, None] + own).to(gl.float32) + fixed.to(gl.float32))
        slope = (-sc.per_head(work, table.SLOPES, head) / task.unit)[:, None] if C.short else task.slope
        scores = gl.fma(distance, slope, scores)
    elif C.bias == table.RELATIVE:
        scores = _add_relative(scores, task, head, row, key, column, C)
    elif C.dense:
        rings.await_full(bias_ring, tile)
        bias = bias_ring.buffers[0].index(rings.slot_of(bias_ring, tile)).load(layout)
        gl.thread_barrier()
        rings.release(bias_ring, tile)
        scores = gl.fma(scores, task.unit, bias.to(gl.float32))
    if C.masked:  # noqa: SIM102 (one test is made when compiling, the other when running)
        if mixed:
            scores = sc.hide_masked(scores, work, head, row, key, column)
    if (key < task.interior_start) | (key + C.keys > task.interior_stop):
        if key < task.interior_start:
            scores = sc.hide_left(scores, work, row, key, column)
        if key + C.keys > task.interior_stop:
            scores = sc.hide_right(scores, work, row, key, column)
    return scores


@gluon.jit
def _add_relative(
    scores: gl.tensor, task: Task, head: gl.tensor, row: gl.tensor, key: gl.tensor, column: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    work = task.work
    reach = wk.job_int(work, table.REACH)
    by_distance = wk.pointer(wk.address(work, table.BIAS, head, row * 0), gl.float32) + (reach + table.RELATIVE_MARGIN)
    distance = sc.distance_to(work, wk.locate(work, 0, C.short)[1], key)  # from the first row
    if (distance + C.keys <= -reach) | (distance - C.group_rows >= reach):
        scores = gl.fma(scores, task.unit, gl.load(by_distance + gl.where(distance < 0, -reach, reach))[:, None])
    else:
        own, fixed = sc.column_parts(column)
        first = (by_distance + sc.distance_to(work, row, key))[:, None] + own
        scores = gl.fma(scores, task.unit, gl.load(first + fixed))
    return scores


@gluon.jit
def _unit(task: Task, C: gl.constexpr) -> gl.tensor:
    """What multiplies a finished score. A bias may be float32's lowest number, so it is never scaled."""
    return gl.to_tensor(1.0) if C.dense or C.bias == table.RELATIVE else task.unit


@gluon.jit
def _exact(gain: gl.tensor) -> gl.tensor:
    return (gain.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)


@gluon.jit
def _row_gain(maximum: gl.tensor, task: Task, C: gl.constexpr) -> gl.tensor:
    gain = _unit(task, C) * LOG2_E
    return gl.where(gl.abs(maximum * gain) < HUGE, gain, _exact(gain))


@gluon.jit
def no_maximum(task: Task, C: gl.constexpr) -> gl.tensor:
    """The lowest maximum that stays finite under its gain."""
    gain = gl.maximum(_exact(_unit(task, C) * LOG2_E), 1.0)
    lowest = LOWEST * (0x7F000000 - gain.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)  # 1 / gain, exactly
    return gl.full([C.group_rows], lowest, gl.float32, gl.SliceLayout(1, accumulator(C.keys)))


@gluon.jit
def to_exponents(scores: gl.tensor, maximum: gl.tensor, task: Task, C: gl.constexpr) -> gl.tuple:
    """The weights' base-2 logarithms, what to multiply earlier sums by, and the new maximum."""
    highest = gl.max(gl.max(_by_thread(scores), 3), 1)
    top = gl.maximum(maximum, gl.convert_layout(gl.max(highest, 1), maximum.type.layout, assert_trivial=True))
    gain = _row_gain(top, task, C)
    base = top * gain
    return gl.fma(scores, gain[:, None], -base[:, None]), gl.exp2(maximum * gain - base), top


@gluon.jit
def _by_thread(tile: gl.tensor) -> gl.tensor:
    """As `[rows, eighths, threads, pair]`: only the third axis crosses threads."""
    return gl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 4, 2))


@gluon.jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    """`[rows, 4]`: each thread's own. Adding them up waits until the task ends."""
    return gl.sum(gl.sum(_by_thread(weights), 1), 2)


@gluon.jit
def accumulate(sums: gl.tensor, decay: gl.tensor, new: gl.tensor) -> gl.tensor:
    decay = gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
    return gl.fma(sums, decay[:, None], new)


@gluon.jit
def conclude(maximum: gl.tensor, sums: gl.tensor, task: Task, C: gl.constexpr) -> gl.tuple:
    """Each row's highest logit, its sum of `exp(logit - highest)`, and what takes out the shared factor."""
    gain = _row_gain(maximum, task, C)
    correction = gl.exp2(-gl.fma(maximum, gain, -(maximum * gain)))
    total = gl.convert_layout(gl.sum(sums, 1), maximum.type.layout, assert_trivial=True)
    return maximum * _unit(task, C), total * correction, correction
