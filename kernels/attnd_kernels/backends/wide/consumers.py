"""The two consumer warpgroups. The first takes QK and the softmax; each sums half of the values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnd_kernels.backends.decode import records
from attnd_kernels.backends.decode import rows as qr
from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table, triton_compat
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import LOG2_E, LOWEST
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.backends.hopper.ptx import warp_any
from attnd_kernels.backends.wide import shared as sm
from attnd_kernels.backends.wide.shared import COPIED, HALF, SharedStorage

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
OUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
# A row keeps its maximum until a score passes it by this much, so the output seldom needs a rescale. A weight
# is then at most e^4.
SLACK = gl.constexpr(4.0)


@gluon.jit
def score_and_sum(
    shared: SharedStorage,
    rows: qr.QueryRows,
    begin: gl.tensor,
    end: gl.tensor,
    partial_at: gl.tensor,
    stats_at: gl.tensor,
    C: gl.constexpr,
) -> None:
    """The first consumer. The two addresses are those of the tile's first row in scratch memory."""
    work = rows.walk.work
    _load_queries(shared, work, C)
    scale = wk.job_float(work, table.SCALE)
    row_max = gl.full((C.rows,), LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.zeros((C.rows,), gl.float32, gl.SliceLayout(1, SCORES))
    out = gl.zeros((C.rows, HALF), gl.float32, OUT)
    for n in range(end - begin):
        step = n if C.latent else 2 * n
        keys = qr.tile_keys(rows.walk, begin + n, gl.arange(0, C.keys, gl.SliceLayout(0, SCORES)), C)
        scores = qr.apply_biases_and_masks(_score(shared, step, C) * scale, rows, keys, C)

        tile_max = gl.max(scores, 1)
        new_max = gl.where(tile_max > row_max + SLACK, tile_max, row_max)
        weights, rescale = (
            gl.exp2((scores - new_max[:, None]) * LOG2_E),
            gl.exp2((row_max - new_max) * LOG2_E),
        )
        narrow = weights.to(C.dtype)
        sm.acquire_weights()
        shared.weights.store(narrow)
        shared.factors.store(rescale)
        sm.commit_weights()

        if not C.latent:
            step += 1
            sm.consumer_wait(shared, step)
        operand = gl.convert_layout(narrow, gl.DotOperandLayout(0, OUT, 2), assert_trivial=True)
        out = warpgroup_mma(
            operand, sm.half_of(shared, step, 0), _rescaled(out, _by_out_row(rescale)), is_async=True
        )
        row_max, row_sum = new_max, gl.fma(row_sum, rescale, gl.sum(weights, 1))
        out, _ = warpgroup_mma_wait(0, (out, operand))
        sm.consumer_release(step, C)

    if wk.is_split(work):
        stats = wk.pointer(stats_at, gl.float32) + 2 * gl.arange(0, C.rows, gl.SliceLayout(1, SCORES))
        gl.store(stats, row_max, mask=wk.is_live(work, rows.row))
        gl.store(stats + 1, row_sum, mask=wk.is_live(work, rows.row))
        normaliser = gl.full_like(row_sum, 1.0)
    else:
        epilogue_args = sc.read_epilogue_args(work, rows.head)
        normaliser = sc.finalize_softmax(work, epilogue_args, rows.head, rows.row, row_max, row_sum)
    sm.acquire_weights()
    shared.factors.store(normaliser)
    sm.commit_weights()
    _store_half(shared, work, out * _by_out_row(normaliser)[:, None], partial_at, 0, C)


@gluon.jit
def sum_second_half(
    shared: SharedStorage, work: Work, tiles: gl.tensor, partial_at: gl.tensor, C: gl.constexpr
) -> None:
    out = gl.zeros((C.rows, HALF), gl.float32, OUT)
    for n in range(tiles):
        step = n if C.latent else 2 * n + 1
        sm.consumer_wait(shared, step)
        sm.next_weights()
        out = _rescaled(out, shared.factors.load(gl.SliceLayout(1, OUT)))
        out = warpgroup_mma(shared.weights, sm.half_of(shared, step, 1), out)
        sm.consumer_release(step, C)
    sm.next_weights()
    _store_half(shared, work, out * shared.factors.load(gl.SliceLayout(1, OUT))[:, None], partial_at, 1, C)


@gluon.jit
def _load_queries(shared: SharedStorage, work: Work, C: gl.constexpr) -> None:
    head, row = qr.locate(work, gl.arange(0, C.rows, gl.SliceLayout(1, COPIED)), C)
    starts, live = wk.address(work, table.Q, head, row), wk.is_live(work, row)
    main_width = wk.job_int(work, records.MAIN_WIDTH)
    for half in gl.static_range(2):
        sm.copy_rows(shared.q.index(half), starts, live, half * HALF, main_width)
    if C.tail:
        tail_width = wk.job_int(work, table.HEAD_DIM) - main_width
        sm.copy_rows(shared.q_tail, starts + main_width * C.size, live, 0, tail_width)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    triton_compat.barrier()


@gluon.jit
def _score(shared: SharedStorage, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    sm.consumer_wait(shared, step)
    scores = gl.zeros((C.rows, C.keys), gl.float32, SCORES)
    for half in gl.static_range(2):
        k = sm.half_of(shared, step, half).permute((1, 0))
        scores = warpgroup_mma(shared.q.index(half), k, scores, use_acc=half > 0, is_async=True)
    if C.tail:
        scores = warpgroup_mma(
            shared.q_tail, shared.tails.index(step & 1).permute((1, 0)), scores, is_async=True
        )
    scores = warpgroup_mma_wait(0, (scores,))
    if not C.latent:
        sm.consumer_release(step, C)
    return scores


@gluon.jit
def _rescaled(out: gl.tensor, rescale: gl.tensor) -> gl.tensor:
    if warp_any(rescale != 1.0):
        out *= rescale[:, None]
    return out


@gluon.jit
def _store_half(
    shared: SharedStorage,
    work: Work,
    out: gl.tensor,
    partial_at: gl.tensor,
    half: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if wk.is_split(work):
        offset = gl.arange(0, C.rows, gl.SliceLayout(1, OUT))
        dim = half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, OUT))[None, :]
        partial = wk.vector_pointer(partial_at + offset * (4 * C.width), gl.float32)[:, None] + dim
        gl.store(partial, out, mask=wk.is_live(work, qr.locate(work, offset, C).row)[:, None])
    else:  # through shared memory, so that each thread stores 16 bytes
        shared.q.index(half).store(out.to(C.dtype))
        triton_compat.barrier()
        head, row = qr.locate(work, gl.arange(0, C.rows, gl.SliceLayout(1, COPIED)), C)
        column = half * HALF + gl.arange(0, HALF, gl.SliceLayout(0, COPIED))[None, :]
        stored = wk.is_live(work, row)[:, None] & sc.within(work, table.V_HEAD_DIM, column)
        pointers = sc.tile_pointers(work, table.OUT, head, row, column, C.dtype)
        gl.store(pointers, shared.q.index(half).load(COPIED), mask=stored)


@gluon.jit
def _by_out_row(by_row: gl.tensor) -> gl.tensor:
    return gl.convert_layout(by_row, gl.SliceLayout(1, OUT), assert_trivial=True)
