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
from attnd_kernels.backends.hopper.tasks import await_task, key_tile, read_task

NOTICE = gl.constexpr(3)  # key tiles still to load when the next task is asked for


@gluon.jit
def load_queries(bases: gl.tuple, shared: Shared, q_from: gl.tuple, C: gl.constexpr) -> None:
    tasks = 0
    while await_task(shared.tasks, tasks):
        work = read_task(shared.tasks, tasks, bases, 0, C).work
        address, stride = find_rows(work, table.Q, work.head, work.row)
        rows = _rows_left(work)
        for group in range(C.groups):
            first = group * C.group_rows
            _load(
                shared.q, tasks * C.groups + group, q_from, address + first * stride, stride, rows - first, 0
            )
        tasks += 1


@gluon.jit
def load_keys(
    bases: gl.tuple, shared: Shared, k_from: gl.tuple, bias_from: gl.tuple, C: gl.constexpr
) -> None:
    """And a dense bias, whose tiles are needed at the same time."""
    tasks, tiles = 0, 0
    while await_task(shared.tasks, tasks):
        task = read_task(shared.tasks, tasks, bases, 0, C)
        steps = gl.maximum(task.walk.steps, 1)
        mbarrier.arrive(shared.wanted, pred=steps <= NOTICE + 1)
        keys = _find_keys(task.work, table.K)
        for step in range(steps):
            key = key_tile(task, step, C)[0]
            _load_key_tile(shared.k, tiles, k_from, keys, key)
            mbarrier.arrive(shared.wanted, pred=(step > 0) & (step + NOTICE + 1 == steps))
            if C.dense:
                _load_bias_tile(task.work, shared, tiles, bias_from, key, C)
            tiles += 1
        tasks += 1
    for extra in range(2):  # the computing warpgroups look this far past the last tile
        _pretend(shared.k, tiles + extra)


@gluon.jit
def load_values(bases: gl.tuple, shared: Shared, v_from: gl.tuple, C: gl.constexpr) -> None:
    """Values are used a turn after their keys, so their ring starts with a tile that holds nothing."""
    tasks, tiles = 0, 1
    _pretend(shared.v, tasks)
    while await_task(shared.tasks, tasks):
        task = read_task(shared.tasks, tasks, bases, 0, C)
        values = _find_keys(task.work, table.V)
        for step in range(gl.maximum(task.walk.steps, 1)):
            _load_key_tile(shared.v, tiles, v_from, values, key_tile(task, step, C)[0])
            tiles += 1
        tasks += 1


@gluon.jit
def _find_keys(work: Work, operand: gl.constexpr) -> gl.tuple:
    """This and the next are all that know where K and V live."""
    start, stride = find_rows(work, operand, wk.key_head(work), 0)
    return start, stride, gl.load(work.sequence + table.SK), wk.find_pages(work)


@gluon.jit
def _load_key_tile(ring: Ring, n: gl.tensor, source: gl.tuple, keys: gl.tuple, key: gl.tensor) -> None:
    start, stride, length, pages = keys
    address = start + key * stride
    if pages[1]:  # a branch, since a loader's instructions take turns with those of the computing warps
        page, row = wk.find_key((pages[0], True), key, key < length)
        address = start + page + row * stride
    _load(ring, n, source, address, stride, length - key, 0)


@gluon.jit
def _load_bias_tile(
    work: Work, shared: Shared, n: gl.tensor, source: gl.tuple, key: gl.tensor, C: gl.constexpr
) -> None:
    size: gl.constexpr = C.bias_element.primitive_bitwidth // 8
    start, stride = find_rows(work, table.BIAS, work.head, work.row)
    # Columns are cut short as rows are, but only by whole vectors.
    skipped = gl.minimum(gl.maximum(key + C.keys - gl.load(work.sequence + table.SK), 0), C.keys) & -(
        16 // size
    )
    address = start + (key * wk.job_int(work, table.BIAS_STEP) - skipped).to(gl.int64) * size
    _load(shared.bias, n, source, address, stride, _rows_left(work), skipped)


@gluon.jit
def _rows_left(work: Work) -> gl.tensor:
    return gl.load(work.sequence + table.SQ) - work.row


@gluon.jit
def _pretend(ring: Ring, n: gl.tensor) -> None:
    rings.await_empty(ring, n)
    mbarrier.arrive(ring.full.index(rings.slot_of(ring, n)))


@gluon.constexpr_function
def _slot_bytes(buffers: list[gl.shared_memory_descriptor]) -> int:
    return sum(
        int(buffer.numel // buffer.shape[0] * buffer.dtype.primitive_bitwidth) // 8 for buffer in buffers
    )


@gluon.jit
def _load(
    ring: Ring,
    n: gl.tensor,
    source: gl.tuple,
    address: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    column: gl.tensor,
) -> None:
    arrived = ring.full.index(rings.slot_of(ring, n))
    rings.await_empty(ring, n)
    mbarrier.expect(arrived, _slot_bytes(ring.buffers))
    load_rows(source, ring.buffers, rings.slot_of(ring, n), arrived, address, stride, rows, column)
