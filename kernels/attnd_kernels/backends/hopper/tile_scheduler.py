"""The dynamic tile scheduler: one warp claims work tiles, and precomputes what the other warps need of each.

A work tile travels through shared memory as a row of 64-bit words. A reader may call `read_work_tile` as
often as it likes, since the compiler drops the loads of the words that it does not use.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnd_kernels.backends.gpu import positions, sparse, table
from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import KeyTiles, Work
from attnd_kernels.backends.hopper import pipeline
from attnd_kernels.backends.hopper.pipeline import Pipeline, SharedStorage
from attnd_kernels.backends.hopper.ptx import prefetch
from attnd_kernels.backends.hopper.tma import find_rows

# No warp releases a stage of this pipeline. A work tile is claimed only once all the K tiles of the one
# before the last are loading, and K has at most 4 stages, so no warp can then still be reading the one that
# is 8 back.
STAGES, WORDS, OWN_WORDS = gl.constexpr(8), gl.constexpr(16), gl.constexpr(8)
# The words, named after the fields of `WorkTile`. After the last work tile, they are all 0.
LIVE, JOB, SEQUENCE = map(gl.constexpr, range(3))
FIRST, ITERATIONS, SINK_TILES, GAP, MASK_TILES = map(gl.constexpr, range(3, 8))
LOGIT_SCALE, TANH_SCALE, SHIFT, PRESENT, OUT_STRIDE = map(gl.constexpr, range(8, 13))
RANGES_ADDRESS, RANGES_STRIDE, RANGE_COUNT = map(gl.constexpr, range(13, 16))
# Each consumer has its own of these.
HEAD, ROW, UNMASKED_START, UNMASKED_STOP, SINK_LOGIT, SLOPE, OUT_ADDRESS, OUT_ROWS = map(
    gl.constexpr, range(8)
)


class OutputRows(NamedTuple):
    """Where the epilogue's TMA store goes."""

    address: gl.tensor
    stride: gl.tensor
    rows: gl.tensor  # from the address to the sequence's end


class WorkTile(NamedTuple):
    """A work tile as one consumer sees it."""

    work: Work  # with this consumer's head and first row
    key_tiles: KeyTiles
    logit_scale: gl.tensor  # a score times this is a logit: the softmax scale, or the softcap
    tanh_scale: gl.tensor  # with a softcap, what multiplies QK before its tanh
    slope: gl.tensor  # ALiBi's slope, negated and over `logit_scale`; unused with packed GQA
    shift: gl.tensor  # a row's index plus this is its position among the keys
    epilogue_args: sc.EpilogueArgs  # unused with packed GQA, where each row has its own head's
    out: OutputRows
    key_ranges: sparse.RowRanges
    unmasked_start: gl.tensor  # all of this consumer's rows see all the keys from here
    unmasked_stop: gl.tensor  # up to here


@gluon.jit
def work_tile_pipeline(C: gl.constexpr) -> Pipeline:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    words = gl.allocate_shared_memory(gl.int64, [STAGES, WORDS], layout)
    own_words = gl.allocate_shared_memory(gl.int64, [STAGES * C.consumers, OWN_WORDS], layout)
    return Pipeline((words, own_words), pipeline.make_barriers(STAGES), 0, 0)


@gluon.jit
def schedule(
    tables: gl.tuple,
    bases: gl.tuple,
    count: gl.tensor,
    dealt: gl.tensor,
    counter: gl.tensor,
    shared: SharedStorage,
    C: gl.constexpr,
) -> None:
    """Hands this program its share of the `count` work tiles, which are sorted longest first.

    Its first is its program id. It claims each further one through the int32 at `counter`, as late as still
    hides the latency, so that the longest go to whichever SM is free first. But a launch of at most two tiles
    for each program is over too soon for that: they are `dealt`, the shortest to whichever has the longest.
    """
    pipe, work_id, n = shared.work_tiles, gl.program_id(0), 0
    while work_id < count:
        work = wk.read_work(tables, bases, work_id)
        _prefetch_tables(work)
        _describe(work, pipe, n, C)
        mbarrier.arrive(pipe.full.index(pipeline.stage_of(pipe, n)))
        mbarrier.wait(shared.fetch_next, n & 1)
        if dealt != 0:
            work_id = gl.where(n == 0, 2 * gl.num_programs(0) - 1 - work_id, count)
        else:
            # Each work tile makes one claim, so the launch's last claim can reset the counter for the next.
            claim = gl.atomic_add(wk.pointer(counter, gl.int32), 1, sem="relaxed")
            gl.store(wk.pointer(counter, gl.int32), 0, mask=claim == count - 1)
            work_id = gl.num_programs(0) + claim
        n += 1
    pipe.buffers[0].index(pipeline.stage_of(pipe, n)).store(_no_words(WORDS))
    mbarrier.arrive(pipe.full.index(pipeline.stage_of(pipe, n)))


@gluon.jit
def _prefetch_tables(work: Work) -> None:
    """Fetches the job's and the sequence's rows at once. Read field by field, each 32 bytes would miss L1.

    Only one warp may do it. All the programs want the same few lines, and their prefetches queue up in L2.
    """
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    job = work.job + gl.minimum(4 * lane, table.JOB_FIELDS - 1)
    sequence = work.sequence + gl.minimum(8 * (31 - lane), table.SEQUENCE_FIELDS - 1)
    prefetch(gl.where(lane < 28, job.to(gl.int64), sequence.to(gl.int64)), "L1")


@gluon.jit
def _describe(work: Work, pipe: Pipeline, n: gl.tensor, C: gl.constexpr) -> None:
    """Writes the program's n-th work tile to its stage. The stores come last, since no load may pass one."""
    words = _put(_no_words(WORDS), LIVE, (gl.to_tensor(1), work.job, work.sequence))
    head_step, rows, first_key = 0, C.rows, 0  # the step from one consumer's head to the next's
    if C.pairs_heads:  # the work table counts the rows of both heads
        head_step = gl.load(work.sequence + table.PACK) - 1
        work = Work(work.bases, work.job, work.sequence, work.head, work.row >> head_step)
        rows = C.rows >> head_step
    if C.positions:
        offset = gl.arange(0, C.rows, gl.BlockedLayout([1], [32], [1], [0]))
        first_key, unmasked_start, unmasked_stop = positions.find_spans(
            work, wk.locate(work, offset, C.pack_gqa).row
        )
    words = _put(words, FIRST, wk.find_key_tiles(work, rows, C.keys, C.split_kv, C.masked, first_key))
    logit_scale, tanh_scale = wk.job_float(work, table.SCALE), 0.0
    if C.softcap:
        tanh_scale = logit_scale / wk.job_float(work, table.SOFTCAP)
        logit_scale = wk.job_float(work, table.SOFTCAP)
    shift, present = gl.load(work.sequence + table.SHIFT), wk.job_int(work, table.PRESENT)
    words = _put(
        words, LOGIT_SCALE, (logit_scale, tanh_scale, shift, present, wk.row_stride(work, table.OUT))
    )
    if C.masked:
        words = _put(words, RANGES_ADDRESS, sparse.find_ranges(work, work.head))

    each_own: gl.tuple = ()
    for consumer in gl.static_range(C.consumers):
        head, row = work.head + consumer * head_step, work.row + consumer * (rows - C.consumer_rows)
        if not C.positions:
            its_work = Work(work.bases, work.job, work.sequence, head, row)
            first_row, last_row = wk.row_span(its_work, 0, C.consumer_rows, C.pack_gqa)
            unmasked_start, unmasked_stop = wk.key_start(work, last_row), wk.key_stop(work, first_row)
        sink_logit = sc.read_epilogue_args(work, head).sink_logit
        own = _put(_no_words(OWN_WORDS), HEAD, (head, row, unmasked_start, unmasked_stop, sink_logit))
        if C.bias == table.ALIBI:
            own = _put(own, SLOPE, (-sc.per_head(work, table.SLOPES, head) / logit_scale,))
        if C.tma_store:
            address = find_rows(work, table.OUT, head, row)[0]
            own = _put(own, OUT_ADDRESS, (address, gl.load(work.sequence + table.SQ) - row))
        each_own += (own,)

    stage = pipeline.stage_of(pipe, n)
    pipe.buffers[0].index(stage).store(words)
    for consumer in gl.static_range(C.consumers):
        pipe.buffers[1].index(stage * C.consumers + consumer).store(each_own[consumer])


@gluon.jit
def wait_work_tile(pipe: Pipeline, n: gl.tensor) -> gl.tensor:
    """Waits for the program's n-th work tile. Returns False if there is none."""
    pipeline.consumer_wait(pipe, n)
    return _read(pipe.buffers[0].index(pipeline.stage_of(pipe, n)), LIVE, gl.int32) != 0


@gluon.jit
def read_work_tile(
    pipe: Pipeline, n: gl.tensor, bases: gl.tuple, consumer: gl.tensor, C: gl.constexpr
) -> WorkTile:
    stage = pipeline.stage_of(pipe, n)
    words, own = pipe.buffers[0].index(stage), pipe.buffers[1].index(stage * C.consumers + consumer)
    work = Work(
        bases,
        wk.pointer(_read(words, JOB, gl.int64), gl.int64),
        wk.pointer(_read(words, SEQUENCE, gl.int64), gl.int32),
        _read(own, HEAD, gl.int32),
        _read(own, ROW, gl.int32),
    )
    key_tiles = KeyTiles(
        _read(words, FIRST, gl.int32) if C.split_kv else gl.to_tensor(0),
        _read(words, ITERATIONS, gl.int32),
        _read(words, SINK_TILES, gl.int32),
        _read(words, GAP, gl.int32),
        wk.pointer(_read(words, MASK_TILES, gl.int64), gl.int32),
    )
    return WorkTile(
        work,
        key_tiles,
        _read(words, LOGIT_SCALE, gl.float32),
        _read(words, TANH_SCALE, gl.float32),
        _read(own, SLOPE, gl.float32),
        _read(words, SHIFT, gl.int32),
        sc.EpilogueArgs(_read(words, PRESENT, gl.int32), _read(own, SINK_LOGIT, gl.float32)),
        OutputRows(
            _read(own, OUT_ADDRESS, gl.int64),
            _read(words, OUT_STRIDE, gl.int64),
            _read(own, OUT_ROWS, gl.int32),
        ),
        sparse.RowRanges(
            _read(words, RANGES_ADDRESS, gl.int64),
            _read(words, RANGES_STRIDE, gl.int64),
            _read(words, RANGE_COUNT, gl.int32),
        ),
        _read(own, UNMASKED_START, gl.int32),
        _read(own, UNMASKED_STOP, gl.int32),
    )


@gluon.jit
def key_tile(work_tile: WorkTile, iteration: gl.tensor, C: gl.constexpr) -> wk.KeyTile:
    """As `work.key_tile`, but from the last tile back.

    The first iteration takes the general loop anyway, and the last tile is the one that most often needs a
    mask. Under a causal mask with ALiBi, it also has the highest scores.
    """
    return wk.key_tile(work_tile.key_tiles, work_tile.key_tiles.iterations - 1 - iteration, C.keys, C.masked)


@gluon.jit
def _no_words(count: gl.constexpr) -> gl.tensor:
    """A row of words, one in each lane."""
    return gl.zeros([count], gl.int64, gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def _put(words: gl.tensor, first: gl.constexpr, values: gl.tuple) -> gl.tensor:
    lane = gl.arange(0, words.shape[0], words.type.layout)
    for i in gl.static_range(len(values)):
        value = values[i].to(gl.int32, bitcast=True) if values[i].dtype == gl.float32 else values[i]
        value = value.to(gl.uint32) if value.dtype == gl.int32 else value  # spares extending its sign
        words = gl.where(lane == first + i, value.to(gl.int64), words)
    return words


@gluon.jit
def _read(words: gl.shared_memory_descriptor, word: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    value = words.slice(word, 1).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])).item()
    return value.to(gl.int32).to(dtype, bitcast=True) if dtype == gl.float32 else value.to(dtype)
