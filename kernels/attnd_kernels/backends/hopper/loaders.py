"""The warps that feed the computing warpgroups. Each follows the same walk, as far ahead as it has room."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.backends.hopper import rings
from attnd_kernels.backends.hopper.copy_engine import find_rows, load_rows
from attnd_kernels.backends.hopper.rings import Ring, Shared


@gluon.jit
def load_queries_and_keys(
    plan: gl.tuple, counter: gl.tensor, shared: Shared, q_from: gl.tuple, k_from: gl.tuple, C: gl.constexpr
) -> None:
    """Also claims the program's work: the next tile in the plan, once this one's keys are all on their way."""
    tables, bases, count = plan
    ticket, tasks, tiles = gl.program_id(0), 0, 0
    while ticket < count:
        work = wk.read_work(tables, bases, ticket)
        if not C.short:
            _load_queries(work, shared, q_from, tasks, C)
        tiles = _load_key_tiles(work, table.K, shared.k, k_from, tiles, C)
        ticket = _claim(counter, count)
        rings.send_ticket(shared.tickets, tasks, ticket)
        tasks += 1


@gluon.jit
def load_values(plan: gl.tuple, shared: Shared, v_from: gl.tuple, C: gl.constexpr) -> None:
    tables, bases, count = plan
    ticket, tasks, tiles = gl.program_id(0), 0, 0
    while ticket < count:
        tiles = _load_key_tiles(wk.read_work(tables, bases, ticket), table.V, shared.v, v_from, tiles, C)
        ticket = rings.receive_ticket(shared.tickets, tasks)
        tasks += 1


@gluon.jit
def load_bias(plan: gl.tuple, shared: Shared, bias_from: gl.tuple, C: gl.constexpr) -> None:
    tables, bases, count = plan
    size: gl.constexpr = C.bias_element.primitive_bitwidth // 8
    ticket, tasks, tiles = gl.program_id(0), 0, 0
    while ticket < count:
        work = wk.read_work(tables, bases, ticket)
        walk = wk.plan_walk(work, C.rows, C.keys, C.short, C.masked)
        start, stride = find_rows(work, table.BIAS, work.head, work.row)
        rows, keys = gl.load(work.sequence + table.SQ) - work.row, gl.load(work.sequence + table.SK)
        key_step = wk.job_int(work, table.BIAS_STEP)
        for step in range(gl.maximum(walk.steps, 1)):
            key = wk.key_tile(walk, step, C.keys, C.masked)[0]
            # Columns are cut short as rows are, but only by whole vectors.
            skipped = gl.minimum(gl.maximum(key + C.keys - keys, 0), C.keys) & -(16 // size)
            address = start + (key * key_step - skipped).to(gl.int64) * size
            for group in gl.static_range(C.groups):
                ring, first = shared.bias[group], group * C.group_rows
                arrived, slot = _reserve(ring, tiles)
                load_rows(bias_from, ring.buffers, slot, arrived, address + first * stride, stride, rows - first, skipped)
            tiles += 1
        ticket = rings.receive_ticket(shared.tickets, tasks)
        tasks += 1


@gluon.jit
def _claim(counter: gl.tensor, count: gl.tensor) -> gl.tensor:
    """There is one claim for each tile of work, so the counter wraps to 0 with the launch's last."""
    pointer = wk.pointer(counter, gl.int32)
    claim = gl.atomic_add(pointer, 1, sem="relaxed")
    gl.store(pointer, 0, mask=claim == count - 1)
    return gl.num_programs(0) + claim


@gluon.jit
def _load_queries(work: Work, shared: Shared, q_from: gl.tuple, tasks: gl.tensor, C: gl.constexpr) -> None:
    start, stride = find_rows(work, table.Q, work.head, work.row)
    rows = gl.load(work.sequence + table.SQ) - work.row
    for group in gl.static_range(C.groups):
        ring, first = shared.q[group], group * C.group_rows
        arrived, slot = _reserve(ring, tasks)
        load_rows(q_from, ring.buffers, slot, arrived, start + first * stride, stride, rows - first)


@gluon.jit
def _load_key_tiles(
    work: Work, operand: gl.constexpr, ring: Ring, source: gl.tuple, tiles: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Streams a task's K or V. This is the one place that knows where keys live."""
    walk = wk.plan_walk(work, C.rows, C.keys, C.short, C.masked)
    start, stride = find_rows(work, operand, wk.key_head(work), 0)
    keys = gl.load(work.sequence + table.SK)
    for step in range(gl.maximum(walk.steps, 1)):
        key = wk.key_tile(walk, step, C.keys, C.masked)[0]
        arrived, slot = _reserve(ring, tiles)
        load_rows(source, ring.buffers, slot, arrived, start + key * stride, stride, keys - key)
        tiles += 1
    return tiles


@gluon.constexpr_function
def _slot_bytes(buffers: list[gl.shared_memory_descriptor]) -> int:
    return sum(int(buffer.numel // buffer.shape[0] * buffer.dtype.primitive_bitwidth) // 8 for buffer in buffers)


@gluon.jit
def _reserve(ring: Ring, n: gl.tensor) -> gl.tuple:
    """Waits for a slot, and tells its barrier how many bytes will come."""
    arrived = rings.await_empty(ring, n)
    mbarrier.expect(arrived, _slot_bytes(ring.buffers))
    return arrived, rings.slot_of(ring, n)
