"""An online softmax in as few instructions for each score as will do: they, not the matrix units, set the pace.

**The maximum may be stale.** Any number near a row's maximum serves to subtract, so most tiles keep the
one that they were given, and need neither a maximum nor a rescaled output. Only if a weight then comes
out too large is the tile done again with care. Each warp decides that for its own rows.

**The scale and the maximum share one multiply-add.** That subtracts `maximum * gain` as rounded, so all of
a row's weights share a small factor, which `conclude` takes out. For a huge maximum the rounding error is
itself huge, and the weights would overflow. Such a row rounds its gain down to a power of two, which
makes the product exact; its scores are by then too far apart for that to change a weight that counts.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST
from attnd_kernels.backends.hopper.layouts import accumulator, beside, columns, pack_pairs, thread_sums
from attnd_kernels.backends.hopper.tasks import Task
from attnd_kernels.backends.hopper.ptx import in_any_row, needed_here, not_before

HUGE = gl.constexpr(2.0**26)  # below it, the shared factor is between 1/4 and 4
HEAVIEST = gl.constexpr(2.0**15)  # for a weight: float16 must hold it
STEEP = gl.constexpr(1 / 16)  # after a decay this strong, the next tile is likely to need care too


class Softmax(NamedTuple):
    """The rows' state between tiles."""

    maximum: gl.tensor
    gain: gl.tensor  # a weight is exp2(score * gain + offset)
    offset: gl.tensor
    sums: gl.tensor  # each thread's own; adding them up waits until the task ends
    careful: gl.tensor  # whether the next tile starts by finding its maximum


@gluon.jit
def begin(task: Task, C: gl.constexpr) -> Softmax:
    # The lowest maximum that stays finite under its gain.
    gain = _exact(_unit(task, C) * LOG2_E)
    inverse = (0x7F000000 - gl.maximum(gain, 1.0).to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
    maximum = gl.full([C.group_rows], LOWEST * inverse, gl.float32, gl.SliceLayout(1, accumulator(C.keys)))
    sums = gl.zeros_like(thread_sums(gl.zeros([C.group_rows, C.keys], gl.float32, accumulator(C.keys))))
    return Softmax(maximum, gl.zeros_like(maximum), gl.zeros_like(maximum), sums, True)


@gluon.jit
def no_weights(C: gl.constexpr) -> gl.tensor:
    return gl.zeros_like(pack_pairs(gl.zeros([C.group_rows, C.keys], gl.float32, accumulator(C.keys)), C.element))


@gluon.jit
def weigh(scores: gl.tensor, state: Softmax, first: gl.tensor, task: Task, C: gl.constexpr) -> gl.tuple:
    """The tile's weights, the new state, the decay of the output so far, and whether that may not be 1."""
    maximum, gain, offset, sums, careful = state
    decay, moved, steep, again = gl.full_like(maximum, 1.0), False, False, True
    weights, added = no_weights(C), gl.zeros_like(sums)
    while again:
        if careful:
            top = gl.maximum(maximum, gl.max(not_before(scores), 1))
            gain = _unit(task, C) * LOG2_E
            gain = gl.where(gl.abs(top * gain) < HUGE, gain, _exact(gain))
            offset = top * -gain
            decay, maximum = gl.exp2(maximum * gain + offset), top
            sums *= beside(decay, sums)
            # In a first tile it is the other way around: a row that did not move has seen no key yet.
            moved, steep = True, in_any_row((decay < STEEP) != first)
        exponentials = _exp2(gl.fma(scores, gain[:, None], offset[:, None]), C)
        weights, added = pack_pairs(exponentials, C.element), thread_sums(exponentials)
        again = in_any_row(added >= HEAVIEST)  # never after care: no weight is then above 4
        careful = True
        if again:
            needed_here(weights)  # or they would be narrowed after the loop, from twice the registers
    return weights, Softmax(maximum, gain, offset, sums + added, steep), decay, moved


@gluon.jit
def conclude(state: Softmax, task: Task, C: gl.constexpr) -> gl.tuple:
    """Each row's reference logit, its sum of `exp(logit - reference)`, and what takes out the shared factor."""
    correction = gl.exp2(-gl.fma(state.maximum, state.gain, state.offset))
    total = gl.convert_layout(gl.sum(state.sums, 1), state.maximum.type.layout, assert_trivial=True)
    return state.maximum * _unit(task, C), total * correction, correction


@gluon.jit
def _unit(task: Task, C: gl.constexpr) -> gl.tensor:
    """What multiplies a finished score. A bias may be float32's lowest number, so it is never scaled."""
    return gl.to_tensor(1.0) if C.dense or C.bias == table.RELATIVE else task.unit


@gluon.jit
def _exact(gain: gl.tensor) -> gl.tensor:
    return (gain.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)


@gluon.jit
def _exp2(x: gl.tensor, C: gl.constexpr) -> gl.tensor:
    result = gl.exp2(x)
    if C.x:
        y = gl.inline_asm_elementwise("max.NaN.f32 $0, $1, 0fC2FE0000; min.NaN.f32 $0, $0, 0f42800000;", "=f,f", [x], gl.float32, True, 1)
        rounded = y + 12582912.0
        f = y - (rounded - 12582912.0)
        series = gl.fma(gl.fma(gl.fma(f, 0.05500892922, 0.24221095443), f, 0.69328293514), f, 1.0)
        computed = (series.to(gl.int32, bitcast=True) + (rounded.to(gl.int32, bitcast=True) << 23)).to(gl.float32, bitcast=True)
        result = gl.where((columns(C.keys, accumulator(C.keys)) & C.x) == 0, computed, result)
    return result
