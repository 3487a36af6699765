"""Multi-stage pipelines in shared memory, through which a producer warp hands tiles to the consumers.

Both sides count the tiles that have passed. Tile `n` uses stage `n % stages`, in phase `n // stages % 2`. TMA
reports a stage full through an mbarrier. Consumers report it empty through one of the SM's 16 named barriers:
Triton would synchronise a warpgroup's warps before each arrival at an mbarrier, whereas `bar.arrive` makes no
warp wait.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnd_kernels.backends.hopper.ptx import barrier_arrive, barrier_sync


class Pipeline(NamedTuple):
    buffers: gl.tuple  # `[stages, rows, width]` for each piece of the head size
    full: gl.shared_memory_descriptor  # an mbarrier for each stage
    empty: gl.tensor  # the id of the first stage's named barrier
    threads: gl.tensor  # how many arrive at a named barrier: the consumers and one producer warp


class SharedStorage(NamedTuple):
    """A program's shared memory. What its configuration does not use is an empty tuple."""

    work_tiles: Pipeline
    fetch_next: gl.shared_memory_descriptor  # an mbarrier that tells the tile scheduler to claim a work tile
    q: Pipeline  # each work tile takes one stage for each consumer
    k: Pipeline
    v: Pipeline
    bias: Pipeline | tuple[()]  # each stage has a buffer for each consumer
    out: gl.tuple  # the epilogue's buffers, `[consumers, rows, width]` for each piece


@gluon.jit
def tile_buffers(dtype: gl.constexpr, stages: gl.constexpr, rows: gl.constexpr, widths: gl.tuple) -> gl.tuple:
    return [
        gl.allocate_shared_memory(
            dtype, [stages, rows, width], gl.NVMMASharedLayout.get_default_for([rows, width], dtype)
        )
        for width in widths
    ]


@gluon.jit
def make_barriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    """Make only those that some warp uses. Triton gives an unused one's memory to a tile, but the GPU may
    write the mbarrier's state there late, over the tile. As 16-bit floats, that state is NaN.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit
def tile_pipeline(buffers: gl.tuple, first_barrier: gl.constexpr, consumers: gl.tensor) -> Pipeline:
    """`consumers` is how many warpgroups read each tile."""
    return Pipeline(buffers, make_barriers(buffers[0].shape[0]), first_barrier, 128 * consumers + 32)


@gluon.jit
def stage_of(pipe: Pipeline, n: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(n).to(gl.uint32) % pipe.full.shape[0]).to(gl.int32)


@gluon.jit
def consumer_wait(pipe: Pipeline, n: gl.tensor, when: gl.tensor = True) -> None:
    """Waits until the producer has filled tile `n`'s stage."""
    passes = (gl.to_tensor(n).to(gl.uint32) // pipe.full.shape[0]).to(gl.int32)
    mbarrier.wait(pipe.full.index(stage_of(pipe, n)), passes & 1, pred=when)


@gluon.jit
def producer_acquire(pipe: Pipeline, n: gl.tensor) -> None:
    """Waits until the consumers have released the tile that was last in tile `n`'s stage."""
    barrier_sync(pipe.empty + stage_of(pipe, n), pipe.threads, n >= pipe.full.shape[0])


@gluon.jit
def consumer_release(pipe: Pipeline, n: gl.tensor, when: gl.tensor = True) -> None:
    barrier_arrive(pipe.empty + stage_of(pipe, n), pipe.threads, when)
