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
from attnd_kernels.backends.hopper.results import scale_rows, store_results
from attnd_kernels.backends.hopper.rings import Shared
from attnd_kernels.backends.hopper.task import Task, accumulator, columns, heads_and_rows, open_task


class Pending(NamedTuple):
    """A tile whose scores are done, and whose values are still to be added."""

    weights: gl.tensor  # ready for the matrix units; in the early schedule, still their logarithms
    sums: gl.tensor  # of the weights; unused in the early schedule
    decay: gl.tensor  # for all that came before it
    maximum: gl.tensor


@gluon.jit
def compute(plan: gl.tuple, shared: Shared, out_to: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if GROUP == C.groups - 1:
        _pass_turn(GROUP, C)
    # `tasks` numbers the present task and `tile` the pending tile, both from the program's start.
    tasks, tile, more = 0, 0, True
    task = open_task(plan, gl.program_id(0), GROUP, C)
    _fetch_queries(task, shared, tasks, GROUP, C)
    rings.await_full(shared.k, tile)
    products = warpgroup_mma_wait(0, deps=[_start_products(shared, tasks, tile, GROUP, C)])
    first = _weigh(products, softmax.no_maximum(task, C), task, 0, shared, tasks, tile, GROUP, C)
    pending = _narrow(first, C)

    while more:
        out = [gl.zeros([C.group_rows, width], gl.float32, accumulator(width)) for width in C.v_widths]
        sums = gl.zeros_like(pending.sums)
        for step in range(1, task.walk.steps):
            pending, out, sums = _step(pending, out, sums, pending.maximum, task, step, shared, tasks, tile, GROUP, C)
            tile += 1

        if C.q_slots > 1:
            rings.release(shared.q[GROUP], tasks)
        ended, maximum = task, pending.maximum
        ticket = rings.receive_ticket(shared.tickets, tasks)
        more = ticket < plan[2]
        tasks += 1
        if more:
            task = open_task(plan, ticket, GROUP, C)
            _fetch_queries(task, shared, tasks, GROUP, C)
            fresh = softmax.no_maximum(task, C)
            pending, out, sums = _step(pending, out, sums, fresh, task, 0, shared, tasks, tile, GROUP, C)
        else:
            weights, running, sums = _start_output(pending, out, sums, shared, tile, C)
            out = _await_output(running, weights)
        tile += 1
        store_results(ended, out, maximum, sums, shared.out, out_to, GROUP, C)

    if C.staged:
        tma.store_wait(0)
    if GROUP == 0:
        _take_turn(GROUP, C)


@gluon.jit
def _step(
    pending: Pending,
    out: gl.tuple,
    sums: gl.tensor,
    maximum: gl.tensor,
    task: Task,
    step: gl.tensor,
    shared: Shared,
    tasks: gl.tensor,
    tile: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Adds the pending tile to `out` and `sums`, and makes the task's given step the pending one."""
    rings.await_full(shared.k, tile + 1)
    _take_turn(GROUP, C)
    running_products = _start_products(shared, tasks, tile + 1, GROUP, C)
    weights, running_out, sums = _start_output(pending, out, sums, shared, tile, C)
    _pass_turn(GROUP, C)
    products = warpgroup_mma_wait(len(out), deps=[running_products])
    following = _weigh(products, maximum, task, step, shared, tasks, tile + 1, GROUP, C)
    rings.await_full(shared.v, tile)  # long true: its branch keeps ptxas from waiting for `out` any sooner
    out = _await_output(running_out, weights)
    rings.release(shared.v, tile)
    return _narrow(following, C), out, sums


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
    weights = pending.weights if C.early else pending.weights.to(C.element)
    return Pending(weights, pending.sums, pending.decay, pending.maximum)


@gluon.jit
def _start_output(
    pending: Pending, out: gl.tuple, sums: gl.tensor, shared: Shared, tile: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    weights, new_sums = pending.weights, pending.sums
    if C.early:
        weights = gl.exp2(_here(weights))
        new_sums = _here(softmax.thread_sums(weights))
    sums = softmax.accumulate(sums, pending.decay, new_sums)
    out = scale_rows(out, pending.decay)
    weights = weights.to(C.element)
    operands = [gl.convert_layout(weights, gl.DotOperandLayout(0, part.type.layout, 2), True) for part in out]
    rings.await_full(shared.v, tile)
    running = ()
    for piece in gl.static_range(len(out)):
        v = shared.v.buffers[piece].index(rings.slot_of(shared.v, tile))
        running += (warpgroup_mma(operands[piece], v, out[piece], is_async=True),)
    return operands[0], running, sums


@gluon.jit
def _await_output(running: gl.tuple, weights: gl.tensor) -> gl.tuple:
    return warpgroup_mma_wait(0, deps=running + (weights,))[: len(running)]  # noqa: RUF005 (Triton has no `*`)


@gluon.jit
def _fetch_queries(task: Task, shared: Shared, tasks: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    queries = shared.q[GROUP]
    if C.short:  # the copy engine cannot interleave heads, so the warpgroup gathers its own rows
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
        head, row = heads_and_rows(task.work, layout, C)
        gl.thread_barrier()
        for piece in gl.static_range(len(C.qk_widths)):
            column = columns(C.qk_widths[piece], layout) + piece * C.qk_widths[0]
            inside = wk.is_live(task.work, row)[:, None] & sc.within(task.work, table.HEAD_DIM, column)
            q = gl.load(sc.tile_pointers(task.work, table.Q, head, row, column, C.element), mask=inside, other=0.0)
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
