"""Flash-decoding: one program for each split of each key head, with packed GQA.

A decode step's lengths are new every time, so its tables must be cheap to make. A sequence is one record,
which holds its page table too. Its entries in the work table are all the same, but for a short last split's,
and each program works out its own key head, rows and split from its index.

With `key_indices`, each row has keys of its own. A work tile is then some heads of one row, and a key tile is
a run of that row's list.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnd_kernels.backends.decode import entries, masks, partials, records, storage
from attnd_kernels.backends.decode import rows as qr
from attnd_kernels.backends.decode.partials import Partial
from attnd_kernels.backends.decode.rows import QueryRows
from attnd_kernels.backends.decode.storage import Keys, Queries, Source
from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST, NEG_INF
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.backends.portable import tiles

SCANNED = tl.constexpr(32)  # key tiles that are tested against the sparse masks at once


@triton.jit
def decode_kernel(tables: tl.tuple, scratch: tl.tuple, first: tl.tensor, C: tl.constexpr) -> None:
    """`scratch` is a `records.Scratch`. The launch starts at entry `first` of the work table."""
    if C.pdl:
        gdc_launch_dependents()
    work, split, scratch_row = entries.read_assignment(tables, first + tl.program_id(0), C)
    span = tl.load(work.sequence + records.SPLIT_TILES)
    rows, q, source, end = _start(work, (split + 1) * span, C)
    head, row, live = rows.head, rows.row, wk.is_live(work, rows.row)
    total = _attend(rows, q, source, split * span, end, C)

    if wk.is_split(work):
        partials.store(scratch, scratch_row + tl.arange(0, C.rows), live, total)
    else:
        epilogue_args = sc.read_epilogue_args(work, head)
        normaliser = sc.finalize_softmax(work, epilogue_args, head, row, total.row_max, total.row_sum)
        dim = tl.arange(0, C.width)[None, :]
        out = sc.tile_pointers(work, table.OUT, head, row, dim, C.dtype)
        stored = live[:, None] & sc.within(work, table.V_HEAD_DIM, dim)
        tl.store(out, (partials.whole_out(total) * normaliser[:, None]).to(C.dtype), mask=stored)
        if C.probs:
            _add_probs(rows, q, source, end, total.row_max, normaliser, C)


@triton.jit
def spread_kernel(
    tables: tl.tuple, scratch: tl.tuple, first: tl.tensor, span: tl.tensor, C: tl.constexpr
) -> None:
    """Gives each program `span` key tiles instead of a split, and stores the partial of each tile apart."""
    if C.pdl:
        gdc_launch_dependents()
    work, part, scratch_row = entries.read_assignment(tables, first + tl.program_id(0), C)
    rows, q, source, end = _start(work, (part + 1) * span, C)
    live = wk.is_live(work, rows.row)
    step = tl.load(work.sequence + table.HEADS).to(tl.int64) * tl.load(work.sequence + table.SQ)
    slots = scratch_row - part * step + tl.arange(0, C.rows)  # of key tile 0

    for n in range(part * span, end):
        if C.sparse:  # it must skip the tiles that a whole split would, in case they hold a NaN
            tile = _attend(rows, q, source, n, n + 1, C)
        else:
            scores, _, keys, k = _scores(rows, q, source, n, C)
            tile = _own_softmax(scores, source, keys, k, C)
        partials.store(scratch, slots + n * step, live, tile)
    # The merge kernel reads as many tiles for every row as the sequence's last rows visit.
    stop = tl.minimum((part + 1) * span, tl.load(work.sequence + records.KEY_TILES))
    for n in range(tl.maximum(part * span, end), stop):
        partials.store(scratch, slots + n * step, live, partials.empty(C.rows, C.width, False))


@triton.jit
def prefix_kernel(tables: tl.tuple, scratch: tl.tuple, first: tl.tensor, C: tl.constexpr) -> None:
    """Takes the splits that several sequences share, with the rows of them all in its tiles.

    No mask hides any of those keys. Each row's arithmetic is that of `decode_kernel`, and so are its bits.
    It needs nothing from that kernel, so with programmatic dependent launch the two overlap.
    """
    if C.pdl:
        gdc_launch_dependents()
    index = first + tl.program_id(0)
    prefix = entries.entry_at(tables, index)
    members, program = tl.load(prefix + records.MEMBERS), index - tl.load(prefix + records.FIRST)
    leader = entries.read_entry(tables, members)
    group = tl.load(leader.sequence + table.GROUP)
    key_heads, own_rows = (
        tl.load(leader.sequence + table.HEADS) // group,
        tl.load(leader.sequence + table.SQ) * group,
    )
    all_rows = tl.load(prefix + records.MEMBER_COUNT) * own_rows
    # Programs that read the same keys are neighbours, so that all but one find them in the L2 cache.
    row_tiles = tl.cdiv(all_rows, C.rows)
    row_tile, key_head, split = (
        program % row_tiles,
        program // row_tiles % key_heads,
        program // row_tiles // key_heads,
    )
    work = entries.work_of(leader, key_head * group, 0)

    offset = row_tile * C.rows + tl.arange(0, C.rows)
    live, own_row = offset < all_rows, offset % own_rows
    member = entries.read_entry(tables, members + tl.where(live, offset // own_rows, 0))
    each, head, row = entries.work_of(member, work.head, 0), work.head + own_row % group, own_row // group
    q = storage.load_queries(
        work, wk.address(each, table.Q, head, row), live, wk.job_float(each, table.SCALE), C
    )
    alibi, source = qr.read_alibi(each, head, row), storage.find_source(work, C)
    has_alibi = tl.max(wk.has(each, table.SLOPES).to(tl.int32)) != 0

    span, total = tl.load(leader.sequence + records.SPLIT_TILES), partials.empty(C.rows, C.width, C.fp8)
    for n in range(split * span, (split + 1) * span):
        keys = storage.find_run(source, n * C.keys, tl.full((C.keys,), True, tl.int1))
        scores, k = storage.score_tile(q, source, keys, C)
        if has_alibi:
            scores = qr.apply_alibi(scores, alibi, n * C.keys + tl.arange(0, C.keys)[None, :])
        total = _add_tile(total, scores, source, keys, k, C)
    slot = (split * key_heads + key_head).to(tl.int64) * own_rows + own_row
    partials.store(scratch, member.scratch_row + slot, live, total)
    # The merge waits only for this kernel, so one of its programs must outlast `decode_kernel`.
    if tl.program_id(0) == tl.num_programs(0) - 1 if C.pdl else False:
        gdc_wait()


@triton.jit
def _start(work: Work, stop: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Loads the queries and appends the new tokens, for a program that takes no key tile from `stop` on.

    Returns the `QueryRows`, the `Queries`, the `Source`, and where its key tiles end.
    """
    rows, source = qr.find(work, tl.arange(0, C.rows), C), storage.find_source(work, C)
    scale = tl.full((C.rows,), wk.job_float(work, table.SCALE), tl.float32)
    addresses = wk.address(work, table.Q, rows.head, rows.row)
    q = storage.load_queries(work, addresses, wk.is_live(work, rows.row), scale, C)
    end = tl.minimum(stop, qr.count_key_tiles(rows.walk, C))
    if not C.listed:
        dim = tl.arange(0, C.width)[None, :]
        tail_dim = tl.arange(0, C.tail)[None, :] if C.tail else dim
        storage.append(work, source, qr.count_to_append(rows.walk, end, C), tl.arange(0, 8), dim, tail_dim, C)
        tl.debug_barrier()
    return rows, q, source, end


@triton.jit
def _attend(
    rows: QueryRows, q: Queries, source: Source, begin: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> Partial:
    """The mainloop, over those of the key tiles from `begin` to `end` that the sparse masks do not hide."""
    total = partials.empty(C.rows, C.width, C.fp8)
    if C.sparse and not C.listed:
        for first in range(begin, end, SCANNED):
            offset = tl.arange(0, SCANNED)
            starts = wk.key_tile(rows.walk.key_tiles, first + offset, C.keys, False).key[None, :]
            by_row = masks.sparse_shows(rows.walk.work, rows.head, rows.row, starts, C.keys)
            shown = tl.where(first + offset < end, tl.max(by_row.to(tl.int32), 0), 0)
            left = tl.sum(shown.to(tl.int64) << offset)  # a bit for each tile
            for _ in range(tl.sum(shown)):
                lowest = left & -left
                left ^= lowest
                exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
                scores, _, keys, k = _scores(rows, q, source, first + exponent, C)
                total = _add_tile(total, scores, source, keys, k, C)
    else:
        for n in range(begin, end):
            scores, _, keys, k = _scores(rows, q, source, n, C)
            total = _add_tile(total, scores, source, keys, k, C)
    return total


@triton.jit
def _scores(rows: QueryRows, q: Queries, source: Source, n: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Key tile `n`: its scores after the bias and masks, its keys' indices and places, and its part of K."""
    indices = qr.tile_keys(rows.walk, n, tl.arange(0, C.keys), C)
    if C.listed:
        keys = storage.find_each(source, indices.offset, indices.exists)
    else:
        keys = storage.find_run(source, indices.first, indices.exists)
    scores, k = storage.score_tile(q, source, keys, C)
    return qr.apply_biases_and_masks(scores, rows, indices, C), indices, keys, k


@triton.jit
def _add_tile(
    total: Partial, scores: tl.tensor, source: Source, keys: Keys, k: tl.tensor, C: tl.constexpr
) -> Partial:
    if C.folds:
        total = partials.fold(total, _own_softmax(scores, source, keys, k, C))
    else:
        v = storage.load_values(source, keys, k, C)
        weights, rescale, row_max, row_sum = tiles.online_softmax(scores, total.row_max, total.row_sum)
        out = tiles.accumulate_pv(total.out[0], weights, rescale, v, C.precision)
        total = Partial(row_max, row_sum, (out,))
    return total


@triton.jit
def _own_softmax(scores: tl.tensor, source: Source, keys: Keys, k: tl.tensor, C: tl.constexpr) -> Partial:
    """The partial of one key tile alone."""
    v = storage.load_values(source, keys, k, C)
    # A NaN counts as the largest, so that it reaches the row's sum by way of the fold.
    tile_max = tl.maximum(tl.max(tl.where(scores == scores, scores, -NEG_INF), 1), LOWEST)
    weights = tl.exp2((scores - tile_max[:, None]) * LOG2_E)
    tile_sum = tl.sum(weights, 1) if C.dtype == tl.float32 else _sum_in_any_order(weights)
    return Partial(tile_max, tile_sum, storage.weigh_values(weights, v, source, keys, C))


@triton.jit
def _sum_in_any_order(weights: tl.tensor) -> tl.tensor:
    """Sums each row of weights, from 0 to 1, as integers. So the bits do not depend on how the compiler deals
    a tile out to threads, which differs in `prefix_kernel`.
    """
    steps = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000  # of 2^-23, float32's spacing above 1
    return tl.sum(steps, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _add_probs(
    rows: QueryRows,
    q: Queries,
    source: Source,
    end: tl.tensor,
    row_max: tl.tensor,
    normaliser: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A key that is listed twice gets the sum. Its terms are equal, so their order changes no bit."""
    probs = wk.pointer(wk.address(rows.walk.work, table.PROBS, rows.head, rows.row), tl.float32)[:, None]
    for n in tl.range(end, num_stages=1):
        scores, indices, _, _ = _scores(rows, q, source, n, C)
        shown = wk.is_live(rows.walk.work, rows.row)[:, None] & (scores != NEG_INF)
        weights = tl.exp2((scores - row_max[:, None]) * LOG2_E) * normaliser[:, None]
        tl.atomic_add(probs + indices.offset[None, :], weights, mask=shown, sem="relaxed")
