"""A computing warpgroup: an online softmax over all the key tiles of all its tasks.

Each turn starts two products on the matrix units: this tile's scores, and the last tile's share of the
output. It works out this tile's weights while the second runs. So a task's output is ready one turn late,
in the next task's first, and the matrix units never drain.

There are two kinds of turn, and no more, because both warpgroups' code must fit in the instruction cache.
One takes any tile. The other takes only quiet ones, and has no branch but its loop's.
"""

from typing import NamedTuple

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
from attnd_kernels.backends.hopper.layouts import (
    accumulator,
    as_operand,
    columns,
    heads_and_rows,
    pack_pairs,
    scale_rows,
)
from attnd_kernels.backends.hopper.ptx import copy_here, meet, signal, signal_at_once
from attnd_kernels.backends.hopper.results import finish_rows, store_output
from attnd_kernels.backends.hopper.rings import Shared
from attnd_kernels.backends.hopper.scores import fetch_bias, hide, on_edge, to_scores
from attnd_kernels.backends.hopper.tasks import Task, await_task, key_tile, read_task


class Place(NamedTuple):
    tasks: gl.tensor  # before this one, in this program
    tile: gl.tensor  # likewise
    step: gl.tensor  # the tiles before this one, in this task


class Running(NamedTuple):
    """What the matrix units are working on."""

    products: gl.tensor
    out: gl.tuple
    operand: gl.tensor  # they read these registers, which must outlive the product


@gluon.jit
def compute(bases: gl.tuple, shared: Shared, out_to: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if C.groups == GROUP + 1:
        _pass_turn(GROUP, C)
    at = Place(0, 0, 0)
    has_tile, more = _await_queries(bases, shared, at.tasks, GROUP, C), True
    task = read_task(shared.tasks, at.tasks, bases, GROUP, C)
    state, weights = softmax.begin(task, C), softmax.no_weights(C)
    out = [gl.zeros([C.group_rows, width], gl.float32, accumulator(width)) for width in C.v_widths]
    factor, opens = gl.zeros_like(state.maximum), True
    rings.await_full(shared.k, at.tile)

    # The first turn has no last tile and the last turn no tile of its own: those products are thrown away.
    while more:
        first, more = at.step == 0, has_tile
        running = _start_turn(weights, out, opens, shared, at, GROUP, C)
        if first & (at.tasks > 0):
            factor = finish_rows(task, state, C)
            task = read_task(shared.tasks, at.tasks - (~has_tile).to(gl.int32), bases, GROUP, C)
            state = softmax.begin(task, C)
        key, mixed = key_tile(task, at.step, C)
        scores = hide(_await_scores(running, task, key, shared, at, has_tile, GROUP, C), task, key, mixed, C)
        exponentials, state, decay = softmax.weigh_with_care(scores, state, task, C)
        out = _end_turn(running, shared, at)
        weights, opens = pack_pairs(exponentials, C.element), first
        if not first:
            out = scale_rows(out, decay)
        elif at.tasks > 0:
            ended = read_task(shared.tasks, at.tasks - 1, bases, GROUP, C)
            store_output(ended, scale_rows(out, factor), shared.out, out_to, GROUP, C)

        at = Place(at.tasks, at.tile + 1, at.step + 1)
        if has_tile:
            weights, out, opens, state, at = _quiet_turns(
                weights, out, opens, state, task, shared, at, GROUP, C
            )
            if at.step >= task.walk.steps:
                if C.q_slots > 1:
                    rings.release(shared.q, at.tasks * C.groups + GROUP)
                at = Place(at.tasks + 1, at.tile, 0)
                has_tile = _await_queries(bases, shared, at.tasks, GROUP, C)

    if C.staged:
        tma.store_wait(0)
    if GROUP == 0:
        _take_turn(GROUP, C)


@gluon.jit
def _quiet_turns(
    weights: gl.tensor,
    out: gl.tuple,
    opens: gl.tensor,
    state: softmax.Softmax,
    task: Task,
    shared: Shared,
    at: Place,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Takes tiles for as long as they are quiet. A warp whose hope fails leaves the inner loop by itself."""
    key, quiet = _look_ahead(task, at.step, C)
    while quiet:
        scores, sums, failed = _no_products(C), gl.zeros_like(state.sums), False
        going = quiet
        while going:
            running = _start_turn(weights, out, opens, shared, at, GROUP, C)
            scores = _await_scores(running, task, key, shared, at, True, GROUP, C)
            state = softmax.with_sums(state, sums)
            key, quiet = _look_ahead(task, at.step + 1, C)
            weights, sums, failed = softmax.weigh_in_hope(scores, state, C)
            out = _end_turn(running, shared, at)
            weights, opens = (
                copy_here(weights),
                False,
            )  # into the registers that the product has finished with
            at, going = Place(at.tasks, at.tile + 1, at.step + 1), quiet & ~failed
        if failed:
            exponentials, state, decay = softmax.weigh_with_care(scores, state, task, C)
            weights, out = pack_pairs(exponentials, C.element), scale_rows(out, decay)
        else:
            state = softmax.with_sums(state, sums)
    return weights, out, opens, state, at


@gluon.jit
def _no_products(C: gl.constexpr) -> gl.tensor:
    return gl.zeros([C.group_rows, C.keys], gl.float32, accumulator(C.keys))


@gluon.jit
def _look_ahead(task: Task, step: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """A step's first key, and whether it is quiet: the step exists, and nothing in its tile is hidden."""
    key, mixed = key_tile(task, gl.minimum(step, task.walk.steps - 1) if C.masked else step, C)
    quiet = (step < task.walk.steps) & ~on_edge(task, key, C) & ~mixed
    if C.bias == table.ALIBI:  # right of the diagonal, each tile is higher than the last
        quiet &= key <= wk.locate(task.work, 0, C.short)[1] + task.shift - C.keys
    return key, quiet


@gluon.jit
def _start_turn(
    weights: gl.tensor,
    out: gl.tuple,
    opens: gl.tensor,
    shared: Shared,
    at: Place,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> Running:
    """`opens` says that the weights are their task's first: their product then replaces `out`."""
    _take_turn(GROUP, C)
    products = _start_products(shared, at.tasks * C.groups + GROUP, at.tile, C)
    rings.await_full(shared.v, at.tile)
    running = out[:0]
    for piece in gl.static_range(len(out)):
        operand = as_operand(weights, C.element, C.v_widths[piece])
        v = shared.v.buffers[piece].index(rings.slot_of(shared.v, at.tile))
        running += (warpgroup_mma(operand, v, out[piece], use_acc=~opens, is_async=True),)
    _pass_turn(GROUP, C)
    gl.thread_barrier()  # Triton wants one in each loop, and here it costs nothing
    return Running(products, running, operand)


@gluon.jit
def _await_scores(
    running: Running,
    task: Task,
    key: gl.tensor,
    shared: Shared,
    at: Place,
    has_tile: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    bias = fetch_bias(shared.bias, at.tile, has_tile, GROUP, C)
    products = warpgroup_mma_wait(len(running.out), deps=[running.products])
    if C.q_slots == 1 and not C.short:  # the next task's queries are waiting for this very slot
        rings.release(shared.q, GROUP, (at.step + 1 >= task.walk.steps) & has_tile)
    if C.k_slots == 2:  # the next load has no time to spare
        signal_at_once(shared.k.empty + rings.slot_of(shared.k, at.tile), shared.k.threads, task.walk.steps)
    else:
        rings.release(shared.k, at.tile)
    return to_scores(products, task, key, bias, C)


@gluon.jit
def _end_turn(running: Running, shared: Shared, at: Place) -> gl.tuple:
    rings.await_full(shared.k, at.tile + 1)  # its branch also keeps ptxas from waiting for `out` any sooner
    out = warpgroup_mma_wait(0, deps=running.out + (running.operand,))  # noqa: RUF005 (Triton has no `*`)
    rings.release(shared.v, at.tile)
    return out[: len(running.out)]


@gluon.jit
def _start_products(shared: Shared, query_tile: gl.tensor, tile: gl.tensor, C: gl.constexpr) -> gl.tensor:
    products = _no_products(C)
    for piece in gl.static_range(len(C.qk_widths)):
        q = shared.q.buffers[piece].index(rings.slot_of(shared.q, query_tile))
        k = shared.k.buffers[piece].index(rings.slot_of(shared.k, tile))
        products = warpgroup_mma(q, k.permute((1, 0)), products, use_acc=piece > 0, is_async=True)
    return products


@gluon.jit
def _await_queries(
    bases: gl.tuple, shared: Shared, tasks: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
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
        meet(C.barriers[4] + GROUP, 256, True)


@gluon.jit
def _pass_turn(GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if C.turns:
        signal(C.barriers[4] + 1 - GROUP, 256, True)
