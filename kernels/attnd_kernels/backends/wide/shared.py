"""The wide kernel's shared memory, and the barriers through which its three warpgroups take turns with it.

Keys pass through a pipeline of two stages. Step `t` uses stage `t % 2`. A tile of latents is one step, since
it is both K and V; otherwise K and V are a step each.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from attnd_kernels.backends.gpu import triton_compat
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.hopper.ptx import barrier_arrive, barrier_sync

HALF = gl.constexpr(256)  # the columns of a buffer, and of one consumer's output
WARPGROUP = gl.constexpr(128)  # threads
# For copies, with 8 elements for each thread. A thread has only four rows of a tile, and so four addresses.
COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))

_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Named barriers, past those that Triton keeps for itself. Each stage has one of the first kind.
_STAGE_EMPTY, _WEIGHTS_FULL, _WEIGHTS_EMPTY = gl.constexpr(8), gl.constexpr(10), gl.constexpr(11)


class SharedStorage(NamedTuple):
    """Without a tail, its two buffers are empty tuples."""

    q: gl.shared_memory_descriptor  # [halves, rows, HALF]; the epilogue passes the output through it
    q_tail: gl.shared_memory_descriptor
    halves: gl.shared_memory_descriptor  # [stages * halves, keys, HALF]
    tails: gl.shared_memory_descriptor  # [stages, keys, tail]
    full: gl.shared_memory_descriptor  # an mbarrier for each stage
    weights: gl.shared_memory_descriptor  # [rows, keys]
    factors: gl.shared_memory_descriptor  # [rows]: what the output so far is to be multiplied by


@gluon.jit
def allocate(C: gl.constexpr) -> SharedStorage:
    q = gl.allocate_shared_memory(C.dtype, (2, C.rows, HALF), _OPERAND)
    halves = gl.allocate_shared_memory(C.dtype, (4, C.keys, HALF), _OPERAND)
    q_tail, tails = (), ()
    if C.tail:
        q_tail = gl.allocate_shared_memory(C.dtype, (C.rows, C.tail), _OPERAND)
        tails = gl.allocate_shared_memory(C.dtype, (2, C.keys, C.tail), _OPERAND)
    full = gl.allocate_shared_memory(gl.int64, (2, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), count=WARPGROUP)
    weights = gl.allocate_shared_memory(C.dtype, (C.rows, C.keys), _OPERAND)
    factors = gl.allocate_shared_memory(gl.float32, (C.rows,), _VECTOR)
    return SharedStorage(q, q_tail, halves, tails, full, weights, factors)


@gluon.jit
def half_of(shared: SharedStorage, step: gl.tensor, half: gl.constexpr) -> gl.shared_memory_descriptor:
    return shared.halves.index((step & 1) * 2 + half)


@gluon.jit
def copy_rows(
    buffer: gl.shared_memory_descriptor,
    starts: gl.tensor,
    live: gl.tensor,
    first: gl.constexpr,
    width: gl.tensor,
) -> None:
    """Starts to copy the `live` rows at those addresses, from column `first` up to `width`. All else is 0."""
    dim = first + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPIED))[None, :]
    inside = dim < gl.where(live, width, 0)[:, None] // 8 * 8
    triton_compat.cp_async(buffer, wk.vector_pointer(starts, buffer.dtype)[:, None] + dim, inside)


@gluon.jit
def producer_acquire(step: gl.tensor, C: gl.constexpr) -> None:
    barrier_sync(_STAGE_EMPTY + (step & 1), _threads_at(step, C), step >= 2)


@gluon.jit
def producer_commit(shared: SharedStorage, step: gl.tensor) -> None:
    """Each thread arrives once its copies have landed."""
    async_copy.mbarrier_arrive(shared.full.index(step & 1), increment_count=False)


@gluon.jit
def consumer_wait(shared: SharedStorage, step: gl.tensor) -> None:
    mbarrier.wait(shared.full.index(step & 1), (step >> 1) & 1)
    fence_async_shared()


@gluon.jit
def consumer_release(step: gl.tensor, C: gl.constexpr) -> None:
    barrier_arrive(_STAGE_EMPTY + (step & 1), _threads_at(step, C), True)


@gluon.jit
def acquire_weights() -> None:
    """The first consumer waits until the second has finished with the weights and the factors."""
    barrier_sync(_WEIGHTS_EMPTY, 2 * WARPGROUP, True)


@gluon.jit
def commit_weights() -> None:
    fence_async_shared()
    barrier_arrive(_WEIGHTS_FULL, 2 * WARPGROUP, True)


@gluon.jit
def next_weights() -> None:
    """The second consumer gives the weights and the factors back, and waits for new ones."""
    barrier_arrive(_WEIGHTS_EMPTY, 2 * WARPGROUP, True)
    barrier_sync(_WEIGHTS_FULL, 2 * WARPGROUP, True)


@gluon.jit
def _threads_at(step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The producer and the stage's readers. The second consumer reads only values."""
    return 3 * WARPGROUP if C.latent else (2 + (step & 1)) * WARPGROUP
