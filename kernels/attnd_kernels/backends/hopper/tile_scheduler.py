"""The dynamic tile scheduler: one warp claims work tiles, and precomputes what the other warps need of each.

A work tile travels through shared memory as a row of 64-bit words. A reader may call `read_work_tile` as
often as it likes, since the compiler drops the loads of the words that it does not use.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import KeyTiles, Work
from attnd_kernels.backends.hopper import pipeline
from attnd_kernels.backends.hopper.pipeline import Pipeline, SharedStorage
from attnd_kernels.backends.hopper.tma import find_rows

# No warp releases a stage of this pipeline. A work tile is claimed only once all the K tiles of the one
# before the last are loading, and K has at most 4 stages, so no warp can then still be reading the one that
# is 8 back.
STAGES, WORDS = gl.constexpr(8), gl.constexpr(23)
# The words, named after the fields of `WorkTile`. After the last work tile, LIVE alone is sent, as 0.
LIVE, JOB, SEQUENCE, HEAD, ROW = map(gl.constexpr, range(5))
FIRST, ITERATIONS, SINK_TILES, GAP, MASK_TILES = map(gl.constexpr, range(5, 10))
LOGIT_SCALE, TANH_SCALE, SLOPE, SHIFT = map(gl.constexpr, range(10, 14))
PRESENT, SINK_LOGIT = map(gl.constexpr, range(14, 16))
OUT_ADDRESS, OUT_STRIDE, OUT_ROWS = map(gl.constexpr, range(16, 19))
UNMASKED_START, UNMASKED_STOP = map(gl.constexpr, range(19, 21))  # this pair repeats for each consumer


class OutputRows(NamedTuple):
    """Where the epilogue's TMA store goes."""

    address: gl.tensor
    stride: gl.tensor
    rows: gl.tensor  # from the address to the sequence's end


class WorkTile(NamedTuple):
    """A work tile as one consumer sees it."""

    work: Work  # its `row` is this consumer's first
    key_tiles: KeyTiles
    logit_scale: gl.tensor  # a score times this is a logit: the softmax scale, or the softcap
    tanh_scale: gl.tensor  # with a softcap, what multiplies QK before its tanh
    slope: gl.tensor  # ALiBi's slope, negated and over `logit_scale`; unused with packed GQA
    shift: gl.tensor  # a row's index plus this is its position among the keys
    epilogue_args: sc.EpilogueArgs  # unused with packed GQA, where each row has its own head's
    out: OutputRows
    unmasked_start: gl.tensor  # all of this consumer's rows see all the keys from here
    unmasked_stop: gl.tensor  # up to here


@gluon.jit
def work_tile_pipeline() -> Pipeline:
    words = gl.allocate_shared_memory(gl.int64, [STAGES * WORDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Pipeline((words,), pipeline.make_barriers(STAGES), 0, 0)


@gluon.jit
def schedule(
    tables: gl.tuple,
    bases: gl.tuple,
    count: gl.tensor,
    counter: gl.tensor,
    shared: SharedStorage,
    C: gl.constexpr,
) -> None:
    """Claims each work tile as late as still hides the latency, so that the longest go to whichever SM is
    free first. A program's first work tile is its program id.
    """
    pipe, work_id, n = shared.work_tiles, gl.program_id(0), 0
    while work_id < count:
        _describe(wk.read_work(tables, bases, work_id), pipe, n, C)
        mbarrier.arrive(pipe.full.index(pipeline.stage_of(pipe, n)))
        mbarrier.wait(shared.fetch_next, n & 1)
        # Each work tile makes one claim, so the launch's last claim can reset the counter for the next
        # launch.
        claim = gl.atomic_add(wk.pointer(counter, gl.int32), 1, sem="relaxed")
        gl.store(wk.pointer(counter, gl.int32), 0, mask=claim == count - 1)
        work_id = gl.num_programs(0) + claim
        n += 1
    _write(pipe, n, LIVE, (gl.to_tensor(0),))
    mbarrier.arrive(pipe.full.index(pipeline.stage_of(pipe, n)))


@gluon.jit
def _describe(work: Work, pipe: Pipeline, n: gl.tensor, C: gl.constexpr) -> None:
    """Writes the program's n-th work tile to its stage."""
    _write(pipe, n, LIVE, (gl.to_tensor(1), work.job, work.sequence, work.head, work.row))
    _write(pipe, n, FIRST, wk.find_key_tiles(work, C.rows, C.keys, C.split_kv, C.masked))
    logit_scale, tanh_scale, slope = wk.job_float(work, table.SCALE), 0.0, 0.0
    if C.softcap:
        tanh_scale = logit_scale / wk.job_float(work, table.SOFTCAP)
        logit_scale = wk.job_float(work, table.SOFTCAP)
    if C.bias == table.ALIBI:
        slope = -sc.per_head(work, table.SLOPES, work.head) / logit_scale
    _write(pipe, n, LOGIT_SCALE, (logit_scale, tanh_scale, slope, gl.load(work.sequence + table.SHIFT)))
    _write(pipe, n, PRESENT, sc.read_epilogue_args(work, work.head))
    if C.tma_store:
        address, stride = find_rows(work, table.OUT, work.head, work.row)
        _write(pipe, n, OUT_ADDRESS, (address, stride, gl.load(work.sequence + table.SQ) - work.row))
    for consumer in gl.static_range(C.consumers):
        first_row, last_row = wk.row_span(work, consumer * C.consumer_rows, C.consumer_rows, C.pack_gqa)
        _write(
            pipe,
            n,
            UNMASKED_START + 2 * consumer,
            (wk.key_start(work, last_row), wk.key_stop(work, first_row)),
        )


@gluon.jit
def wait_work_tile(pipe: Pipeline, n: gl.tensor) -> gl.tensor:
    """Waits for the program's n-th work tile. Returns False if there is none."""
    pipeline.consumer_wait(pipe, n)
    return _read(pipe, n, LIVE, gl.int32) != 0


@gluon.jit
def read_work_tile(
    pipe: Pipeline, n: gl.tensor, bases: gl.tuple, CONSUMER: gl.constexpr, C: gl.constexpr
) -> WorkTile:
    skipped: gl.constexpr = CONSUMER * C.consumer_rows
    work = Work(
        bases,
        wk.pointer(_read(pipe, n, JOB, gl.int64), gl.int64),
        wk.pointer(_read(pipe, n, SEQUENCE, gl.int64), gl.int32),
        _read(pipe, n, HEAD, gl.int32),
        _read(pipe, n, ROW, gl.int32) + skipped,
    )
    key_tiles = KeyTiles(
        _read(pipe, n, FIRST, gl.int32) if C.split_kv else gl.to_tensor(0),
        _read(pipe, n, ITERATIONS, gl.int32),
        _read(pipe, n, SINK_TILES, gl.int32),
        _read(pipe, n, GAP, gl.int32),
        wk.pointer(_read(pipe, n, MASK_TILES, gl.int64), gl.int32),
    )
    stride = _read(pipe, n, OUT_STRIDE, gl.int64)
    return WorkTile(
        work,
        key_tiles,
        _read(pipe, n, LOGIT_SCALE, gl.float32),
        _read(pipe, n, TANH_SCALE, gl.float32),
        _read(pipe, n, SLOPE, gl.float32),
        _read(pipe, n, SHIFT, gl.int32),
        sc.EpilogueArgs(_read(pipe, n, PRESENT, gl.int32), _read(pipe, n, SINK_LOGIT, gl.float32)),
        OutputRows(
            _read(pipe, n, OUT_ADDRESS, gl.int64) + skipped * stride,
            stride,
            _read(pipe, n, OUT_ROWS, gl.int32) - skipped,
        ),
        _read(pipe, n, UNMASKED_START + 2 * CONSUMER, gl.int32),
        _read(pipe, n, UNMASKED_STOP + 2 * CONSUMER, gl.int32),
    )


@gluon.jit
def key_tile(work_tile: WorkTile, iteration: gl.tensor, C: gl.constexpr) -> wk.KeyTile:
    """As `work.key_tile`, but ALiBi goes from the last tile back, so that its highest scores come first."""
    return wk.key_tile(
        work_tile.key_tiles,
        work_tile.key_tiles.iterations - 1 - iteration if C.bias == table.ALIBI else iteration,
        C.keys,
        C.masked,
    )


@gluon.jit
def _write(pipe: Pipeline, n: gl.tensor, first: gl.constexpr, values: gl.tuple) -> None:
    for i in gl.static_range(len(values)):
        value = values[i].to(gl.int32, bitcast=True) if values[i].dtype == gl.float32 else values[i]
        word = gl.full([1], value.to(gl.int64), gl.int64, gl.BlockedLayout([1], [32], [1], [0]))
        pipe.buffers[0].index(pipeline.stage_of(pipe, n) * WORDS + (first + i)).store(word)


@gluon.jit
def _read(pipe: Pipeline, n: gl.tensor, word: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    value = pipe.buffers[0].index(pipeline.stage_of(pipe, n) * WORDS + word).load(layout).item()
    return value.to(gl.int32).to(dtype, bitcast=True) if dtype == gl.float32 else value.to(dtype)
