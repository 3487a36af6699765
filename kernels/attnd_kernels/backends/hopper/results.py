"""The end of a task: its output leaves the registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.backends.hopper import softmax
from attnd_kernels.backends.hopper.copy_engine import find_rows, store_rows
from attnd_kernels.backends.hopper.task import Task, accumulator, columns, heads_and_rows


@gluon.jit
def scale_rows(pieces: gl.tuple, factor: gl.tensor) -> gl.tuple:
    return [
        piece * gl.convert_layout(factor, gl.SliceLayout(1, piece.type.layout), assert_trivial=True)[:, None]
        for piece in pieces
    ]


@gluon.jit
def store_results(
    task: Task,
    out: gl.tuple,
    maximum: gl.tensor,
    sums: gl.tensor,
    buffers: gl.tuple,
    out_to: gl.tuple,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    work = task.work
    head, row = heads_and_rows(work, accumulator(C.keys), C)
    live = wk.is_live(work, row)
    highest, total, correction = softmax.conclude(maximum, sums, task, C)
    if gl.load(work.sequence + table.SPLITS) > 1 if C.short else False:
        sc.store_stats(work, head, row, highest, total, live)
        _store_directly(work, table.PARTIAL, scale_rows(out, correction), gl.float32, C)
    else:
        pieces = scale_rows(out, correction * sc.finish(work, head, row, highest, total, live))
        if C.staged:
            _store_staged(work, pieces, buffers, out_to, GROUP, C)
        else:
            _store_directly(work, table.OUT, pieces, C.element, C)


@gluon.jit
def _store_staged(
    work: Work, pieces: gl.tuple, buffers: gl.tuple, out_to: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    tma.store_wait(0)  # the last task's output has left the buffers
    gl.thread_barrier()
    for piece in gl.static_range(len(pieces)):
        buffers[piece].index(GROUP).store(pieces[piece].to(C.element))
    fence_async_shared()
    gl.thread_barrier()
    address, stride = find_rows(work, table.OUT, work.head, work.row)
    store_rows(out_to, buffers, GROUP, address, stride, gl.load(work.sequence + table.SQ) - work.row)


@gluon.jit
def _store_directly(work: Work, operand: gl.constexpr, pieces: gl.tuple, dtype: gl.constexpr, C: gl.constexpr) -> None:
    for piece in gl.static_range(len(pieces)):
        head, row = heads_and_rows(work, accumulator(C.v_widths[piece]), C)
        column = columns(C.v_widths[piece], accumulator(C.v_widths[piece])) + piece * C.v_widths[0]
        inside = wk.is_live(work, row)[:, None] & sc.within(work, table.V_HEAD_DIM, column)
        gl.store(sc.tile_pointers(work, operand, head, row, column, dtype), pieces[piece].to(dtype), mask=inside)
