"""How a warpgroup's registers hold a tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work


@gluon.constexpr_function
def accumulator(width: int) -> gl.NVMMADistributedLayout:
    """A thread holds two rows. Of each 8 columns it holds 2, and three neighbours hold the rest."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def heads_and_rows(work: Work, layout: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """For each row of a tile in this layout. Unless heads are packed, the head is a scalar."""
    return wk.locate(work, gl.arange(0, C.group_rows, gl.SliceLayout(1, layout)), C.short)


@gluon.jit
def columns(width: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def scale_rows(pieces: gl.tuple, factor: gl.tensor) -> gl.tuple:
    return [
        piece * gl.convert_layout(factor, gl.SliceLayout(1, piece.type.layout), assert_trivial=True)[:, None]
        for piece in pieces
    ]
