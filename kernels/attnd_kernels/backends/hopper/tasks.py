"""One warp claims tiles of work, and tells the others all that takes a while to work out about each.

A task travels through shared memory as a row of 64-bit words. A reader may ask for all of it as often
as it likes: only the words that it uses are loaded.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Walk, Work
from attnd_kernels.backends.hopper import rings
from attnd_kernels.backends.hopper.copy_engine import find_rows
from attnd_kernels.backends.hopper.rings import Ring, Shared

# Nobody releases a slot. A task is claimed only once the keys of the one before the last are all loading,
# and with at most 4 slots for keys, no warp is then still at a task that is 8 back.
SLOTS, WORDS = gl.constexpr(8), gl.constexpr(23)
# Where each part starts among the words. After the last task, the first word alone is sent, as 0.
LIVE, WORK, WALK, FACTORS, ENDING, OUT, INTERIORS = (gl.constexpr(word) for word in (0, 1, 5, 10, 14, 16, 19))


class Task(NamedTuple):
    """As one warpgroup sees it."""

    work: Work  # its `row` is the warpgroup's first
    walk: Walk
    unit: gl.tensor  # a score times this is a logit: the scale, or the softcap
    squash: gl.tensor  # with a softcap, what multiplies a product before its tanh
    slope: gl.tensor  # with ALiBi and one head in the tile
    shift: gl.tensor  # from a row to its position
    ending: gl.tuple  # from `read_ending`, with one head in the tile
    out: gl.tuple  # the address, stride and rows that the copy engine stores the output with
    interior_start: gl.tensor  # every row sees every key from here
    interior_stop: gl.tensor  # to here


@gluon.jit
def task_ring() -> Ring:
    words = gl.allocate_shared_memory(gl.int64, [SLOTS * WORDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring((words,), rings.make_barriers(SLOTS), 0, 0)


@gluon.jit
def schedule(
    tables: gl.tuple, bases: gl.tuple, count: gl.tensor, counter: gl.tensor, shared: Shared, C: gl.constexpr
) -> None:
    """Claims each task as late as hides the wait, so that the longest go to whoever is free first."""
    ring, ticket, n = shared.tasks, gl.program_id(0), 0
    while ticket < count:
        _describe(wk.read_work(tables, bases, ticket), ring, n, C)
        mbarrier.arrive(ring.full.index(rings.slot_of(ring, n)))
        mbarrier.wait(shared.wanted, n & 1)
        # Each task makes one claim, so the launch's last claim can leave the counter at 0 for the next.
        claim = gl.atomic_add(wk.pointer(counter, gl.int32), 1, sem="relaxed")
        gl.store(wk.pointer(counter, gl.int32), 0, mask=claim == count - 1)
        ticket = gl.num_programs(0) + claim
        n += 1
    _write(ring, n, LIVE, (gl.to_tensor(0),))
    mbarrier.arrive(ring.full.index(rings.slot_of(ring, n)))


@gluon.jit
def _describe(work: Work, ring: Ring, n: gl.tensor, C: gl.constexpr) -> None:
    _write(ring, n, LIVE, (gl.to_tensor(1), work.job, work.sequence, work.head, work.row))
    _write(ring, n, WALK, wk.plan_walk(work, C.rows, C.keys, C.short, C.masked))
    unit, squash, slope = wk.job_float(work, table.SCALE), 0.0, 0.0
    if C.softcap:
        squash = unit / wk.job_float(work, table.SOFTCAP)
        unit = wk.job_float(work, table.SOFTCAP)
    if C.bias == table.ALIBI:
        slope = -sc.per_head(work, table.SLOPES, work.head) / unit
    _write(ring, n, FACTORS, (unit, squash, slope, gl.load(work.sequence + table.SHIFT)))
    _write(ring, n, ENDING, sc.read_ending(work, work.head))
    if C.staged:
        address, stride = find_rows(work, table.OUT, work.head, work.row)
        _write(ring, n, OUT, (address, stride, gl.load(work.sequence + table.SQ) - work.row))
    for group in gl.static_range(C.groups):
        first_row, last_row = wk.row_span(work, group * C.group_rows, C.group_rows, C.short)
        _write(ring, n, INTERIORS + 2 * group, (wk.key_start(work, last_row), wk.key_stop(work, first_row)))


@gluon.jit
def await_task(ring: Ring, n: gl.tensor) -> gl.tensor:
    """Whether there is an n-th task."""
    rings.await_full(ring, n)
    return _read(ring, n, LIVE, gl.int32) != 0


@gluon.jit
def read_task(ring: Ring, n: gl.tensor, bases: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr) -> Task:
    skipped: gl.constexpr = GROUP * C.group_rows
    work = Work(
        bases,
        wk.pointer(_read(ring, n, WORK, gl.int64), gl.int64),
        wk.pointer(_read(ring, n, WORK + 1, gl.int64), gl.int32),
        _read(ring, n, WORK + 2, gl.int32),
        _read(ring, n, WORK + 3, gl.int32) + skipped,
    )
    walk = Walk(
        _read(ring, n, WALK, gl.int32) if C.short else gl.to_tensor(0),
        _read(ring, n, WALK + 1, gl.int32),
        _read(ring, n, WALK + 2, gl.int32),
        _read(ring, n, WALK + 3, gl.int32),
        wk.pointer(_read(ring, n, WALK + 4, gl.int64), gl.int32),
    )
    stride = _read(ring, n, OUT + 1, gl.int64)
    return Task(
        work,
        walk,
        _read(ring, n, FACTORS, gl.float32),
        _read(ring, n, FACTORS + 1, gl.float32),
        _read(ring, n, FACTORS + 2, gl.float32),
        _read(ring, n, FACTORS + 3, gl.int32),
        (_read(ring, n, ENDING, gl.int32), _read(ring, n, ENDING + 1, gl.float32)),
        (
            _read(ring, n, OUT, gl.int64) + skipped * stride,
            stride,
            _read(ring, n, OUT + 2, gl.int32) - skipped,
        ),
        _read(ring, n, INTERIORS + 2 * GROUP, gl.int32),
        _read(ring, n, INTERIORS + 2 * GROUP + 1, gl.int32),
    )


@gluon.jit
def key_tile(task: Task, step: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """As `work.key_tile`. ALiBi walks from the last tile, so that its highest scores come first."""
    return wk.key_tile(
        task.walk, task.walk.steps - 1 - step if C.bias == table.ALIBI else step, C.keys, C.masked
    )


@gluon.jit
def _write(ring: Ring, n: gl.tensor, first: gl.constexpr, values: gl.tuple) -> None:
    for i in gl.static_range(len(values)):
        value = values[i].to(gl.int32, bitcast=True) if values[i].dtype == gl.float32 else values[i]
        word = gl.full([1], value.to(gl.int64), gl.int64, gl.BlockedLayout([1], [32], [1], [0]))
        ring.buffers[0].index(rings.slot_of(ring, n) * WORDS + (first + i)).store(word)


@gluon.jit
def _read(ring: Ring, n: gl.tensor, word: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    value = ring.buffers[0].index(rings.slot_of(ring, n) * WORDS + word).load(layout).item()
    return value.to(gl.int32).to(dtype, bitcast=True) if dtype == gl.float32 else value.to(dtype)
