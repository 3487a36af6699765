"""One program for each tile of rows: an online softmax over the key tiles that the tile can see.

A RICH kernel also takes softcap, biases, `mask_values`, `probs` and pages. Each is switched on by the
job, at run time, so requests that use different ones share a launch.
"""

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST
from attnd_kernels.backends.gpu.work import Walk, Work
from attnd_kernels.backends.portable import tiles


@triton.jit
def portable_kernel(
    tables: tl.tuple,
    bases: tl.tuple,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    RICH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    work = wk.read_work(tables, bases, tl.program_id(0))
    head, row = wk.locate(work, tl.arange(0, ROWS), True)
    live, dim = wk.is_live(work, row), tl.arange(0, WIDTH)[None, :]
    q_pointers = sc.tile_pointers(work, table.Q, head, row, dim, DTYPE)
    q = tl.load(q_pointers, mask=live[:, None] & sc.within(work, table.HEAD_DIM, dim), other=0.0)
    masked = wk.has(work, table.MASK_TILES) if RICH else False
    walk = wk.plan_walk(work, ROWS, KEYS, True, masked)
    k_rows = tiles.key_rows(work, table.K, table.HEAD_DIM, dim)
    v_rows = tiles.key_rows(work, table.V, table.V_HEAD_DIM, dim)
    pages = wk.find_pages(work) if RICH else (work.sequence, False)
    rows = q, head, row, wk.job_float(work, table.SCALE), tiles.interior(work, ROWS), pages

    maximum, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(walk.steps):
        key, place, scores = _scores(work, walk, step, rows, k_rows, masked, KEYS, RICH, PRECISION)
        weights, decay, maximum, total = tiles.weigh(scores, maximum, total)
        out = tiles.add_values(
            out, weights, decay, tiles.load_keys(v_rows, key, place, KEYS, DTYPE), PRECISION
        )

    stored = live[:, None] & sc.within(work, table.V_HEAD_DIM, dim)
    if tl.load(work.sequence + table.SPLITS) > 1:
        sc.store_stats(work, head, row, maximum, total, live)
        tl.store(sc.tile_pointers(work, table.PARTIAL, head, row, dim, tl.float32), out, mask=stored)
    else:
        factor = sc.finish(work, sc.read_ending(work, head), head, row, maximum, total)[:, None]
        tl.store(
            sc.tile_pointers(work, table.OUT, head, row, dim, DTYPE), (out * factor).to(DTYPE), mask=stored
        )
        if RICH:  # noqa: SIM102 (one test is made when compiling, the other when running)
            if wk.has(work, table.PROBS):
                probs = wk.pointer(wk.address(work, table.PROBS, head, row), tl.float32)[:, None]
                for step in tl.range(walk.steps, num_stages=1):
                    key, _, scores = _scores(work, walk, step, rows, k_rows, masked, KEYS, RICH, PRECISION)
                    keys = key + tl.arange(0, KEYS)[None, :]
                    inside = live[:, None] & (keys < tl.load(work.sequence + table.SK))
                    tl.store(
                        probs + keys, tl.exp2((scores - maximum[:, None]) * LOG2_E) * factor, mask=inside
                    )


@triton.jit
def _scores(
    work: Work,
    walk: Walk,
    step: tl.tensor,
    rows: tl.tuple,
    k_rows: tl.tuple,
    masked: tl.tensor,
    KEYS: tl.constexpr,
    RICH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """A step's first key, that key's place, and the step's finished scores."""
    q, head, row, scale, interior, pages = rows
    key, mixed = wk.key_tile(walk, step, KEYS, masked)
    column, place = tl.arange(0, KEYS)[None, :], wk.find_key(pages, key, True)
    k = tiles.load_keys(k_rows, key, place, KEYS, q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale
    if RICH:
        scores = tiles.change(scores, work, head, row, key, column)
        if mixed:
            scores = sc.hide_masked(scores, work, head, row, key, column)
    return key, place, tiles.hide_edges(scores, work, row, key, column, interior, KEYS)
