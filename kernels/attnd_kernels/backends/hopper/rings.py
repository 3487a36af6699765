"""Rings of slots in shared memory, through which one warp hands tiles to others.

Both sides count the tiles that have passed. Tile `n` uses slot `n % slots`, and a barrier's phase is
the parity of the lap.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    full: gl.shared_memory_descriptor  # a barrier for each slot
    empty: gl.shared_memory_descriptor
    buffers: gl.tuple  # one for each piece of a tile's width, with the slots on its first axis


class Shared(NamedTuple):
    """A program's shared memory. What its configuration does not use is an empty tuple."""

    tasks: Ring
    wanted: gl.shared_memory_descriptor  # a barrier: it is time to claim another task
    q: gl.tuple  # a ring for each warpgroup
    k: Ring
    v: Ring
    bias: gl.tuple  # a ring for each warpgroup
    out: gl.tuple  # buffers with a slot for each warpgroup


@gluon.jit
def tile_buffers(dtype: gl.constexpr, slots: gl.constexpr, rows: gl.constexpr, widths: gl.tuple) -> gl.tuple:
    return [
        gl.allocate_shared_memory(dtype, [slots, rows, width], gl.NVMMASharedLayout.get_default_for([rows, width], dtype))
        for width in widths
    ]


@gluon.jit
def make_ring(buffers: gl.tuple, slots: gl.constexpr, readers: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [slots, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [slots, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(slots):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=readers)
    return Ring(full, empty, buffers)


@gluon.jit
def tile_ring(dtype: gl.constexpr, slots: gl.constexpr, rows: gl.constexpr, widths: gl.tuple, readers: gl.constexpr) -> Ring:
    return make_ring(tile_buffers(dtype, slots, rows, widths), slots, readers)


@gluon.jit
def slot_of(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap_of(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def await_empty(ring: Ring, n: gl.tensor) -> gl.shared_memory_descriptor:
    """Waits for room for tile `n`, and returns the barrier that will say it is there."""
    mbarrier.wait(ring.empty.index(slot_of(ring, n)), _lap_of(ring, n) ^ 1)
    return ring.full.index(slot_of(ring, n))


@gluon.jit
def await_full(ring: Ring, n: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring, n)), _lap_of(ring, n))


@gluon.jit
def release(ring: Ring, n: gl.tensor, when: gl.tensor = True) -> None:
    mbarrier.arrive(ring.empty.index(slot_of(ring, n)), pred=when)
