"""A computing warpgroup: an online softmax over one long stream of key tiles.

Each step starts two products on the matrix units, the next tile's scores and this tile's output, and
works out the next tile's weights while the second runs. The stream does not drain between tasks: the
step that ends one task starts the next.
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
from attnd_kernels.backends.hopper.results import finish_rows, store_output
from attnd_kernels.backends.hopper.rings import Shared
from attnd_kernels.backends.hopper.layouts import accumulator, columns, heads_and_rows, scale_rows
from attnd_kernels.backends.hopper.tasks import Task, await_task, read_task


class Pending(NamedTuple):
    """A tile whose scores are done, and whose values are still to be added."""

    weights: gl.tensor  # ready for the matrix units; in the early schedule, still their logarithms
    sums: gl.tensor  # of the weights; unused in the early schedule
    decay: gl.tensor  # for all that came before it
    maximum: gl.tensor


class Running(NamedTuple):
    """What the matrix units are working on."""

    products: gl.tensor
    out: gl.tuple
    weights: gl.tensor  # they read these registers, which must outlive the product


@gluon.jit
def compute(bases: gl.tuple, shared: Shared, out_to: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if GROUP == C.groups - 1:
        _pass_turn(GROUP, C)
    # `tasks` numbers the present task and `tile` the pending tile, both from the program's start.
    tasks, tile = 0, 0
    more = await_task(shared.tasks, tasks)
    _fetch_queries(bases, shared, tasks, GROUP, C)
    task = read_task(shared.tasks, tasks, bases, GROUP, C)
    rings.await_full(shared.k, tile)
    products = warpgroup_mma_wait(0, deps=[_start_products(shared, tasks, tile, GROUP, C)])
    pending = _narrow(_weigh(products, softmax.no_maximum(task, C), task, 0, shared, tasks, tile, GROUP, C), C)

    while more:
        task = read_task(shared.tasks, tasks, bases, GROUP, C)
        out = [gl.zeros([C.group_rows, width], gl.float32, accumulator(width)) for width in C.v_widths]
        sums = gl.zeros_like(pending.sums)
        for step in range(1, task.walk.steps):
            running, sums = _start_step(pending, out, sums, shared, tasks, tile, GROUP, C)
            pending, out = _end_step(running, pending.maximum, task, step, shared, tasks, tile, GROUP, C)
            if not (C.x & 1):
                out = scale_rows(out, pending.decay)
            tile += 1
        if C.q_slots > 1:
            rings.release(shared.q[GROUP], tasks)

        more = await_task(shared.tasks, tasks + 1)
        if more:
            _fetch_queries(bases, shared, tasks + 1, GROUP, C)
            running, sums = _start_step(pending, out, sums, shared, tasks + 1, tile, GROUP, C)
            factor = _here(finish_rows(task, pending.maximum, sums, C))
            following = read_task(shared.tasks, tasks + 1, bases, GROUP, C)
            fresh = softmax.no_maximum(following, C)
            pending, out = _end_step(running, fresh, following, 0, shared, tasks + 1, tile, GROUP, C)
        else:
            rings.await_full(shared.v, tile)
            weights, running_out, sums = _start_output(pending, out, sums, shared, tile, C)
            factor = finish_rows(task, pending.maximum, sums, C)
            out = _await_output(running_out, weights)
        ended = read_task(shared.tasks, tasks, bases, GROUP, C)  # again, rather than hold it in registers
        store_output(ended, scale_rows(out, factor), shared.out, out_to, GROUP, C)
        rings.release(shared.tasks, tasks)
        tasks += 1
        tile += 1

    if C.staged:
        tma.store_wait(0)
    if GROUP == 0:
        _take_turn(GROUP, C)


@gluon.jit
def _start_step(
    pending: Pending,
    out: gl.tuple,
    sums: gl.tensor,
    shared: Shared,
    tasks: gl.tensor,
    tile: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Starts the next tile's products, and adds the pending tile to `out` and `sums`."""
    rings.await_full(shared.k, tile + 1)
    if C.x & 2:
        rings.await_full(shared.v, tile)
    _take_turn(GROUP, C)
    products = _start_products(shared, tasks, tile + 1, GROUP, C)
    if C.x & 4:
        _pass_turn(GROUP, C)
    if not (C.x & 2):
        rings.await_full(shared.v, tile)
    weights, running_out, sums = _start_output(pending, out, sums, shared, tile, C)
    if not (C.x & 4):
        _pass_turn(GROUP, C)
    return Running(products, running_out, weights), sums


@gluon.jit
def _end_step(
    running: Running,
    maximum: gl.tensor,
    task: Task,
    step: gl.tensor,
    shared: Shared,
    tasks: gl.tensor,
    tile: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Makes the task's given step the pending one, and returns it with the output so far."""
    products = warpgroup_mma_wait(len(running.out), deps=[running.products])
    following = _weigh(products, maximum, task, step, shared, tasks, tile + 1, GROUP, C)
    rings.await_full(shared.v, tile)  # long true: its branch keeps ptxas from waiting for `out` any sooner
    out = _await_output(running.out, running.weights)
    rings.release(shared.v, tile)
    return _narrow(following, C), out


@gluon.jit
def _start_products(shared: Shared, tasks: gl.tensor, tile: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    queries = shared.q[GROUP]
    products = gl.zeros([C.group_rows, C.keys], gl.float32, accumulator(C.keys))
    for piece in gl.static_range(len(C.qk_widths)):
        q = queries.buffers[piece].index(rings.slot_of(queries, tasks))
        k = shared.k.buffers[piece].index(rings.slot_of(shared.k, tile))
        products = warpgroup_mma(q, k.permute((1, 0)), products, use_acc=piece > 0, is_async=True)
    return products


@gluon.jit
def _weigh(
    products: gl.tensor,
    maximum: gl.tensor,
    task: Task,
    step: gl.tensor,
    shared: Shared,
    tasks: gl.tensor,
    tile: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> Pending:
    rings.release(shared.k, tile)
    if C.q_slots == 1 and not C.short:  # the next task's queries are waiting for this very slot
        rings.release(shared.q[GROUP], tasks, step + 1 >= task.walk.steps)
    scores = softmax.to_scores(products, task, step, shared.bias[GROUP] if C.dense else (), tile, C)
    weights, decay, maximum = softmax.to_exponents(scores, maximum, task, C)
    if C.early:
        weights = _here(weights)
        sums = gl.zeros_like(softmax.thread_sums(weights))
    else:
        weights = gl.exp2(weights)
        sums = _here(softmax.thread_sums(weights))
    return Pending(weights, sums, decay, maximum)


@gluon.jit
def _here(value: gl.tensor) -> gl.tensor:
    """Keeps LLVM from moving work on a value across this point, out of the wait that it is meant to fill."""
    return gl.inline_asm_elementwise("", "=f,0", [value], gl.float32, False, 1)


@gluon.jit
def _narrow(pending: Pending, C: gl.constexpr) -> Pending:
    """Apart from `_weigh`, as the narrow weights reuse the registers that the running product reads."""
    weights = pending.weights if C.early else _as_operand(pending.weights, C.v_widths[0], C)
    return Pending(weights, pending.sums, pending.decay, pending.maximum)


@gluon.jit
def _as_operand(weights: gl.tensor, width: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(C.element), gl.DotOperandLayout(0, accumulator(width), 2), assert_trivial=True)


@gluon.jit
def _start_output(
    pending: Pending, out: gl.tuple, sums: gl.tensor, shared: Shared, tile: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    weights, new_sums = pending.weights, pending.sums
    if C.early:
        weights = gl.exp2(_here(weights))
        new_sums = _here(softmax.thread_sums(weights))
    sums = softmax.accumulate(sums, pending.decay, new_sums)
    if C.x & 1:
        out = scale_rows(out, pending.decay)
    operands = [_as_operand(weights, width, C) for width in C.v_widths]
    running = ()
    for piece in gl.static_range(len(out)):
        v = shared.v.buffers[piece].index(rings.slot_of(shared.v, tile))
        running += (warpgroup_mma(operands[piece], v, out[piece], is_async=True),)
    return operands[0], running, sums


@gluon.jit
def _await_output(running: gl.tuple, weights: gl.tensor) -> gl.tuple:
    return warpgroup_mma_wait(0, deps=running + (weights,))[: len(running)]  # noqa: RUF005 (Triton has no `*`)


@gluon.jit
def _fetch_queries(bases: gl.tuple, shared: Shared, tasks: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    queries = shared.q[GROUP]
    if C.short:  # the copy engine cannot interleave heads, so the warpgroup gathers its own rows
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
        work = read_task(shared.tasks, tasks, bases, GROUP, C).work
        head, row = heads_and_rows(work, layout, C)
        gl.thread_barrier()
        for piece in gl.static_range(len(C.qk_widths)):
            column = columns(C.qk_widths[piece], layout) + piece * C.qk_widths[0]
            inside = wk.is_live(work, row)[:, None] & sc.within(work, table.HEAD_DIM, column)
            q = gl.load(sc.tile_pointers(work, table.Q, head, row, column, C.element), mask=inside, other=0.0)
            queries.buffers[piece].index(0).store(q)
        fence_async_shared()
        gl.thread_barrier()
    else:
        rings.await_full(queries, tasks)


@gluon.constexpr_function
def _turn_barrier(action: str, group: int) -> str:
    """Triton names its own barriers from 0, one for each partition and two more."""
    return f"bar.{action} {12 + group}, 256; mov.u32 $0, 0;"


@gluon.jit
def _take_turn(GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if C.turns:
        gl.inline_asm_elementwise(_turn_barrier("sync", GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def _pass_turn(GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if C.turns:
        gl.inline_asm_elementwise(_turn_barrier("arrive", (GROUP + 1) % C.groups), "=r", [], gl.int32, False, 1)
