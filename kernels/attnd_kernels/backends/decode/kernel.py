"""One program for each split of each key head's keys, with all its query heads' rows in one tile.

A step's lengths are new every time, so its tables must be cheap to make. A sequence is one record, which
holds its pages too; all its entries in the work table are the same, and a program works out the rest.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from attnd_kernels.backends.decode import records
from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.merge import merge_row
from attnd_kernels.backends.gpu.scores import HIDDEN, LOG2_E, LOWEST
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
    SHARES: tl.constexpr,
    WIDTH: tl.constexpr,
    RICH: tl.constexpr,
    PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`scratch` has the addresses of the splits' outputs and sums. The launch starts at entry `first`."""
    if EARLY:
        gdc_launch_dependents()
    job, sequence, place, part = _read_entry(tables, first + tl.program_id(0))
    group = tl.load(sequence + table.GROUP)
    key_heads, packed_rows = tl.load(sequence + table.HEADS) // group, tl.load(sequence + table.SQ) * group
    row_tiles, splits = tl.cdiv(packed_rows, ROWS), tl.load(sequence + table.SPLITS)
    # Key heads go fastest, since they lie side by side in a page.
    key_head, row_tile, split = (
        place % key_heads,
        place // key_heads % row_tiles,
        place // key_heads // row_tiles,
    )
    work = Work(_bases(sequence), job, sequence, key_head * group, row_tile * ROWS)

    head, row = wk.locate(work, tl.arange(0, ROWS), True)
    live, dim = wk.is_live(work, row), tl.arange(0, WIDTH)[None, :]
    q_pointers = sc.tile_pointers(work, table.Q, head, row, dim, DTYPE)
    q = tl.load(q_pointers, mask=live[:, None] & sc.within(work, table.HEAD_DIM, dim), other=0.0)
    _append(work, dim, DTYPE)
    walk = wk.share_walk(wk.whole_walk(work, ROWS, KEYS, True, False), split, splits)
    scale, interior = wk.job_float(work, table.SCALE), tiles.interior(work, ROWS)
    length, position = tl.load(sequence + table.SK), (row + tl.load(sequence + table.SHIFT))[:, None]
    slopes = wk.pointer(wk.address(work, table.SLOPES, head, 0), tl.float32)
    slope = tl.load(slopes, mask=wk.has(work, table.SLOPES), other=0.0)[:, None]

    offset = tl.arange(0, KEYS)
    maximum, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    if SHARES > 1:  # each warp has a softmax of its own over its share of each tile, and waits for no other
        offset = tl.arange(0, SHARES)[:, None] * (KEYS // SHARES) + tl.arange(0, KEYS // SHARES)[None, :]
        q = tl.broadcast_to(q[None], (SHARES, ROWS, WIDTH))
        out = tl.broadcast_to(out[None], (SHARES, ROWS, WIDTH))
        maximum = tl.broadcast_to(maximum[None], (SHARES, ROWS))
        total = tl.broadcast_to(total[None], (SHARES, ROWS))
    column = tl.expand_dims(offset, -2)
    k_rows = _page_rows(work, table.K, table.HEAD_DIM, offset, dim)
    v_rows = _page_rows(work, table.V, table.V_HEAD_DIM, offset, dim)

    for step in range(walk.steps):
        key = wk.key_tile(walk, step, KEYS, False)[0]
        in_pool = wk.find_key((sequence + records.PAGES, True), key, True)
        k = _load_keys(k_rows, in_pool, length - key, DTYPE)
        v = _load_keys(v_rows, in_pool, length - key, DTYPE)
        scores = (
            tl.dot(q, tl.trans(k, 0, 2, 1) if SHARES > 1 else tl.trans(k), input_precision=PRECISION) * scale
        )
        if RICH:
            scores = tiles.change(scores, work, head, row, key, column)
            scores = _hide_masked(scores, work, head, row, key, column, KEYS)
        else:  # with no ALiBi the slope is 0, which costs less than a kernel more
            scores -= slope * tl.abs(key + column - position).to(tl.float32)
        scores = tiles.hide_edges(scores, work, row, key, column, interior, KEYS)
        weights, decay, maximum, total = tiles.weigh(scores, maximum, total)
        out = tiles.add_values(out, weights, decay, v, PRECISION)

    if SHARES > 1:
        top = tl.max(maximum, 0)
        decay = tl.exp2((maximum - top[None, :]) * LOG2_E)
        maximum, total, out = top, tl.sum(total * decay, 0), tl.sum(out * decay[:, :, None], 0)
    if splits > 1:
        slot = part + ((split * key_heads + key_head) * packed_rows + work.row + tl.arange(0, ROWS)).to(
            tl.int64
        )
        stats = wk.pointer(scratch[1] + slot * 8, tl.float32)
        tl.store(stats, maximum, mask=live)
        tl.store(stats + 1, total, mask=live)
        partial = wk.vector_pointer(scratch[0] + slot * (4 * WIDTH), tl.float32)
        tl.store(partial[:, None] + dim, out, mask=live[:, None])
    else:
        out *= sc.finish(work, sc.read_ending(work, head), head, row, maximum, total)[:, None]
        stored = live[:, None] & sc.within(work, table.V_HEAD_DIM, dim)
        tl.store(sc.tile_pointers(work, table.OUT, head, row, dim, DTYPE), out.to(DTYPE), mask=stored)


@triton.jit
def merge_kernel(
    tables: tl.tuple,
    scratch: tl.tuple,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program for each row of each head, in the order of a split's rows of the scratch."""
    job, sequence, place, part = _read_entry(tables, tl.program_id(0))
    group, rows = tl.load(sequence + table.GROUP), tl.load(sequence + table.SQ)
    head = place // (rows * group) * group + place % group
    work = Work(_bases(sequence), job, sequence, head, place // group % rows)
    slot, stride = (part + place).to(tl.int64), (tl.load(sequence + table.HEADS) * rows).to(tl.int64)
    partial = scratch[0] + slot * (4 * WIDTH), stride * (4 * WIDTH)
    merge_row(work, partial, (scratch[1] + slot * 8, stride * 8), DTYPE, WIDTH, BLOCK, EARLY)


@triton.jit
def _page_rows(
    work: Work, operand: tl.constexpr, size: tl.constexpr, offset: tl.tensor, dim: tl.tensor
) -> tl.tuple:
    """What `_load_keys` needs of K or V. Offsets inside a tile have 32 bits, which spares many registers."""
    width = wk.job_int(work, size) // table.ALIGN * table.ALIGN
    return wk.address(work, operand, wk.key_head(work), 0), width, tl.expand_dims(offset, -1), dim


@triton.jit
def _load_keys(rows: tl.tuple, in_pool: tl.tuple, count: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rows past the first `count` are zeros, whatever the page holds there."""
    start, width, row, dim = rows
    first = wk.vector_pointer(
        start + in_pool[0] + in_pool[1] * width * (DTYPE.primitive_bitwidth // 8), DTYPE
    )
    return tl.load(first + (row * width + dim), mask=(row < count) & (dim < width), other=0.0)


@triton.jit
def _bases(sequence: tl.tensor) -> tl.tuple:
    """What the record adds to each of the job's addresses, in the order of the operands."""
    q, out, lse = (
        _place(sequence, records.Q_AT),
        _place(sequence, records.OUT_AT),
        _place(sequence, records.LSE_AT),
    )
    new_k, new_v, none = (
        _place(sequence, records.K_AT),
        _place(sequence, records.V_AT),
        tl.zeros((), tl.int64),
    )
    return q, out, lse, none, none, none, new_k, new_v, none, none, none, none, none, none


@triton.jit
def _place(sequence: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(sequence + field).to(tl.int64)


@triton.jit
def _append(work: Work, dim: tl.tensor, DTYPE: tl.constexpr) -> None:
    """Each program of a key head writes all its new tokens, the same bytes, so none waits for another."""
    count, key_head = tl.load(work.sequence + records.NEW_KEYS), wk.key_head(work)
    for first in range(0, count, 8):
        token = first + tl.arange(0, 8)
        live, key = token < count, tl.load(work.sequence + table.SK) - count + token
        page, row = wk.find_key((work.sequence + records.PAGES, True), key, live)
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
    """Its job and sequence, its place among that sequence's entries, and their first row of scratch."""
    entry = wk.pointer(tables[2], tl.int32) + index.to(tl.int64) * records.ENTRY_FIELDS
    job = wk.pointer(tables[0], tl.int64) + tl.load(entry + records.JOB) * table.JOB_FIELDS
    sequence = wk.pointer(tables[1], tl.int32) + tl.load(entry + records.RECORD)
    return job, sequence, index - tl.load(entry + records.FIRST), tl.load(entry + records.SCRATCH_ROW)


@triton.jit
def _hide_masked(
    scores: tl.tensor,
    work: Work,
    head: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    column: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Reads `mask_values` as it came: a few rows of it cost less than a launch to digest them."""
    masked_from = tl.load(work.sequence + records.MASKED_FROM)
    if key + KEYS > masked_from:
        keys = key + column
        covered = (keys >= masked_from) & (keys < tl.load(work.sequence + table.SK))
        rows = wk.pointer(wk.address(work, table.MASK_BITS, head, row), tl.int8)[:, None]
        offsets = (keys - masked_from).to(tl.int64) * tl.load(work.job + table.MASK_STEP)
        visible = tl.load(rows + offsets, mask=wk.is_live(work, row)[:, None] & covered, other=1)
        scores = tl.where(visible != 0, scores, HIDDEN)
    return scores
