"""Applies the softcap, the bias and the masks to a tile of QK. Only a tile that needs a mask pays for one."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.hopper import pipeline
from attnd_kernels.backends.hopper.layouts import accumulator, as_column, by_thread, columns, heads_and_rows
from attnd_kernels.backends.hopper.pipeline import Pipeline
from attnd_kernels.backends.hopper.tile_scheduler import WorkTile


@gluon.jit
def fetch_bias(
    pipe: Pipeline, kv_index: gl.tensor, has_tile: gl.tensor, CONSUMER: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """Reads this consumer's rows of a dense bias, if there is one, and releases their stage."""
    bias = 0.0
    if C.dense:
        pipeline.consumer_wait(pipe, kv_index, has_tile)
        rows = (
            pipe.buffers[0]
            .index(pipeline.stage_of(pipe, kv_index))
            .slice(CONSUMER * C.consumer_rows, C.consumer_rows)
        )
        bias = rows.load(accumulator(C.keys))
        fence_async_shared()  # the reads may still be queued, and the next TMA load would overtake them
        pipeline.consumer_release(pipe, kv_index, has_tile)
    return bias


@gluon.jit
def to_scores(
    qk: gl.tensor, work_tile: WorkTile, key: gl.tensor, bias: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Applies the softcap and the bias. `softmax._logit_scale` times the result is the logit."""
    head, row = heads_and_rows(work_tile.work, accumulator(C.keys), C)
    column, scores = columns(C.keys, accumulator(C.keys)), qk
    if C.softcap:
        scores = gl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [scores * work_tile.tanh_scale], gl.float32, True, 1
        )
    if C.bias == table.ALIBI:
        own, fixed = sc.column_parts(column)
        distance = gl.abs(
            ((key - work_tile.shift - row)[:, None] + own).to(gl.float32) + fixed.to(gl.float32)
        )
        slope = (
            (-sc.per_head(work_tile.work, table.SLOPES, head) / work_tile.logit_scale)[:, None]
            if C.pack_gqa
            else work_tile.slope
        )
        scores = gl.fma(distance, slope, scores)
    elif C.bias == table.RELATIVE:
        scores = _add_relative(scores, work_tile, head, row, key, column, C)
    elif C.dense:
        scores = gl.fma(scores, work_tile.logit_scale, bias.to(gl.float32))
    return scores


@gluon.jit
def needs_range_mask(work_tile: WorkTile, key: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Whether the structured mask, or the sequence's end, may hide some pair in the tile at `key`."""
    return (key < work_tile.unmasked_start) | (key + C.keys > work_tile.unmasked_stop)


@gluon.jit
def apply_masks(
    scores: gl.tensor, work_tile: WorkTile, key: gl.tensor, is_partial: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    head, row = heads_and_rows(work_tile.work, accumulator(C.keys), C)
    if C.masked:  # noqa: SIM102 (this test is made at compile time, the next at run time)
        if is_partial != 0:
            scores = sc.apply_mask_values(
                scores, work_tile.work, head, row, key, columns(C.keys, accumulator(C.keys))
            )
    if needs_range_mask(work_tile, key, C):
        scores = _apply_range_mask(scores, work_tile.work, row, key, C)
    return scores


@gluon.jit
def _add_relative(
    scores: gl.tensor,
    work_tile: WorkTile,
    head: gl.tensor,
    row: gl.tensor,
    key: gl.tensor,
    column: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """Adds the T5 bias. A tile that lies wholly beyond `reach` needs only one value for each row."""
    work = work_tile.work
    reach = wk.job_int(work, table.REACH)
    by_distance = wk.pointer(wk.address(work, table.BIAS, head, row * 0), gl.float32) + (
        reach + table.RELATIVE_MARGIN
    )
    distance = key - work_tile.shift - wk.locate(work, 0, C.pack_gqa).row  # from the first row
    if (distance + C.keys <= -reach) | (distance - C.consumer_rows >= reach):
        scores = gl.fma(
            scores,
            work_tile.logit_scale,
            gl.load(by_distance + gl.where(distance < 0, -reach, reach))[:, None],
        )
    else:
        own, fixed = sc.column_parts(column)
        first = (by_distance + (key - work_tile.shift - row))[:, None] + own
        scores = gl.fma(scores, work_tile.logit_scale, gl.load(first + fixed))
    return scores


@gluon.jit
def _apply_range_mask(
    scores: gl.tensor, work: wk.Work, row: gl.tensor, key: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Applies the structured mask. Each thread builds a bitmask of its visible keys for each of its rows."""
    tile = by_thread(scores)
    like = gl.max(gl.max(tile, 3), 1)  # `[rows, threads]`; only its layout is used
    own_key = key + 2 * gl.arange(0, 4, gl.SliceLayout(0, like.type.layout))[None, :]
    sinks = gl.load(work.sequence + table.SINKS)
    start, stop = as_column(wk.key_start(work, row), like), as_column(wk.key_stop(work, row), like)
    visible = _first_bits(stop - own_key) & (~_first_bits(start - own_key) | _first_bits(sinks - own_key))

    visible = gl.expand_dims(gl.expand_dims(visible, 1), 3).broadcast_to(tile.shape).reshape(scores.shape)
    visible = gl.convert_layout(visible, accumulator(C.keys), assert_trivial=True)
    count: gl.constexpr = C.keys // 2
    return gl.inline_asm_elementwise(
        _select_code(count), _select_operands(count), [scores, visible], gl.float32, True, count
    )


@gluon.constexpr_function
def _select_code(count: int) -> str:
    """PTX that sets a thread's masked scores to -inf. In this order, ptxas tests seven bits at once."""
    lines = []
    for row in range(2):
        for bit in range(count // 2):
            register = bit // 2 * 4 + row * 2 + bit % 2
            lines.append(
                f"and.b32 bit, ${2 * count + 2 * row}, {1 << bit}; setp.ne.b32 seen, bit, 0; "
                f"selp.f32 ${register}, ${count + register}, 0fFF800000, seen;"
            )
    return "{ .reg .b32 bit; .reg .pred seen; " + " ".join(lines) + " }"


@gluon.constexpr_function
def _select_operands(count: int) -> str:
    return ",".join(["=&f"] * count + ["f"] * count + ["r"] * count)


@gluon.jit
def _first_bits(keys: gl.tensor) -> gl.tensor:
    """A bitmask over a thread's columns, with ones for those that lie less than `keys` past its first."""
    keys = gl.maximum(keys, 0)
    count = (keys >> 3) * 2 + gl.minimum(keys & 7, 2)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)
