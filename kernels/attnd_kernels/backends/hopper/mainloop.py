"""The consumer's mainloop: an online softmax over all the key tiles of all its work tiles.

Iteration `j` issues two asynchronous GEMMs: S(j) = Q K(j)^T, and O += P(j-1) V(j-1) for the key tile before.
It turns S(j) into the weights P(j) while the second GEMM runs. With ping-pong, a consumer issues its pair
only after the other has issued its own, so one's softmax overlaps the other's GEMMs. Time runs to the right:

  tensor cores | QK0(j) | PV0(j-1) | QK1(j) | PV1(j-1) | QK0(j+1) | PV0(j) | QK1(j+1) | PV1(j) |
  consumer 0   I        S--- softmax(j) --------------PI          S--- softmax(j+1) ----------PI
  consumer 1   --- softmax(j-1) --PI        S--- softmax(j) --------------PI          S--- softmax(j+1)

  I  `_issue_gemms` issues both GEMMs (QK0 and PV0 for consumer 0), then signals the other consumer.
  S  `_wait_scores` has S(j), and releases the stage of K(j) to its producer.
  P  `_wait_pv` has O, and releases the stage of V(j-1). O is then rescaled, if the row maximum moved.

The producers are not drawn: each runs as many tiles ahead as its pipeline has stages.

The pipeline does not drain between work tiles. A work tile's last PV is issued in the first iteration of the
next, and its epilogue runs there:

  iteration    | A, last         | B, first                     | B, second            |
  GEMMs        | QK(A) PV(A)     | QK(B) PV(A, last)            | QK(B) PV(B, first)   |
  then         | softmax(A)      | softmax(B), epilogue of A    | softmax(B)           |

The general loop, in `consume`, takes any key tile. The fast one, in `_unmasked_iterations`, takes only tiles
that need no mask, and has no branch but its loop's. `_rescaling_iterations` takes its place where logits are
widely spread. Keep them short: all that any warp runs for a work tile competes for the instruction cache.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table, triton_compat
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.hopper import pipeline, softmax
from attnd_kernels.backends.hopper.epilogue import finish_rows, store_output
from attnd_kernels.backends.hopper.layouts import (
    accumulator,
    as_operand,
    columns,
    heads_and_rows,
    pack_pairs,
    scale_rows,
)
from attnd_kernels.backends.hopper.pipeline import SharedStorage
from attnd_kernels.backends.hopper.ptx import barrier_arrive, barrier_arrive_now, barrier_sync, copy_registers
from attnd_kernels.backends.hopper.scores import apply_masks, fetch_bias, needs_range_mask, to_scores
from attnd_kernels.backends.hopper.tile_scheduler import WorkTile, key_tile, read_work_tile, wait_work_tile

CONSUMER_THREADS = gl.constexpr(256)  # of both warpgroups, which all arrive at a ping-pong barrier


class Progress(NamedTuple):
    """How far a consumer has come."""

    work_index: gl.tensor  # the work tiles that this program has finished
    kv_index: gl.tensor  # the key tiles that it has finished, which indexes the K, V and bias pipelines
    iteration: gl.tensor  # the key tiles that it has finished in this work tile


class InFlight(NamedTuple):
    """The accumulators of the two GEMMs that the tensor cores are working on."""

    qk: gl.tensor
    out: gl.tuple
    operand: gl.tensor  # P, which PV reads from registers: they must stay live until it ends


@gluon.jit
def consume(
    bases: gl.tuple, shared: SharedStorage, out_desc: gl.tuple, consumer: gl.tensor, C: gl.constexpr
) -> None:
    """Runs one consumer warpgroup until the tile scheduler has no more work. It has at least one tile."""
    if C.consumers == consumer + 1:  # consumer 0 goes first
        _ping_pong_arrive(shared, consumer, C)
    at = Progress(0, 0, 0)
    has_tile = _wait_queries(bases, shared, at.work_index, consumer, C)
    work_tile = read_work_tile(shared.work_tiles, at.work_index, bases, consumer, C)
    state, weights = softmax.initial_state(work_tile, C), softmax.no_weights(C)
    out = [gl.zeros([C.consumer_rows, width], gl.float32, accumulator(width)) for width in C.v_widths]
    normaliser, first_pv = gl.zeros_like(state.row_max), True
    pipeline.consumer_wait(shared.k, at.kv_index)

    # A program's first iteration has no earlier P. Its PV is issued all the same, and the result is dropped.
    while has_tile:
        first = at.iteration == 0
        in_flight = _issue_gemms(weights, out, first_pv, shared, at, consumer, C)
        if first & (at.work_index > 0):
            normaliser = finish_rows(work_tile, state, C)
            work_tile = read_work_tile(shared.work_tiles, at.work_index, bases, consumer, C)
            state = softmax.initial_state(work_tile, C)
        key, partial = key_tile(work_tile, at.iteration, C)
        scores = _wait_scores(in_flight, work_tile, key, shared, at, consumer, C)
        scores = apply_masks(scores, work_tile, key, partial, C)
        exponentials, state, rescale, gaps = softmax.update_with_rescale(scores, state, work_tile, C)
        out = _wait_pv(in_flight, shared, at)
        weights, first_pv = pack_pairs(exponentials, C.element), first
        if not first:
            out = scale_rows(out, rescale)
        elif at.work_index > 0:
            ended = read_work_tile(shared.work_tiles, at.work_index - 1, bases, consumer, C)
            store_output(ended, scale_rows(out, normaliser), shared.out, out_desc, consumer, C)

        at = Progress(at.work_index, at.kv_index + 1, at.iteration + 1)
        if _look_ahead(work_tile, at.iteration, C)[1]:
            if softmax.is_widely_spread(gaps, work_tile, C):
                weights, out, first_pv, state, at = _rescaling_iterations(
                    weights, out, first_pv, state, work_tile, shared, at, consumer, C
                )
            else:
                weights, out, first_pv, state, at = _unmasked_iterations(
                    weights, out, first_pv, state, work_tile, shared, at, consumer, C
                )
        if at.iteration >= work_tile.key_tiles.iterations:
            if C.q_stages > 1:
                pipeline.consumer_release(shared.q, at.work_index * C.consumers + consumer)
            at = Progress(at.work_index + 1, at.kv_index, 0)
            has_tile = _wait_queries(bases, shared, at.work_index, consumer, C)

    # The program's last work tile has no next one to run its last PV and its epilogue.
    _ping_pong_wait(shared, consumer, C)
    pv, operand = _issue_pv(weights, out, first_pv, shared, at.kv_index, C)
    _ping_pong_arrive(shared, consumer, C)
    work_tile = read_work_tile(shared.work_tiles, at.work_index - 1, bases, consumer, C)
    normaliser = finish_rows(work_tile, state, C)
    out = warpgroup_mma_wait(0, deps=pv + (operand,))[: len(pv)]  # noqa: RUF005 (Triton has no `*`)
    store_output(work_tile, scale_rows(out, normaliser), shared.out, out_desc, consumer, C)
    if C.tma_store:
        tma.store_wait(0)
    if consumer == 0:  # matches consumer 1's last arrival
        _ping_pong_wait(shared, consumer, C)


@gluon.jit
def _unmasked_iterations(
    weights: gl.tensor,
    out: gl.tuple,
    first_pv: gl.tensor,
    state: softmax.SoftmaxState,
    work_tile: WorkTile,
    shared: SharedStorage,
    at: Progress,
    consumer: gl.tensor,
    C: gl.constexpr,
) -> gl.tuple:
    """The fast loop: it takes key tiles for as long as they need no mask, and keeps the row maximum stale.

    A warp whose weights overflow the stale row maximum leaves the inner loop, without the other warps, and
    redoes that tile's softmax with a rescale.
    """
    key, unmasked = _look_ahead(work_tile, at.iteration, C)[0], True
    while unmasked:
        scores, sums, overflowed = _zero_scores(C), gl.zeros_like(state.sums), False
        stays = unmasked
        while stays:
            in_flight = _issue_gemms(weights, out, first_pv, shared, at, consumer, C)
            scores = _wait_scores(in_flight, work_tile, key, shared, at, consumer, C)
            state = softmax.with_sums(state, sums)
            key, unmasked = _look_ahead(work_tile, at.iteration + 1, C)
            weights, sums, overflowed = softmax.update_with_stale_max(scores, state, C)
            out = _wait_pv(in_flight, shared, at)
            # The new P moves into the registers of the old P, which PV has now finished reading.
            weights, first_pv = copy_registers(weights), False
            at, stays = Progress(at.work_index, at.kv_index + 1, at.iteration + 1), unmasked & ~overflowed
        if overflowed:
            exponentials, state, rescale, _ = softmax.update_with_rescale(scores, state, work_tile, C)
            weights, out = pack_pairs(exponentials, C.element), scale_rows(out, rescale)
        else:
            state = softmax.with_sums(state, sums)
    return weights, out, first_pv, state, at


@gluon.jit
def _rescaling_iterations(
    weights: gl.tensor,
    out: gl.tuple,
    first_pv: gl.tensor,
    state: softmax.SoftmaxState,
    work_tile: WorkTile,
    shared: SharedStorage,
    at: Progress,
    consumer: gl.tensor,
    C: gl.constexpr,
) -> gl.tuple:
    """As `_unmasked_iterations`, for widely spread logits: each tile raises the row maximum."""
    key, unmasked = _look_ahead(work_tile, at.iteration, C)[0], True
    while unmasked:
        in_flight = _issue_gemms(weights, out, first_pv, shared, at, consumer, C)
        scores = _wait_scores(in_flight, work_tile, key, shared, at, consumer, C)
        key, unmasked = _look_ahead(work_tile, at.iteration + 1, C)
        exponentials, state, rescale, _ = softmax.update_with_rescale(scores, state, work_tile, C)
        out = scale_rows(_wait_pv(in_flight, shared, at), rescale)
        weights, first_pv = pack_pairs(exponentials, C.element), False
        at = Progress(at.work_index, at.kv_index + 1, at.iteration + 1)
    return weights, out, first_pv, state, at


@gluon.jit
def _zero_scores(C: gl.constexpr) -> gl.tensor:
    return gl.zeros([C.consumer_rows, C.keys], gl.float32, accumulator(C.keys))


@gluon.jit
def _look_ahead(work_tile: WorkTile, iteration: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """An iteration's first key, and whether the fast loop may take it: it exists and needs no mask."""
    key, partial = key_tile(
        work_tile, gl.minimum(iteration, work_tile.key_tiles.iterations - 1) if C.masked else iteration, C
    )
    unmasked = (
        (iteration < work_tile.key_tiles.iterations) & ~needs_range_mask(work_tile, key, C) & (partial == 0)
    )
    # Right of the diagonal each tile outscores the last, which would overflow a stale row maximum.
    if C.bias == table.ALIBI:
        unmasked &= key <= wk.locate(work_tile.work, 0, C.pack_gqa).row + work_tile.shift - C.keys
    return key, unmasked


@gluon.jit
def _issue_gemms(
    weights: gl.tensor,
    out: gl.tuple,
    first_pv: gl.tensor,
    shared: SharedStorage,
    at: Progress,
    consumer: gl.tensor,
    C: gl.constexpr,
) -> InFlight:
    """Issues this tile's QK and the previous tile's PV."""
    _ping_pong_wait(shared, consumer, C)
    q_stage = consumer if C.pack_gqa else pipeline.stage_of(shared.q, at.work_index * C.consumers + consumer)
    qk = _issue_qk(shared, q_stage, at.kv_index, C)
    pv, operand = _issue_pv(weights, out, first_pv, shared, at.kv_index, C)
    _ping_pong_arrive(shared, consumer, C)
    triton_compat.barrier()  # Triton needs a barrier in each loop, and here it costs nothing
    return InFlight(qk, pv, operand)


@gluon.jit
def _wait_scores(
    in_flight: InFlight,
    work_tile: WorkTile,
    key: gl.tensor,
    shared: SharedStorage,
    at: Progress,
    consumer: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """Waits for QK, releases its operands' stages, and applies the softcap and the bias."""
    bias = fetch_bias(shared.bias, at.kv_index, consumer, C)
    qk = warpgroup_mma_wait(len(in_flight.out), deps=[in_flight.qk])
    if C.q_stages == 1 and not C.pack_gqa:  # the next work tile's Q needs this very stage
        pipeline.consumer_release(shared.q, consumer, at.iteration + 1 >= work_tile.key_tiles.iterations)
    if C.k_stages == 2:  # with two stages, any delay in releasing K's would stall a later QK
        barrier_arrive_now(
            shared.k.empty + pipeline.stage_of(shared.k, at.kv_index),
            shared.k.threads,
            work_tile.key_tiles.iterations,
        )
    else:
        pipeline.consumer_release(shared.k, at.kv_index)
    return to_scores(qk, work_tile, key, bias, C)


@gluon.jit
def _wait_pv(in_flight: InFlight, shared: SharedStorage, at: Progress) -> gl.tuple:
    """Waits for the next K tile and for PV, and releases V's stage."""
    # The branch in this wait also keeps ptxas from hoisting the wait for PV above the softmax.
    pipeline.consumer_wait(shared.k, at.kv_index + 1)
    out = warpgroup_mma_wait(0, deps=in_flight.out + (in_flight.operand,))  # noqa: RUF005 (Triton has no `*`)
    pipeline.consumer_release(shared.v, at.kv_index)
    return out[: len(in_flight.out)]


@gluon.jit
def _issue_qk(shared: SharedStorage, q_stage: gl.tensor, kv_index: gl.tensor, C: gl.constexpr) -> gl.tensor:
    qk = _zero_scores(C)
    for piece in gl.static_range(len(C.qk_widths)):
        q = shared.q.buffers[piece].index(q_stage)
        k = shared.k.buffers[piece].index(pipeline.stage_of(shared.k, kv_index))
        qk = warpgroup_mma(q, k.permute((1, 0)), qk, use_acc=piece > 0, is_async=True)
    return qk


@gluon.jit
def _issue_pv(
    weights: gl.tensor,
    out: gl.tuple,
    first_pv: gl.tensor,
    shared: SharedStorage,
    kv_index: gl.tensor,
    C: gl.constexpr,
) -> gl.tuple:
    """Issues PV, and returns its accumulators and its operand.

    `first_pv` says that `weights` are their work tile's first, so that PV overwrites `out` instead of adding
    to it.
    """
    pipeline.consumer_wait(shared.v, kv_index)
    pv = out[:0]
    for piece in gl.static_range(len(out)):
        operand = as_operand(weights, C.element, C.v_widths[piece])
        v = shared.v.buffers[piece].index(pipeline.stage_of(shared.v, kv_index))
        pv += (warpgroup_mma(operand, v, out[piece], use_acc=~first_pv, is_async=True),)
    return pv, operand


@gluon.jit
def _wait_queries(
    bases: gl.tuple, shared: SharedStorage, work_index: gl.tensor, consumer: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Waits until a work tile's Q is in shared memory. Returns False if the program has no such tile."""
    exists = wait_work_tile(shared.work_tiles, work_index)
    if not C.pack_gqa:
        pipeline.consumer_wait(shared.q, work_index * C.consumers + consumer, exists)
    elif exists:  # TMA cannot interleave heads, so the consumer gathers its own packed rows
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
        work = read_work_tile(shared.work_tiles, work_index, bases, consumer, C).work
        head, row = heads_and_rows(work, layout, C)
        triton_compat.barrier()
        for piece in gl.static_range(len(C.qk_widths)):
            column = columns(C.qk_widths[piece], layout) + piece * C.qk_widths[0]
            inside = wk.is_live(work, row)[:, None] & sc.within(work, table.HEAD_DIM, column)
            q = gl.load(sc.tile_pointers(work, table.Q, head, row, column, C.element), mask=inside, other=0.0)
            shared.q.buffers[piece].index(consumer).store(q)
        fence_async_shared()
        triton_compat.barrier()
    return exists


@gluon.jit
def _ping_pong_wait(shared: SharedStorage, consumer: gl.tensor, C: gl.constexpr) -> None:
    """Waits until the other consumer has issued its GEMMs."""
    if C.ping_pong:
        barrier_sync(C.barriers.ping_pong + consumer, CONSUMER_THREADS, _both_are_busy(shared, C))


@gluon.jit
def _ping_pong_arrive(shared: SharedStorage, consumer: gl.tensor, C: gl.constexpr) -> None:
    """Lets the other consumer issue its GEMMs."""
    if C.ping_pong:
        barrier_arrive(C.barriers.ping_pong + 1 - consumer, CONSUMER_THREADS, _both_are_busy(shared, C))


@gluon.jit
def _both_are_busy(shared: SharedStorage, C: gl.constexpr) -> gl.tensor:
    return shared.k.threads > CONSUMER_THREADS if C.split_kv else gl.to_tensor(True)
