"""Applies the softcap, the bias and the masks to a tile of QK. Only a tile that needs a mask pays for one."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnd_kernels.backends.gpu import positions, sparse, table
from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.hopper import pipeline
from attnd_kernels.backends.hopper.layouts import accumulator, as_column, by_thread, columns, heads_and_rows
from attnd_kernels.backends.hopper.pipeline import Pipeline
from attnd_kernels.backends.hopper.tile_scheduler import WorkTile


@gluon.jit
def fetch_bias(pipe: Pipeline, kv_index: gl.tensor, consumer: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Reads this consumer's rows of a dense bias, if there is one, and releases their stage."""
    if C.dense:
        pipeline.consumer_wait(pipe, kv_index)
        rows = pipe.buffers[0].index(pipeline.stage_of(pipe, kv_index) * C.consumers + consumer)
        bias = rows.load(accumulator(C.keys))
        fence_async_shared()  # the reads may still be queued, and the next TMA load would overtake them
        pipeline.consumer_release(pipe, kv_index)
    else:
        bias = 0.0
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
        if C.positions:
            distance = positions.distances(work_tile.work, row, key, column).to(gl.float32)
        else:
            own, fixed = sc.column_parts(column)
            distance = ((key - work_tile.shift - row)[:, None] + own).to(gl.float32) + fixed.to(gl.float32)
        slope = (
            (-sc.per_head(work_tile.work, table.SLOPES, head) / work_tile.logit_scale)[:, None]
            if C.pack_gqa
            else work_tile.slope
        )
        scores = gl.fma(gl.abs(distance), slope, scores)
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
    scores: gl.tensor, work_tile: WorkTile, key: gl.tensor, partial: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """`partial` is as in `work.KeyTile`."""
    work, column = work_tile.work, columns(C.keys, accumulator(C.keys))
    head, row = heads_and_rows(work, accumulator(C.keys), C)
    by_range = needs_range_mask(work_tile, key, C)
    if by_range if C.positions else False:
        scores, by_range = positions.apply_mask(scores, work, row, key, column), False
    if by_range | (partial != 0) if C.masked else by_range:
        visible = _visible_bits(scores, work_tile, head, row, key, by_range, partial, C)
        scores = _apply_bitmask(scores, visible, C)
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
    if C.positions:
        clamped = gl.minimum(gl.maximum(positions.distances(work, row, key, column), -reach), reach)
        scores = gl.fma(scores, work_tile.logit_scale, gl.load(by_distance[:, None] + clamped))
    elif (distance + C.keys <= -reach) | (distance - C.consumer_rows >= reach):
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
def _visible_bits(
    scores: gl.tensor,
    work_tile: WorkTile,
    head: gl.tensor,
    row: gl.tensor,
    key: gl.tensor,
    by_range: gl.tensor,
    partial: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """Each thread's bitmask of its visible keys, for each of its rows: `[rows, 4 threads]`."""
    work, like = work_tile.work, gl.max(gl.max(by_thread(scores), 3), 1)  # only its layout is used
    own = 2 * gl.arange(0, 4, gl.SliceLayout(0, like.type.layout))[None, :]  # each thread's first column
    visible = gl.full_like(like, -1, dtype=gl.int32)
    if by_range if C.masked else True:
        sinks = _first_bits(gl.load(work.sequence + table.SINKS) - (key + own))
        early = _bits_before(wk.key_start(work, row), key + own)
        visible = _bits_before(wk.key_stop(work, row), key + own) & (~early | sinks)
    if C.masked:
        if (partial & table.PARTIAL_RANGES) != 0:
            visible &= sparse.in_ranges(work_tile.key_ranges, work, row, key, _bits_before, own)
        if (partial & table.PARTIAL_BLOCKS) != 0:
            visible &= sparse.in_blocks(work, head, row, key, C.keys, _bits_before, own)
        if (partial & table.PARTIAL_VALUES) != 0:
            words = wk.pointer(wk.address(work, table.MASK_BITS, head, row), gl.int32)
            words += key // 32 * wk.job_int(work, table.MASK_STEP)
            visible &= _own_bits(words, wk.is_live(work, row), own, C)
    return visible


@gluon.jit
def _own_bits(words: gl.tensor, live: gl.tensor, own: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """From each row's bit for each key of the tile, picks each thread's: two of every eight."""
    bits = 0
    for word in gl.static_range(C.keys // 32):
        pairs = (as_column(gl.load(words + word, mask=live, other=0), own) >> own) & 0x03030303
        bits |= ((pairs * 0x01041040).to(gl.uint32) >> 24).to(gl.int32) << (
            8 * word
        )  # this product's top byte joins them
    return bits


@gluon.jit
def _apply_bitmask(scores: gl.tensor, visible: gl.tensor, C: gl.constexpr) -> gl.tensor:
    tile = by_thread(scores)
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
def _bits_before(stop: gl.tensor, own: gl.tensor) -> gl.tensor:
    """Each thread's bitmask of the keys before each row's `stop`. `own` is each thread's first key."""
    return _first_bits(as_column(stop, own) - own)


@gluon.jit
def _first_bits(keys: gl.tensor) -> gl.tensor:
    """A bitmask over a thread's columns, with ones for those that lie less than `keys` past its first."""
    keys = gl.maximum(keys, 0)
    count = (keys >> 3) * 2 + gl.minimum(keys & 7, 2)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)
