"""The end of a task: its output leaves the registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.backends.hopper import softmax
from attnd_kernels.backends.hopper.copy_engine import store_rows
from attnd_kernels.backends.hopper.layouts import accumulator, columns, heads_and_rows
from attnd_kernels.backends.hopper.tasks import Task


@gluon.jit
def finish_rows(task: Task, state: softmax.Softmax, C: gl.constexpr) -> gl.tensor:
    """All that does not need the output: stores `lse` or a split's sums, and returns each row's factor."""
    work = task.work
    head, row = heads_and_rows(work, accumulator(C.keys), C)
    highest, total, factor = softmax.conclude(state, task, C)
    if _is_split(work) if C.short else False:
        sc.store_stats(work, head, row, highest, total, wk.is_live(work, row))
    else:
        ending = sc.read_ending(work, head) if C.short else task.ending
        factor *= sc.finish(work, ending, head, row, highest, total)
    return factor


@gluon.jit
def store_output(
    task: Task, pieces: gl.tuple, buffers: gl.tuple, out_to: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    if C.staged:
        tma.store_wait(0)  # the last task's output has left the buffers
        gl.thread_barrier()
        for piece in gl.static_range(len(pieces)):
            buffers[piece].index(GROUP).store(pieces[piece].to(C.element))
        fence_async_shared()
        gl.thread_barrier()
        store_rows(out_to, buffers, GROUP, task.out[0], task.out[1], task.out[2])
    elif _is_split(task.work) if C.short else False:
        _store_directly(task.work, table.PARTIAL, pieces, gl.float32, C)
    else:
        _store_directly(task.work, table.OUT, pieces, C.element, C)


@gluon.jit
def _is_split(work: Work) -> gl.tensor:
    return gl.load(work.sequence + table.SPLITS) > 1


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
