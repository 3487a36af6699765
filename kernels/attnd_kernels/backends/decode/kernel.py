"""Flash-decoding over pages: one program for each split of each key head, with packed GQA.

A decode step's lengths are new every time, so its tables must be cheap to make. A sequence is one record,
which holds its page table too. All its entries in the work table are the same, and each program works out its
own key head, rows and split from its index.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from attnd_kernels.backends.decode import records
from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.merge import Splits, merge_row
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST, NEG_INF
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.backends.portable import tiles


@triton.jit
def decode_kernel(
    tables: tl.tuple,
    scratch: tl.tuple,
    first: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WARP_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    RICH: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`scratch` is a `records.Scratch`. The launch starts at entry `first` of the work table."""
    if PDL:
        gdc_launch_dependents()
    partial_at, stats_at = scratch
    job, sequence, program, scratch_row = _read_entry(tables, first + tl.program_id(0))
    group = tl.load(sequence + table.GROUP)
    key_heads, packed_rows = tl.load(sequence + table.HEADS) // group, tl.load(sequence + table.SQ) * group
    row_tiles, splits = tl.cdiv(packed_rows, ROWS), tl.load(sequence + table.SPLITS)
    # The key head varies fastest from program to program, since key heads lie side by side in a page.
    key_head, row_tile, split = (
        program % key_heads,
        program // key_heads % row_tiles,
        program // key_heads // row_tiles,
    )
    work = Work(_bases(sequence), job, sequence, key_head * group, row_tile * ROWS)

    head, row = wk.locate(work, tl.arange(0, ROWS), True)
    live, dim = wk.is_live(work, row), tl.arange(0, WIDTH)[None, :]
    q_pointers = sc.tile_pointers(work, table.Q, head, row, dim, DTYPE)
    q = tl.load(q_pointers, mask=live[:, None] & sc.within(work, table.HEAD_DIM, dim), other=0.0)
    pages = wk.read_pages(sequence + records.PAGES, True)
    _append(work, pages, dim, DTYPE)
    key_tiles = wk.split_key_tiles(wk.all_key_tiles(work, ROWS, KEYS, True, False), split, splits)
    scale, unmasked = wk.job_float(work, table.SCALE), tiles.unmasked_keys(work, ROWS)
    length, position = tl.load(sequence + table.SK), (row + tl.load(sequence + table.SHIFT))[:, None]
    slopes = wk.pointer(wk.address(work, table.SLOPES, head, 0), tl.float32)
    slope = tl.load(slopes, mask=wk.has(work, table.SLOPES), other=0.0)[:, None]

    offset = tl.arange(0, KEYS)
    row_max, row_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    # Each warp runs its own online softmax over its part of every key tile, so the mainloop needs no barrier
    # between warps.
    if WARP_SPLITS > 1:
        offset = (
            tl.arange(0, WARP_SPLITS)[:, None] * (KEYS // WARP_SPLITS)
            + tl.arange(0, KEYS // WARP_SPLITS)[None, :]
        )
        q = tl.broadcast_to(q[None], (WARP_SPLITS, ROWS, WIDTH))
        out = tl.broadcast_to(out[None], (WARP_SPLITS, ROWS, WIDTH))
        row_max = tl.broadcast_to(row_max[None], (WARP_SPLITS, ROWS))
        row_sum = tl.broadcast_to(row_sum[None], (WARP_SPLITS, ROWS))
    column = tl.expand_dims(offset, -2)
    k_rows = _page_rows(work, table.K, table.HEAD_DIM, offset, dim)
    v_rows = _page_rows(work, table.V, table.V_HEAD_DIM, offset, dim)

    for iteration in range(key_tiles.iterations):
        key = wk.key_tile(key_tiles, iteration, KEYS, False).key
        in_pool = wk.find_key(pages, key, True)
        count = tl.where(in_pool.is_kept, length - key, 0)
        k = _load_keys(k_rows, in_pool, count, DTYPE)
        v = _load_keys(v_rows, in_pool, count, DTYPE)
        scores = (
            tl.dot(q, tl.trans(k, 0, 2, 1) if WARP_SPLITS > 1 else tl.trans(k), input_precision=PRECISION)
            * scale
        )
        if RICH:
            scores = tiles.apply_softcap_and_bias(scores, work, head, row, key, column)
            scores = _apply_mask_values(scores, work, head, row, key, column, KEYS)
        else:  # without ALiBi the slope is 0, which costs less than another variant to compile
            scores -= slope * tl.abs(key + column - position).to(tl.float32)
        scores = tiles.apply_range_mask(scores, work, row, key, column, unmasked, KEYS)
        weights, rescale, row_max, row_sum = tiles.online_softmax(scores, row_max, row_sum)
        out = tiles.accumulate_pv(out, weights, rescale, v, PRECISION)

    if WARP_SPLITS > 1:
        new_max = tl.max(row_max, 0)
        rescale = tl.exp2((row_max - new_max[None, :]) * LOG2_E)
        row_max, row_sum, out = new_max, tl.sum(row_sum * rescale, 0), tl.sum(out * rescale[:, :, None], 0)
    if splits > 1:
        slot = scratch_row + (
            (split * key_heads + key_head) * packed_rows + work.row + tl.arange(0, ROWS)
        ).to(tl.int64)
        stats = wk.pointer(stats_at + slot * 8, tl.float32)
        tl.store(stats, row_max, mask=live)
        tl.store(stats + 1, row_sum, mask=live)
        partial = wk.vector_pointer(partial_at + slot * (4 * WIDTH), tl.float32)
        tl.store(partial[:, None] + dim, out, mask=live[:, None])
    else:
        out *= sc.finalize_softmax(work, sc.read_epilogue_args(work, head), head, row, row_max, row_sum)[
            :, None
        ]
        stored = live[:, None] & sc.within(work, table.V_HEAD_DIM, dim)
        tl.store(sc.tile_pointers(work, table.OUT, head, row, dim, DTYPE), out.to(DTYPE), mask=stored)


@triton.jit
def merge_kernel(
    tables: tl.tuple,
    scratch: tl.tuple,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges the splits: one program for each row of each head, in their order in the scratch memory."""
    partial_at, stats_at = scratch
    job, sequence, program, scratch_row = _read_entry(tables, tl.program_id(0))
    group, rows = tl.load(sequence + table.GROUP), tl.load(sequence + table.SQ)
    head = program // (rows * group) * group + program % group
    work = Work(_bases(sequence), job, sequence, head, program // group % rows)
    slot, stride = (scratch_row + program).to(tl.int64), (tl.load(sequence + table.HEADS) * rows).to(tl.int64)
    partial = Splits(partial_at + slot * (4 * WIDTH), stride * (4 * WIDTH))
    merge_row(work, partial, Splits(stats_at + slot * 8, stride * 8), DTYPE, WIDTH, BLOCK, PDL)


@triton.jit
def _page_rows(
    work: Work, operand: tl.constexpr, size: tl.constexpr, offset: tl.tensor, dim: tl.tensor
) -> tl.tuple:
    """What `_load_keys` needs of K or V. Offsets inside a tile have 32 bits, which spares many registers."""
    width = wk.job_int(work, size) // table.ALIGN * table.ALIGN
    return wk.address(work, operand, wk.key_head(work), 0), width, tl.expand_dims(offset, -1), dim


@triton.jit
def _load_keys(rows: tl.tuple, in_pool: wk.KeyLocation, count: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Loads a tile of K or V from a page. Rows past the first `count` are zeros, whatever the page holds."""
    start, width, row, dim = rows
    first = wk.vector_pointer(
        start + in_pool.page_offset + in_pool.row * width * (DTYPE.primitive_bitwidth // 8), DTYPE
    )
    return tl.load(first + (row * width + dim), mask=(row < count) & (dim < width), other=0.0)


@triton.jit
def _bases(sequence: tl.tensor) -> tl.tuple:
    """`Work.bases` for this sequence: the byte offsets in its record, in the order of `table`'s operands."""
    q, out, lse = (
        _byte_offset(sequence, records.Q_AT),
        _byte_offset(sequence, records.OUT_AT),
        _byte_offset(sequence, records.LSE_AT),
    )
    new_k, new_v, none = (
        _byte_offset(sequence, records.K_AT),
        _byte_offset(sequence, records.V_AT),
        tl.zeros((), tl.int64),
    )
    return q, out, lse, none, none, none, new_k, new_v, none, none, none, none, none, none, none, none, none


@triton.jit
def _byte_offset(sequence: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(sequence + field).to(tl.int64)


@triton.jit
def _append(work: Work, pages: wk.PageTable, dim: tl.tensor, DTYPE: tl.constexpr) -> None:
    """Writes the step's new tokens to their pages.

    Every program of a key head writes all of them, the same bytes, so that none has to wait for another.
    """
    count, key_head = tl.load(work.sequence + records.NEW_KEYS), wk.key_head(work)
    for first in range(0, count, 8):
        token = first + tl.arange(0, 8)
        live, key = token < count, tl.load(work.sequence + table.SK) - count + token
        page, row, _ = wk.find_key(pages, key, live)
        in_k = live[:, None] & sc.within(work, table.HEAD_DIM, dim)
        in_v = live[:, None] & sc.within(work, table.V_HEAD_DIM, dim)
        k = tl.load(sc.tile_pointers(work, records.NEW_K, key_head, token, dim, DTYPE), mask=in_k)
        v = tl.load(sc.tile_pointers(work, records.NEW_V, key_head, token, dim, DTYPE), mask=in_v)
        tl.store(
            wk.vector_pointer(wk.address(work, table.K, key_head, row) + page, DTYPE)[:, None] + dim,
            k,
            mask=in_k,
        )
        tl.store(
            wk.vector_pointer(wk.address(work, table.V, key_head, row) + page, DTYPE)[:, None] + dim,
            v,
            mask=in_v,
        )
    tl.debug_barrier()


@triton.jit
def _read_entry(tables: tl.tuple, index: tl.tensor) -> tl.tuple:
    """A program's job and record, its index among that sequence's programs, and the sequence's first row of
    scratch memory.
    """
    jobs, sequences, entries = tables
    entry = wk.pointer(entries, tl.int32) + index.to(tl.int64) * records.ENTRY_FIELDS
    job = wk.pointer(jobs, tl.int64) + tl.load(entry + records.JOB) * table.JOB_FIELDS
    sequence = wk.pointer(sequences, tl.int32) + tl.load(entry + records.RECORD)
    return job, sequence, index - tl.load(entry + records.FIRST), tl.load(entry + records.SCRATCH_ROW)


@triton.jit
def _apply_mask_values(
    scores: tl.tensor,
    work: Work,
    head: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Applies `mask_values` as it came: for a few rows, that costs less than launching `mask_tiles.py`."""
    masked_from = tl.load(work.sequence + records.MASKED_FROM)
    if key + KEYS > masked_from:
        keys = key + column
        covered = (keys >= masked_from) & (keys < tl.load(work.sequence + table.SK))
        rows = wk.pointer(wk.address(work, table.MASK_BITS, head, row), tl.int8)[:, None]
        offsets = (keys - masked_from).to(tl.int64) * tl.load(work.job + table.MASK_STEP)
        visible = tl.load(rows + offsets, mask=wk.is_live(work, row)[:, None] & covered, other=1)
        scores = tl.where(visible != 0, scores, NEG_INF)
    return scores
