"""An online softmax in few instructions for each score: they, not the matrix units, set the pace.

**The maximum may be stale.** Any number near a row's maximum serves to subtract, so interior tiles keep
the one that they were given, and need neither a maximum nor a rescaled output. Only if a weight then comes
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
from attnd_kernels.backends.hopper.layouts import accumulator, beside, pack_pairs, thread_sums
from attnd_kernels.backends.hopper.ptx import here, in_any_row
from attnd_kernels.backends.hopper.tasks import Task

HUGE = gl.constexpr(2.0**26)  # below it, the shared factor is between 1/4 and 4
# For a weight: float16 must hold it. bfloat16 holds any, but its product with a value must fit float32.
HEAVIEST_FLOAT16, HEAVIEST_BFLOAT16 = gl.constexpr(2.0**15), gl.constexpr(2.0**32)


class Softmax(NamedTuple):
    """The rows' state between tiles."""

    maximum: gl.tensor
    gain: gl.tensor  # a weight is exp2(score * gain + offset)
    offset: gl.tensor
    sums: gl.tensor  # each thread's own; adding them up waits until the task ends


@gluon.jit
def begin(task: Task, C: gl.constexpr) -> Softmax:
    # The lowest maximum that stays finite under its gain.
    gain = _exact(_unit(task, C) * LOG2_E)
    inverse = (0x7F000000 - gl.maximum(gain, 1.0).to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
    maximum = gl.full([C.group_rows], LOWEST * inverse, gl.float32, gl.SliceLayout(1, accumulator(C.keys)))
    sums = gl.zeros_like(thread_sums(gl.zeros([C.group_rows, C.keys], gl.float32, accumulator(C.keys))))
    return Softmax(maximum, gl.zeros_like(maximum), gl.zeros_like(maximum), sums)


@gluon.jit
def no_weights(C: gl.constexpr) -> gl.tensor:
    return gl.zeros_like(
        pack_pairs(gl.zeros([C.group_rows, C.keys], gl.float32, accumulator(C.keys)), C.element)
    )


@gluon.jit
def weigh_with_care(scores: gl.tensor, state: Softmax, task: Task, C: gl.constexpr) -> gl.tuple:
    """The tile's weights in float32, the new state, and the decay of the output so far."""
    top = gl.maximum(state.maximum, gl.max(scores, 1))
    gain = _unit(task, C) * LOG2_E
    gain = gl.where(gl.abs(top * gain) < HUGE, gain, _exact(gain))
    offset = top * -gain
    decay = gl.exp2(state.maximum * gain + offset)
    weights = gl.exp2(gl.fma(scores, gain[:, None], offset[:, None]))
    sums = here(gl.fma(state.sums, beside(decay, state.sums), thread_sums(weights)))
    return weights, Softmax(top, gain, offset, sums), decay


@gluon.jit
def weigh_in_hope(scores: gl.tensor, state: Softmax, C: gl.constexpr) -> gl.tuple:
    """The tile's packed weights under the old maximum, their sums, and whether they are too large."""
    exponentials = gl.exp2(gl.fma(scores, state.gain[:, None], state.offset[:, None]))
    weights, sums = pack_pairs(exponentials, C.element), thread_sums(exponentials)
    # No weight is negative. Asking makes ptxas pack them at once, and not hold twice the registers.
    signs = gl.reduce_or(gl.reshape(weights, (weights.shape[0], weights.shape[1] // 4, 4)), 1)
    signs = gl.convert_layout(signs, sums.type.layout, assert_trivial=True)
    heaviest: gl.constexpr = HEAVIEST_FLOAT16 if C.dtype == "float16" else HEAVIEST_BFLOAT16
    return weights, sums, in_any_row((sums >= heaviest) | (signs < 0))


@gluon.jit
def with_sums(state: Softmax, more: gl.tensor) -> Softmax:
    return Softmax(state.maximum, state.gain, state.offset, state.sums + more)


@gluon.jit
def conclude(state: Softmax, task: Task, C: gl.constexpr) -> gl.tuple:
    """Each row's reference logit, its sum of `exp(logit - reference)`, and the shared factor's inverse."""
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
