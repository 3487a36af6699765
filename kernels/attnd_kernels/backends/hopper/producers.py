"""The producer warps. Each loads tiles in the consumers' order, as far ahead as its pipeline allows."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.backends.hopper import pipeline
from attnd_kernels.backends.hopper.pipeline import Pipeline, SharedStorage
from attnd_kernels.backends.hopper.ptx import prefetch
from attnd_kernels.backends.hopper.tile_scheduler import key_tile, read_work_tile, wait_work_tile
from attnd_kernels.backends.hopper.tma import find_rows, load_rows

# The K producer asks the tile scheduler for the next work tile when it has this many tiles left to load.
LOOKAHEAD = gl.constexpr(3)
CACHE_LINE = gl.constexpr(128)  # bytes


class KeySource(NamedTuple):
    """Where one key head of a sequence's K or V lies."""

    start: gl.tensor
    stride: gl.tensor  # bytes between rows
    length: gl.tensor
    pages: wk.PageTable


@gluon.jit
def load_queries(bases: gl.tuple, shared: SharedStorage, q_desc: gl.tuple, C: gl.constexpr) -> None:
    work_index = 0
    while wait_work_tile(shared.work_tiles, work_index):
        sources: gl.tuple = ()
        for consumer in gl.static_range(C.consumers):
            work = read_work_tile(shared.work_tiles, work_index, bases, consumer, C).work
            sources += ((find_rows(work, table.Q, work.head, work.row), _rows_left(work)),)
            _prefetch_rows(work, C)
        for consumer in gl.static_range(C.consumers):
            start, rows = sources[consumer]
            _load(shared.q, work_index * C.consumers + consumer, q_desc, start[0], start[1], rows, 0)
        work_index += 1


@gluon.jit
def _prefetch_rows(work: Work, C: gl.constexpr) -> None:
    """Brings near what a consumer would otherwise wait for at the start of its next work tile."""
    offset = gl.arange(0, C.consumer_rows, gl.BlockedLayout([1], [32], [1], [0]))
    head, row = wk.locate(work, offset, C.pack_gqa)
    row = gl.minimum(row, gl.load(work.sequence + table.SQ) - 1)
    if C.q_stages == 1:  # Q cannot be loaded until the last work tile has done with the stage
        start = wk.address(work, table.Q, head, row)
        for line in range(0, 2 * wk.job_int(work, table.HEAD_DIM), CACHE_LINE):
            prefetch(start + line, "L2")
    if wk.has(work, table.KEY_RANGES) if C.masked else False:
        prefetch(wk.mask_address(work, table.KEY_RANGES, work.head, row), "L1")


@gluon.jit
def load_keys(
    bases: gl.tuple, shared: SharedStorage, k_desc: gl.tuple, bias_desc: gl.tuple, C: gl.constexpr
) -> None:
    """Loads K, and a dense bias too, whose tiles the consumers need at the same moment."""
    work_index, kv_index = 0, 0
    while wait_work_tile(shared.work_tiles, work_index):
        work_tile = read_work_tile(shared.work_tiles, work_index, bases, 0, C)
        iterations = gl.maximum(work_tile.key_tiles.iterations, 1)
        mbarrier.arrive(shared.fetch_next, pred=iterations <= LOOKAHEAD + 1)
        keys = _find_keys(work_tile.work, table.K)
        if C.pack_gqa:  # there is no producer of Q to do it
            _prefetch_rows(work_tile.work, C)
        for iteration in range(iterations):
            key = key_tile(work_tile, iteration, C).key
            _load_key_tile(shared.k, kv_index, k_desc, keys, key)
            mbarrier.arrive(
                shared.fetch_next, pred=(iteration > 0) & (iteration + LOOKAHEAD + 1 == iterations)
            )
            if C.dense:
                _load_bias_tile(work_tile.work, shared.bias, kv_index, bias_desc, key, C)
            kv_index += 1
        work_index += 1
    _commit_dummy(shared.k, kv_index)  # each of the consumers' iterations ends by waiting for the next K tile


@gluon.jit
def load_values(bases: gl.tuple, shared: SharedStorage, v_desc: gl.tuple, C: gl.constexpr) -> None:
    """PV runs one iteration behind QK, so the V pipeline starts with a dummy tile."""
    work_index, kv_index = 0, 1
    _commit_dummy(shared.v, work_index)
    while wait_work_tile(shared.work_tiles, work_index):
        work_tile = read_work_tile(shared.work_tiles, work_index, bases, 0, C)
        values = _find_keys(work_tile.work, table.V)
        for iteration in range(gl.maximum(work_tile.key_tiles.iterations, 1)):
            _load_key_tile(shared.v, kv_index, v_desc, values, key_tile(work_tile, iteration, C).key)
            kv_index += 1
        work_index += 1


@gluon.jit
def _find_keys(work: Work, operand: gl.constexpr) -> KeySource:
    """Only this function and `_load_key_tile` know whether K and V are contiguous or paged."""
    start, stride = find_rows(work, operand, wk.key_head(work), 0)
    return KeySource(start, stride, gl.load(work.sequence + table.SK), wk.find_pages(work))


@gluon.jit
def _load_key_tile(pipe: Pipeline, n: gl.tensor, source: gl.tuple, keys: KeySource, key: gl.tensor) -> None:
    start, stride, length, pages = keys
    address, rows = start + key * stride, length - key
    # A branch, not predication: a producer's instructions take issue slots from the consumers.
    if pages.is_paged:
        page, row, is_kept = wk.find_key(
            wk.PageTable(pages.entries, True, pages.gap_first, pages.gap_pages), key, key < length
        )
        address, rows = start + page + row * stride, gl.where(is_kept, rows, 0)
    _load(pipe, n, source, address, stride, rows, 0)


@gluon.jit
def _load_bias_tile(
    work: Work, pipe: Pipeline, n: gl.tensor, source: gl.tuple, key: gl.tensor, C: gl.constexpr
) -> None:
    size: gl.constexpr = C.bias_element.primitive_bitwidth // 8
    start, stride = find_rows(work, table.BIAS, work.head, work.row)
    # Columns past the last key are cut off the way that `tma.py` cuts off rows, but only by whole 16-byte
    # vectors.
    past_the_end = key + C.keys - gl.load(work.sequence + table.SK)
    skipped = gl.minimum(gl.maximum(past_the_end, 0), C.keys) & -(16 // size)
    address = start + (key * wk.job_int(work, table.BIAS_STEP) - skipped).to(gl.int64) * size
    stage, rows = pipeline.stage_of(pipe, n), _rows_left(work)
    pipeline.producer_acquire(pipe, n)
    mbarrier.expect(pipe.full.index(stage), C.consumers * _stage_bytes(pipe.buffers))
    for consumer in gl.static_range(C.consumers):
        buffer = stage * C.consumers + consumer
        load_rows(source, pipe.buffers, buffer, pipe.full.index(stage), address, stride, rows, skipped)
        address, rows = address + C.consumer_rows * stride, rows - C.consumer_rows


@gluon.jit
def _rows_left(work: Work) -> gl.tensor:
    return gl.load(work.sequence + table.SQ) - work.row


@gluon.jit
def _commit_dummy(pipe: Pipeline, n: gl.tensor) -> None:
    """Reports tile `n` full without loading anything."""
    pipeline.producer_acquire(pipe, n)
    mbarrier.arrive(pipe.full.index(pipeline.stage_of(pipe, n)))


@gluon.constexpr_function
def _stage_bytes(buffers: list[gl.shared_memory_descriptor]) -> int:
    return sum(
        int(buffer.numel // buffer.shape[0] * buffer.dtype.primitive_bitwidth) // 8 for buffer in buffers
    )


@gluon.jit
def _load(
    pipe: Pipeline,
    n: gl.tensor,
    source: gl.tuple,
    address: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    column: gl.tensor,
) -> None:
    """Acquires tile `n`'s stage and starts the TMA load that fills it."""
    full = pipe.full.index(pipeline.stage_of(pipe, n))
    pipeline.producer_acquire(pipe, n)
    mbarrier.expect(full, _stage_bytes(pipe.buffers))
    load_rows(source, pipe.buffers, pipeline.stage_of(pipe, n), full, address, stride, rows, column)
