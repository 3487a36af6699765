"""A computing warpgroup: one loop over all the key tiles of all its tasks.

Each turn of the loop starts two products on the matrix units: this tile's scores, and the last tile's share
of the output. It works out this tile's weights while the second runs. So a task's output is ready one turn
late, in the next task's first, and the matrix units never drain. The loop is one piece of code for every
kind of tile because two warpgroups' copies must fit in the instruction cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.hopper import rings, softmax
from attnd_kernels.backends.hopper.layouts import accumulator, as_operand, columns, heads_and_rows, scale_rows
from attnd_kernels.backends.hopper.ptx import copy_here
from attnd_kernels.backends.hopper.results import finish_rows, store_output
from attnd_kernels.backends.hopper.rings import Shared
from attnd_kernels.backends.hopper.scores import to_scores
from attnd_kernels.backends.hopper.tasks import await_task, read_task


@gluon.jit
def compute(bases: gl.tuple, shared: Shared, out_to: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if GROUP == C.groups - 1:
        _pass_turn(GROUP, C)
    # `tasks` and `tile` count from the program's start, `step` from the task's.
    tasks, tile, step = 0, 0, 0
    has_tile = _await_queries(bases, shared, tasks, GROUP, C)
    task = read_task(shared.tasks, tasks, bases, GROUP, C)
    state = softmax.begin(task, C)
    weights = softmax.no_weights(C)
    out = [gl.zeros([C.group_rows, width], gl.float32, accumulator(width)) for width in C.v_widths]
    factor = gl.zeros_like(state.maximum)
    adds, more = False, True

    # The first turn has no last tile and the last turn no tile of its own: their products are thrown away.
    while more:
        first, more = step == 0, has_tile
        rings.await_full(shared.k, tile, has_tile)
        _take_turn(GROUP, C)
        running_products = _start_products(shared, tasks * C.groups + GROUP, tile, C)
        rings.await_full(shared.v, tile - 1, tile > 0)
        running_out, operand = _start_output(weights, out, adds, shared, tile - 1, C)
        _pass_turn(GROUP, C)
        gl.thread_barrier()  # Triton wants one in the loop, and here it costs nothing

        if first & (tile > 0):
            factor = finish_rows(task, state, C)
            task = read_task(shared.tasks, tasks - (~has_tile).to(gl.int32), bases, GROUP, C)
            state = softmax.begin(task, C)
        last = step + 1 >= task.walk.steps
        products = warpgroup_mma_wait(len(out), deps=[running_products])
        rings.release(shared.k, tile, has_tile)
        if not C.short:
            rings.release(shared.q, tasks * C.groups + GROUP, has_tile & last)

        scores = to_scores(products, task, step, shared.bias, tile, has_tile, GROUP, C)
        weights, state, decay, moved = softmax.weigh(scores, state, first, task, C)
        out = warpgroup_mma_wait(0, deps=running_out + (operand,))[: len(out)]  # noqa: RUF005 (Triton has no `*`)
        rings.release(shared.v, tile - 1, tile > 0)
        weights = copy_here(weights)  # into the registers that the product has just finished with

        if moved:
            if not first:
                out = scale_rows(out, decay)
        if first & (tile > 0):
            ended = read_task(shared.tasks, tasks - 1, bases, GROUP, C)
            store_output(ended, scale_rows(out, factor), shared.out, out_to, GROUP, C)
        adds, tile, step = ~first, tile + 1, step + 1
        if last & has_tile:
            tasks, step = tasks + 1, 0
            has_tile = _await_queries(bases, shared, tasks, GROUP, C)

    if C.staged:
        tma.store_wait(0)
    if GROUP == 0:
        _take_turn(GROUP, C)


@gluon.jit
def _start_products(shared: Shared, query_tile: gl.tensor, tile: gl.tensor, C: gl.constexpr) -> gl.tensor:
    products = gl.zeros([C.group_rows, C.keys], gl.float32, accumulator(C.keys))
    for piece in gl.static_range(len(C.qk_widths)):
        q = shared.q.buffers[piece].index(rings.slot_of(shared.q, query_tile))
        k = shared.k.buffers[piece].index(rings.slot_of(shared.k, tile))
        products = warpgroup_mma(q, k.permute((1, 0)), products, use_acc=piece > 0, is_async=True)
    return products


@gluon.jit
def _start_output(weights: gl.tensor, out: gl.tuple, adds: gl.tensor, shared: Shared, tile: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Adds the tile's share to `out`, or replaces `out` with it. Also returns the registers that it reads."""
    running = ()
    for piece in gl.static_range(len(out)):
        operand = as_operand(weights, C.element, C.v_widths[piece])
        v = shared.v.buffers[piece].index(rings.slot_of(shared.v, tile))
        running += (warpgroup_mma(operand, v, out[piece], use_acc=adds, is_async=True),)
    return running, operand


@gluon.jit
def _await_queries(bases: gl.tuple, shared: Shared, tasks: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Whether there is such a task. If so, its queries are now in shared memory."""
    exists = await_task(shared.tasks, tasks)
    if not C.short:
        rings.await_full(shared.q, tasks * C.groups + GROUP, exists)
    elif exists:  # the copy engine cannot interleave heads, so the warpgroup gathers its own rows
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
        work = read_task(shared.tasks, tasks, bases, GROUP, C).work
        head, row = heads_and_rows(work, layout, C)
        gl.thread_barrier()
        for piece in gl.static_range(len(C.qk_widths)):
            column = columns(C.qk_widths[piece], layout) + piece * C.qk_widths[0]
            inside = wk.is_live(work, row)[:, None] & sc.within(work, table.HEAD_DIM, column)
            q = gl.load(sc.tile_pointers(work, table.Q, head, row, column, C.element), mask=inside, other=0.0)
            shared.q.buffers[piece].index(GROUP).store(q)
        fence_async_shared()
        gl.thread_barrier()
    return exists


@gluon.jit
def _take_turn(GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if C.turns:
        rings.meet(C.barriers[4] + GROUP, 256, True)


@gluon.jit
def _pass_turn(GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if C.turns:
        rings.signal(C.barriers[4] + 1 - GROUP, 256, True)
