"""Caps, biases and masks a tile of products. Only a tile on an edge of the mask pays for a predicate."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.hopper import rings
from attnd_kernels.backends.hopper.layouts import accumulator, beside, by_thread, columns, heads_and_rows
from attnd_kernels.backends.hopper.rings import Ring
from attnd_kernels.backends.hopper.tasks import Task


@gluon.jit
def fetch_bias(
    ring: Ring, tile: gl.tensor, has_tile: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """The warpgroup's rows of a dense bias, if there is one."""
    bias = 0.0
    if C.dense:
        rings.await_full(ring, tile, has_tile)
        rows = ring.buffers[0].index(rings.slot_of(ring, tile)).slice(GROUP * C.group_rows, C.group_rows)
        bias = rows.load(accumulator(C.keys))
        fence_async_shared()  # the loads may still be queued, and the copy engine would overtake them
        rings.release(ring, tile, has_tile)
    return bias


@gluon.jit
def to_scores(products: gl.tensor, task: Task, key: gl.tensor, bias: gl.tensor, C: gl.constexpr) -> gl.tensor:
    head, row = heads_and_rows(task.work, accumulator(C.keys), C)
    column, scores = columns(C.keys, accumulator(C.keys)), products
    if C.softcap:
        scores = gl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [scores * task.squash], gl.float32, True, 1
        )
    if C.bias == table.ALIBI:
        own, fixed = sc.column_parts(column)
        distance = gl.abs(((key - task.shift - row)[:, None] + own).to(gl.float32) + fixed.to(gl.float32))
        slope = (-sc.per_head(task.work, table.SLOPES, head) / task.unit)[:, None] if C.short else task.slope
        scores = gl.fma(distance, slope, scores)
    elif C.bias == table.RELATIVE:
        scores = _add_relative(scores, task, head, row, key, column, C)
    elif C.dense:
        scores = gl.fma(scores, task.unit, bias.to(gl.float32))
    return scores


@gluon.jit
def on_edge(task: Task, key: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return (key < task.interior_start) | (key + C.keys > task.interior_stop)


@gluon.jit
def hide(scores: gl.tensor, task: Task, key: gl.tensor, mixed: gl.tensor, C: gl.constexpr) -> gl.tensor:
    head, row = heads_and_rows(task.work, accumulator(C.keys), C)
    if C.masked:  # noqa: SIM102 (one test is made when compiling, the other when running)
        if mixed:
            scores = sc.hide_masked(scores, task.work, head, row, key, columns(C.keys, accumulator(C.keys)))
    if on_edge(task, key, C):
        scores = _hide_edges(scores, task.work, row, key, C)
    return scores


@gluon.jit
def _add_relative(
    scores: gl.tensor,
    task: Task,
    head: gl.tensor,
    row: gl.tensor,
    key: gl.tensor,
    column: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    work = task.work
    reach = wk.job_int(work, table.REACH)
    by_distance = wk.pointer(wk.address(work, table.BIAS, head, row * 0), gl.float32) + (
        reach + table.RELATIVE_MARGIN
    )
    distance = key - task.shift - wk.locate(work, 0, C.short)[1]  # from the first row
    if (distance + C.keys <= -reach) | (distance - C.group_rows >= reach):
        scores = gl.fma(
            scores, task.unit, gl.load(by_distance + gl.where(distance < 0, -reach, reach))[:, None]
        )
    else:
        own, fixed = sc.column_parts(column)
        first = (by_distance + (key - task.shift - row))[:, None] + own
        scores = gl.fma(scores, task.unit, gl.load(first + fixed))
    return scores


@gluon.jit
def _hide_edges(
    scores: gl.tensor, work: wk.Work, row: gl.tensor, key: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Each thread makes a word for each of its rows, with a bit for each of its keys."""
    tile = by_thread(scores)
    like = gl.max(gl.max(tile, 3), 1)  # `[rows, threads]`; only its layout is used
    own_key = key + 2 * gl.arange(0, 4, gl.SliceLayout(0, like.type.layout))[None, :]
    sinks = gl.load(work.sequence + table.SINKS)
    start, stop = beside(wk.key_start(work, row), like), beside(wk.key_stop(work, row), like)
    visible = _first_bits(stop - own_key) & (~_first_bits(start - own_key) | _first_bits(sinks - own_key))

    visible = gl.expand_dims(gl.expand_dims(visible, 1), 3).broadcast_to(tile.shape).reshape(scores.shape)
    visible = gl.convert_layout(visible, accumulator(C.keys), assert_trivial=True)
    count: gl.constexpr = C.keys // 2
    return gl.inline_asm_elementwise(
        _select_code(count), _select_operands(count), [scores, visible], gl.float32, True, count
    )


@gluon.constexpr_function
def _select_code(count: int) -> str:
    """PTX that hides a thread's scores by their bits. In this order, ptxas tests seven bits at once."""
    lines = []
    for row in range(2):
        for bit in range(count // 2):
            register = bit // 2 * 4 + row * 2 + bit % 2
            lines.append(
                f"and.b32 bit, ${2 * count + 2 * row}, {1 << bit}; setp.ne.b32 seen, bit, 0; "
                f"selp.f32 ${register}, ${count + register}, 0fFF800000, seen;"
            )
    return "{ .reg .b32 bit; .reg .pred seen; " + " ".join(lines) + " }"


@gluon.constexpr_function
def _select_operands(count: int) -> str:
    return ",".join(["=&f"] * count + ["f"] * count + ["r"] * count)


@gluon.jit
def _first_bits(keys: gl.tensor) -> gl.tensor:
    """Ones for those of a thread's keys that are among the `keys` from its first."""
    keys = gl.maximum(keys, 0)
    count = (keys >> 3) * 2 + gl.minimum(keys & 7, 2)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)
