"""FlashAttention-2's forward pass: one program for each work tile, with an online softmax over its key tiles.

A RICH kernel also takes softcap, biases, mask tensors, `probs` and pages. The job switches each on at run
time, so requests that use different ones share a launch.
"""

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import positions, sparse, table
from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST
from attnd_kernels.backends.gpu.work import KeyTiles, Work
from attnd_kernels.backends.portable import tiles


@triton.jit
def portable_kernel(
    tables: tl.tuple,
    bases: tl.tuple,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    RICH: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    work = wk.read_work(tables, bases, tl.program_id(0))
    head, row = wk.locate(work, tl.arange(0, ROWS), True)
    live, dim = wk.is_live(work, row), tl.arange(0, WIDTH)[None, :]
    q_pointers = sc.tile_pointers(work, table.Q, head, row, dim, DTYPE)
    q = tl.load(q_pointers, mask=live[:, None] & sc.within(work, table.HEAD_DIM, dim), other=0.0)
    masked = wk.has(work, table.MASK_TILES) if RICH else False
    if POSITIONS:
        first_key, unmasked_start, unmasked_stop = positions.find_spans(work, row)
        unmasked = tiles.KeySpan(unmasked_start, unmasked_stop)
    else:
        first_key, unmasked = 0, tiles.unmasked_keys(work, ROWS)
    key_tiles = wk.find_key_tiles(work, ROWS, KEYS, True, masked, first_key)
    k_rows = tiles.key_rows(work, table.K, table.HEAD_DIM, dim)
    v_rows = tiles.key_rows(work, table.V, table.V_HEAD_DIM, dim)
    pages = wk.find_pages(work) if RICH else wk.PageTable(work.sequence, False, 0, 0)
    rows = q, head, row, wk.job_float(work, table.SCALE), unmasked, pages

    row_max, row_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    for iteration in range(key_tiles.iterations):
        key, place, scores = _scores(
            work, key_tiles, iteration, rows, k_rows, masked, KEYS, TAIL, RICH, POSITIONS, PRECISION
        )
        weights, rescale, row_max, row_sum = tiles.online_softmax(scores, row_max, row_sum)
        out = tiles.accumulate_pv(
            out, weights, rescale, tiles.load_keys(v_rows, key, place, KEYS, DTYPE), PRECISION
        )

    stored = live[:, None] & sc.within(work, table.V_HEAD_DIM, dim)
    if wk.is_split(work):
        sc.store_stats(work, head, row, row_max, row_sum, live)
        tl.store(sc.tile_pointers(work, table.PARTIAL, head, row, dim, tl.float32), out, mask=stored)
    else:
        normaliser = sc.finalize_softmax(
            work, sc.read_epilogue_args(work, head), head, row, row_max, row_sum
        )[:, None]
        tl.store(
            sc.tile_pointers(work, table.OUT, head, row, dim, DTYPE),
            (out * normaliser).to(DTYPE),
            mask=stored,
        )
        if RICH:  # noqa: SIM102 (this test is made at compile time, the next at run time)
            if wk.has(work, table.PROBS):
                probs = wk.pointer(wk.address(work, table.PROBS, head, row), tl.float32)[:, None]
                for iteration in tl.range(key_tiles.iterations, num_stages=1):
                    key, _, scores = _scores(
                        work,
                        key_tiles,
                        iteration,
                        rows,
                        k_rows,
                        masked,
                        KEYS,
                        TAIL,
                        RICH,
                        POSITIONS,
                        PRECISION,
                    )
                    keys = key + tl.arange(0, KEYS)[None, :]
                    inside = live[:, None] & (keys < tl.load(work.sequence + table.SK))
                    tl.store(
                        probs + keys, tl.exp2((scores - row_max[:, None]) * LOG2_E) * normaliser, mask=inside
                    )


@triton.jit
def _scores(
    work: Work,
    key_tiles: KeyTiles,
    iteration: tl.tensor,
    rows: tl.tuple,
    k_rows: tl.tuple,
    masked: tl.tensor,
    KEYS: tl.constexpr,
    TAIL: tl.constexpr,
    RICH: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """An iteration's first key, that key's location, and the tile's scores after the bias and masks."""
    q, head, row, scale, unmasked, pages = rows
    key, partial = wk.key_tile(key_tiles, iteration, KEYS, masked)
    column, place = tl.arange(0, KEYS)[None, :], wk.find_key(pages, key, True)
    k = tiles.load_keys(k_rows, key, place, KEYS, q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    if TAIL:  # the columns of q and k that lie past the widest tile
        dim = q.shape[1] + tl.arange(0, TAIL)[None, :]
        inside = wk.is_live(work, row)[:, None] & sc.within(work, table.HEAD_DIM, dim)
        q_tail = tl.load(sc.tile_pointers(work, table.Q, head, row, dim, q.dtype), mask=inside, other=0.0)
        k_tail = tiles.load_keys(
            tiles.key_rows(work, table.K, table.HEAD_DIM, dim), key, place, KEYS, q.dtype
        )
        scores += tl.dot(q_tail, tl.trans(k_tail), input_precision=PRECISION)
    scores *= scale
    if RICH:
        scores = tiles.apply_softcap_and_bias(scores, work, head, row, key, column, POSITIONS)
        if (partial & table.PARTIAL_VALUES) != 0:
            scores = sc.apply_mask_values(scores, work, head, row, key, column)
        if (partial & table.PARTIAL_SPARSE) != 0:
            scores = sparse.apply_sparse_masks(scores, work, head, row, key, column, KEYS)
    return key, place, tiles.apply_range_mask(scores, work, row, key, column, unmasked, KEYS, POSITIONS)
