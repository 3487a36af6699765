"""Register layouts of a warpgroup's tiles, and conversions between them that move no data."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work


@gluon.constexpr_function
def accumulator(width: int) -> gl.NVMMADistributedLayout:
    """The `wgmma` accumulator's layout. A thread holds two rows and 2 of every 8 columns; the three other
    threads of its quad hold the rest.
    """
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def heads_and_rows(work: Work, layout: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """The query head and the row index of each row of a tile. Without packed GQA, the head is a scalar."""
    return wk.locate(work, gl.arange(0, C.consumer_rows, gl.SliceLayout(1, layout)), C.pack_gqa)


@gluon.jit
def columns(width: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def scale_rows(pieces: gl.tuple, factor: gl.tensor) -> gl.tuple:
    return [piece * as_column(factor, piece) for piece in pieces]


@gluon.jit
def by_thread(tile: gl.tensor) -> gl.tensor:
    """An accumulator as `[rows, columns / 8, 4 threads, 2]`. Only the third axis crosses a quad's threads."""
    return gl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 4, 2))


@gluon.jit
def thread_sums(tile: gl.tensor) -> gl.tensor:
    """Each thread's partial sum of each row, as `[rows, 4 threads]`. It needs no shuffle."""
    return gl.sum(gl.sum(by_thread(tile), 1), 2)


@gluon.jit
def halves(tile: gl.tensor) -> gl.tuple:
    """The left and the right half of an accumulator's columns."""
    width: gl.constexpr = tile.shape[1] // 2
    sides = gl.split(gl.reshape(tile, (tile.shape[0], 2, width)).permute(0, 2, 1))
    return [gl.convert_layout(side, accumulator(width), assert_trivial=True) for side in sides]


@gluon.jit
def as_column(rows: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A value for each row, as a column that broadcasts against the tile."""
    return gl.convert_layout(rows, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def pack_pairs(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Converts an accumulator to 16 bits, two to a register. Loose halves are repacked at each branch."""
    low, high = gl.split(gl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    narrow: gl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(narrow, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def as_operand(pairs: gl.tensor, dtype: gl.constexpr, width: gl.constexpr) -> gl.tensor:
    """Packed pairs as the register operand A of a `wgmma` of this width. No register moves."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(dtype, bitcast=True)
    tile = gl.reshape(halves, (pairs.shape[0], 2 * pairs.shape[1]))
    return gl.convert_layout(tile, gl.DotOperandLayout(0, accumulator(width), 2), assert_trivial=True)
