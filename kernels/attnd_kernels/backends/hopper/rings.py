"""Rings of slots in shared memory, through which one warp hands tiles to others.

Both sides count the tiles that have passed: tile `n` uses slot `n % slots`. The copy engine says that a
slot is full through a barrier in shared memory, whose phase is the parity of the lap. Readers say that
it is empty through one of the multiprocessor's 16 numbered barriers. Triton would make a warpgroup's
warps wait for each other before each arrival at the first kind; at the second, nobody waits.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnd_kernels.backends.hopper.ptx import meet, signal


class Ring(NamedTuple):
    buffers: gl.tuple  # one for each piece of a tile's width, with the slots on its first axis
    full: gl.shared_memory_descriptor
    empty: gl.tensor  # the number of the first slot's barrier
    threads: gl.tensor  # that meet there: the readers and one loading warp


class Shared(NamedTuple):
    """A program's shared memory. What its configuration does not use is an empty tuple."""

    tasks: Ring
    wanted: gl.shared_memory_descriptor  # a barrier: it is time to claim another task
    q: Ring  # a tile for each warpgroup of each task
    k: Ring
    v: Ring
    bias: Ring | tuple[()]
    out: gl.tuple  # buffers with a slot for each warpgroup


@gluon.jit
def tile_buffers(dtype: gl.constexpr, slots: gl.constexpr, rows: gl.constexpr, widths: gl.tuple) -> gl.tuple:
    return [
        gl.allocate_shared_memory(
            dtype, [slots, rows, width], gl.NVMMASharedLayout.get_default_for([rows, width], dtype)
        )
        for width in widths
    ]


@gluon.jit
def make_barriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit
def tile_ring(buffers: gl.tuple, first_barrier: gl.constexpr, readers: gl.tensor) -> Ring:
    """`readers` counts the warpgroups that use each tile."""
    return Ring(buffers, make_barriers(buffers[0].shape[0]), first_barrier, 128 * readers + 32)


@gluon.jit
def slot_of(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(n).to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def await_full(ring: Ring, n: gl.tensor, when: gl.tensor = True) -> None:
    lap = (gl.to_tensor(n).to(gl.uint32) // ring.full.shape[0]).to(gl.int32)
    mbarrier.wait(ring.full.index(slot_of(ring, n)), lap & 1, pred=when)


@gluon.jit
def await_empty(ring: Ring, n: gl.tensor) -> None:
    meet(ring.empty + slot_of(ring, n), ring.threads, n >= ring.full.shape[0])


@gluon.jit
def release(ring: Ring, n: gl.tensor, when: gl.tensor = True) -> None:
    signal(ring.empty + slot_of(ring, n), ring.threads, when)
