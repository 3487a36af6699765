"""An online softmax in few instructions for each score, since they, not the tensor cores, limit the speed.

**The row maximum may be stale.** Any number near the maximum serves to subtract, so unmasked tiles keep the
one that they were given, and need neither a row reduction nor a rescale of the output. Only if a weight then
comes out too large is the tile redone with a new maximum. Each warp decides that for its own rows.

**Widely spread logits keep it fresh.** They would have nearly every tile redone. A tile's own scores show the
spread: each thread has a quarter of a row's keys, and `is_widely_spread` asks how often that quarter's
maximum would have been too stale for the rest.

**The scale and the maximum share one FMA.** It subtracts `row_max * scale_log2` as rounded, so all of a row's
weights share a small factor, which `finalize` takes out. For a huge maximum the rounding error is itself
huge, and the weights would overflow. Such a row rounds `scale_log2` down to a power of two, which makes the
product exact; its scores are by then too far apart for that to change a weight that counts.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST, NEG_INF
from attnd_kernels.backends.hopper.layouts import accumulator, as_column, by_thread, pack_pairs, thread_sums
from attnd_kernels.backends.hopper.ptx import compute_here, warp_any, warpgroup_at_least
from attnd_kernels.backends.hopper.tile_scheduler import WorkTile

HUGE = gl.constexpr(2.0**26)  # for a smaller `row_max * scale_log2`, the shared factor is 1/4 to 4
# The limit on a weight under a stale maximum. float16 must hold the weight. bfloat16 holds any, but its
# product with a value must fit float32.
MAX_WEIGHT_FLOAT16, MAX_WEIGHT_BFLOAT16 = gl.constexpr(2.0**15), gl.constexpr(2.0**32)
WIDE_THREADS = gl.constexpr(10)  # of 128. With this many, redoing tiles costs more than a fresh maximum does


class SoftmaxState(NamedTuple):
    """The online softmax's state between key tiles, for each row."""

    row_max: gl.tensor
    scale_log2: gl.tensor  # a weight is exp2(score * scale_log2 + offset)
    offset: gl.tensor
    sums: gl.tensor  # each thread's partial row sums, which only the epilogue reduces


@gluon.jit
def initial_state(work_tile: WorkTile, C: gl.constexpr) -> SoftmaxState:
    # The maximum starts at the lowest number that stays finite when multiplied by `scale_log2`.
    scale_log2 = _power_of_two(_logit_scale(work_tile, C) * LOG2_E)
    inverse = (0x7F000000 - gl.maximum(scale_log2, 1.0).to(gl.int32, bitcast=True)).to(
        gl.float32, bitcast=True
    )
    row_max = gl.full([C.consumer_rows], LOWEST * inverse, gl.float32, gl.SliceLayout(1, accumulator(C.keys)))
    sums = gl.zeros_like(thread_sums(gl.zeros([C.consumer_rows, C.keys], gl.float32, accumulator(C.keys))))
    return SoftmaxState(row_max, gl.zeros_like(row_max), gl.zeros_like(row_max), sums)


@gluon.jit
def no_weights(C: gl.constexpr) -> gl.tensor:
    return gl.zeros_like(
        pack_pairs(gl.zeros([C.consumer_rows, C.keys], gl.float32, accumulator(C.keys)), C.element)
    )


@gluon.jit
def update_with_rescale(
    scores: gl.tensor, state: SoftmaxState, work_tile: WorkTile, C: gl.constexpr
) -> gl.tuple:
    """The usual update. Returns the tile's weights in float32, the new state, the output's rescale, and how
    far each thread's maximum of each row lies below the tile's.
    """
    thread_max = gl.max(gl.max(by_thread(scores), 3), 1)
    tile_max = gl.max(thread_max, 1)
    gaps = gl.where(thread_max > NEG_INF, tile_max[:, None] - thread_max, 0.0)
    new_max = gl.maximum(
        state.row_max, gl.convert_layout(tile_max, state.row_max.type.layout, assert_trivial=True)
    )
    scale_log2 = _logit_scale(work_tile, C) * LOG2_E
    scale_log2 = gl.where(gl.abs(new_max * scale_log2) < HUGE, scale_log2, _power_of_two(scale_log2))
    offset = new_max * -scale_log2
    rescale = gl.exp2(state.row_max * scale_log2 + offset)
    weights = gl.exp2(gl.fma(scores, scale_log2[:, None], offset[:, None]))
    sums = compute_here(gl.fma(state.sums, as_column(rescale, state.sums), thread_sums(weights)))
    return weights, SoftmaxState(new_max, scale_log2, offset, sums), rescale, gaps


@gluon.jit
def is_widely_spread(gaps: gl.tensor, work_tile: WorkTile, C: gl.constexpr) -> gl.tensor:
    """Whether a stale maximum would often overflow. All of the warpgroup gets the same answer."""
    too_stale = gaps * _logit_scale(work_tile, C) > _headroom(C.dtype)
    return warpgroup_at_least(too_stale, WIDE_THREADS)


@gluon.jit
def update_with_stale_max(scores: gl.tensor, state: SoftmaxState, C: gl.constexpr) -> gl.tuple:
    """The fast update, under the stale row maximum.

    Returns the packed weights, their partial sums, and whether any weight of this warp is too large.
    """
    exponentials = gl.exp2(gl.fma(scores, state.scale_log2[:, None], state.offset[:, None]))
    weights, sums = pack_pairs(exponentials, C.element), thread_sums(exponentials)
    # No weight is negative. Testing the signs anyway makes ptxas pack the weights at once, instead of holding
    # them in twice the registers.
    signs = gl.reduce_or(gl.reshape(weights, (weights.shape[0], weights.shape[1] // 4, 4)), 1)
    signs = gl.convert_layout(signs, sums.type.layout, assert_trivial=True)
    max_weight: gl.constexpr = MAX_WEIGHT_FLOAT16 if C.dtype == "float16" else MAX_WEIGHT_BFLOAT16
    return weights, sums, warp_any((sums >= max_weight) | (signs < 0))


@gluon.jit
def with_sums(state: SoftmaxState, more: gl.tensor) -> SoftmaxState:
    return SoftmaxState(state.row_max, state.scale_log2, state.offset, state.sums + more)


@gluon.jit
def finalize(state: SoftmaxState, work_tile: WorkTile, C: gl.constexpr) -> gl.tuple:
    """Each row's (perhaps stale) largest logit, its sum of `exp(logit - that)`, and the inverse of the factor
    that its weights share.
    """
    correction = gl.exp2(-gl.fma(state.row_max, state.scale_log2, state.offset))
    row_sum = gl.convert_layout(gl.sum(state.sums, 1), state.row_max.type.layout, assert_trivial=True)
    return state.row_max * _logit_scale(work_tile, C), row_sum * correction, correction


@gluon.constexpr_function
def _headroom(dtype: str) -> float:
    """By how much a logit may pass a stale maximum."""
    return math.log((MAX_WEIGHT_FLOAT16 if dtype == "float16" else MAX_WEIGHT_BFLOAT16).value)


@gluon.jit
def _logit_scale(work_tile: WorkTile, C: gl.constexpr) -> gl.tensor:
    """What a score is multiplied by to give a logit.

    Scores are scaled before a dense or relative bias is added, because a bias may be float32's lowest number.
    """
    return gl.to_tensor(1.0) if C.dense or C.bias == table.RELATIVE else work_tile.logit_scale


@gluon.jit
def _power_of_two(scale_log2: gl.tensor) -> gl.tensor:
    """Rounds down to a power of two."""
    return (scale_log2.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)
