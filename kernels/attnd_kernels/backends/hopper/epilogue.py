"""The epilogue: it normalises a work tile's output and stores it, with `lse` or a split's statistics."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table, triton_compat
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.backends.hopper import softmax
from attnd_kernels.backends.hopper.layouts import accumulator, columns, halves, heads_and_rows
from attnd_kernels.backends.hopper.tile_scheduler import OutputRows, WorkTile
from attnd_kernels.backends.hopper.tma import store_rows


@gluon.jit
def finish_rows(work_tile: WorkTile, state: softmax.SoftmaxState, C: gl.constexpr) -> gl.tensor:
    """The part of the epilogue that need not wait for the last PV.

    It stores `lse`, or a split's maximum and sum, and returns what each row of the output is multiplied by.
    """
    work = work_tile.work
    head, row = heads_and_rows(work, accumulator(C.keys), C)
    row_max, row_sum, normaliser = softmax.finalize(state, work_tile, C)
    if wk.is_split(work) if C.split_kv else False:
        sc.store_stats(work, head, row, row_max, row_sum, wk.is_live(work, row))
    else:
        epilogue_args = sc.read_epilogue_args(work, head) if C.pack_gqa else work_tile.epilogue_args
        normaliser *= sc.finalize_softmax(work, epilogue_args, head, row, row_max, row_sum)
    return normaliser


@gluon.jit
def store_output(
    work_tile: WorkTile,
    pieces: gl.tuple,
    buffers: gl.tuple,
    out_desc: gl.tuple,
    consumer: gl.tensor,
    C: gl.constexpr,
) -> None:
    if C.store_passes == 1:
        _store_with_tma(work_tile.out, pieces, 0, buffers, out_desc, consumer, C)
    elif C.store_passes == 2:
        left, right = halves(pieces[0])
        _store_with_tma(work_tile.out, (left,), 0, buffers, out_desc, consumer, C)
        _store_with_tma(work_tile.out, (right,), left.shape[1], buffers, out_desc, consumer, C)
    elif wk.is_split(work_tile.work) if C.split_kv else False:
        _store_directly(work_tile.work, table.PARTIAL, pieces, gl.float32, C)
    else:
        _store_directly(work_tile.work, table.OUT, pieces, C.element, C)


@gluon.jit
def _store_with_tma(
    out: OutputRows,
    pieces: gl.tuple,
    column: gl.constexpr,
    buffers: gl.tuple,
    out_desc: gl.tuple,
    consumer: gl.tensor,
    C: gl.constexpr,
) -> None:
    tma.store_wait(0)  # the previous store has left the buffers
    triton_compat.barrier()
    for piece in gl.static_range(len(pieces)):
        buffers[piece].index(consumer).store(pieces[piece].to(C.element))
    fence_async_shared()
    triton_compat.barrier()
    store_rows(out_desc, buffers, consumer, out.address, out.stride, out.rows, column)


@gluon.jit
def _store_directly(
    work: Work, operand: gl.constexpr, pieces: gl.tuple, dtype: gl.constexpr, C: gl.constexpr
) -> None:
    for piece in gl.static_range(len(pieces)):
        head, row = heads_and_rows(work, accumulator(C.v_widths[piece]), C)
        column = columns(C.v_widths[piece], accumulator(C.v_widths[piece])) + piece * C.v_widths[0]
        inside = wk.is_live(work, row)[:, None] & sc.within(work, table.V_HEAD_DIM, column)
        gl.store(
            sc.tile_pointers(work, operand, head, row, column, dtype), pieces[piece].to(dtype), mask=inside
        )
