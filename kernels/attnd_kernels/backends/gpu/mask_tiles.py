"""Turns a request's mask tensors into tile lists on the device, so that a mask costs only what it shows.

A tile is empty if `mask_values`, `key_ranges` or `block_mask` hides all of it, and partial if one hides some.
Each row of tiles becomes a list of int32 pairs. Entry `2 t` counts the tiles before tile `t` that are not
empty. Entry `2 n + 1` is the n-th such tile's index, shifted left, with a flag for each mask that hides part
of it (`table.PARTIAL_VALUES` and so on). Where `mask_values` is partial, it also becomes a bit for each pair.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.compiler import Kernel
from attnd_kernels.backends.gpu.operands import SparseTensors, broadcast
from attnd_kernels.backends.gpu.work import pointer, vector_pointer
from attnd_kernels.spec.problem import Problem

EMPTY, FULL, PARTIAL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class MaskTensors(NamedTuple):
    values: tuple[torch.Tensor, int] | None  # `mask_values`, with its step along the keys
    sparse: SparseTensors

    def given(self) -> list[tuple[torch.Tensor, int]]:
        """Each mask that the request has, with the rows that one of its own rows stands for."""
        values, (key_ranges, block_mask, _, block_size) = self
        masks = (values and values[0], 1), (key_ranges, 1), (block_mask, block_size[0])
        return [(mask, height) for mask, height in masks if mask is not None]

    @property
    def heads(self) -> int:
        return max(mask.shape[1] for mask, _ in self.given())


class ValueTiles(NamedTuple):
    """`mask_values`, and what `_classify_values` makes of it."""

    values: torch.Tensor  # [b, h, rows, keys] bool, as `operands.tile_readable` leaves it
    key_step: int  # 1, or 0 where one tile's width stands for all keys
    kinds: torch.Tensor  # [b, h, row tiles, key tiles] int8
    bits: torch.Tensor  # [b, h, rows, key tiles * words a tile]; one tile's words if `key_step` is 0


class MaskTiles(NamedTuple):
    values: ValueTiles | None
    sparse: SparseTensors
    rows: int  # 1 where no mask differs from row to row
    keys: int
    lists: torch.Tensor  # [b, h, row tiles, 2 * (key tiles + 1)]
    tile: tuple[int, int]  # its rows and keys


class Source(NamedTuple):
    """A mask as `_list_tiles` reads it. Strides are in bytes."""

    address: int = 0  # 0 if the request has no such mask
    batch_stride: int = 0
    head_stride: int = 0
    row_stride: int = 0
    group: int = 1  # how many heads of the lists share one of its heads


def allocate_mask(problem: Problem, masks: MaskTensors, tile_rows: int, tile_keys: int) -> MaskTiles:
    """The lists broadcast where all the masks do."""
    given, key_tiles = masks.given(), -(-problem.keys // tile_keys)
    covered = [mask.shape[2] * height for mask, height in given if mask.shape[2] > 1]
    batch, rows = max(len(mask) for mask, _ in given), min(problem.rows, *covered) if covered else 1
    shape = batch, masks.heads, -(-rows // tile_rows), 2 * key_tiles + 2
    lists = given[0][0].new_empty(shape, dtype=torch.int32)
    values = _allocate_values(*masks.values, tile_rows, tile_keys, key_tiles) if masks.values else None
    return MaskTiles(values, masks.sparse, rows, problem.keys, lists, (tile_rows, tile_keys))


def _allocate_values(
    values: torch.Tensor, key_step: int, tile_rows: int, tile_keys: int, key_tiles: int
) -> ValueTiles:
    batch, heads, rows, _ = values.shape
    kinds = values.new_empty((batch, heads, -(-rows // tile_rows), key_tiles), dtype=torch.int8)
    words = (key_tiles if key_step else 1) * tile_keys // 32
    return ValueTiles(
        values, key_step, kinds, values.new_empty((batch, heads, rows, words), dtype=torch.int32)
    )


class MaskClassifier:
    def __init__(self, rows: int, keys: int) -> None:
        tile, source = {"ROWS": rows, "KEYS": keys}, ("i64",) * len(Source._fields)
        classify = dict.fromkeys(("values", "kinds", "bits"), "i64") | {"strides": ("i64",) * 3}
        sources = dict.fromkeys(("kinds", "key_ranges", "block_mask"), source)
        self.kernels = (
            Kernel(_classify_values, classify | {"sizes": ("i32",) * 4}, tile),
            Kernel(_list_tiles, {"lists": "i64", **sources, "sizes": ("i32",) * 6}, tile | {"BLOCK": 128}),
        )

    def launch(self, mask: MaskTiles, stream: int) -> None:
        classify, list_tiles = self.kernels
        batch, heads, row_tiles, _ = mask.lists.shape
        kinds, sparse = None, mask.sparse
        if mask.values:
            values, key_step, kinds, bits = mask.values
            addresses = values.data_ptr(), kinds.data_ptr(), bits.data_ptr()
            shape = *values.shape[1:3], mask.keys, key_step
            classify.launch(kinds.numel(), stream, *addresses, values.stride()[:3], shape)
        sources = (_source(tensor, heads) for tensor in (kinds, sparse.key_ranges, sparse.block_mask))
        sizes = heads, mask.rows, mask.keys, sparse.range_count, *sparse.block_size
        list_tiles.launch(batch * heads * row_tiles, stream, mask.lists.data_ptr(), *sources, sizes)


def _source(tensor: torch.Tensor | None, heads: int) -> tuple[int, ...]:
    if tensor is None:
        return tuple(Source())
    return tuple(Source(tensor.data_ptr(), *broadcast(tensor).strides, heads // tensor.shape[1]))


@triton.jit
def _classify_values(
    values: tl.tensor,
    kinds: tl.tensor,
    bits: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each tile of `mask_values`."""
    heads, rows, keys, key_step = sizes
    batch_stride, head_stride, row_stride = strides
    row_tiles, key_tiles = tl.cdiv(rows, ROWS), tl.cdiv(keys, KEYS)
    key_tile, tile_row = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles
    first_row, plane = tile_row % row_tiles * ROWS, (tile_row // row_tiles).to(tl.int64)
    height, width = tl.minimum(rows - first_row, ROWS), tl.minimum(keys - key_tile * KEYS, KEYS)
    width = tl.where(key_step == 0, KEYS, width)

    offset, quad = tl.arange(0, ROWS), tl.arange(0, KEYS // 4)[None, :]
    row, live = (first_row + offset).to(tl.int64), (offset < height)[:, None]
    start = values + plane // heads * batch_stride + plane % heads * head_stride + key_tile * KEYS * key_step
    starts = vector_pointer(start + row * row_stride, tl.int32)
    quads = tl.load(starts[:, None] + quad, mask=live & (quad < tl.cdiv(width, 16) * 4), other=0)
    visible = tl.sum((quads * 0x01010101) >> 24)  # a quad is four bools; this product's top byte is their sum

    kind = tl.where(visible == 0, EMPTY, tl.where(visible == height * width, FULL, PARTIAL))
    tl.store(pointer(kinds, tl.int8) + tl.program_id(0), kind.to(tl.int8))
    tiles_with_bits = tl.where(key_step == 0, 1, key_tiles)
    if (kind == PARTIAL) & (key_tile < tiles_with_bits):
        nibbles = ((quads * 0x01020408) >> 24) << (quad % 8 * 4)  # this product's top byte is their four bits
        words = tl.sum(tl.reshape(nibbles, (ROWS, KEYS // 32, 8)), 2)
        first_word = ((plane * rows + row) * tiles_with_bits + key_tile) * (KEYS // 32)
        tl.store(pointer(bits, tl.int32) + first_word[:, None] + tl.arange(0, KEYS // 32), words, mask=live)


@triton.jit
def _list_tiles(
    lists: tl.tensor,
    kinds: tl.tuple,
    key_ranges: tl.tuple,
    block_mask: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row of tiles, which takes BLOCK tiles at a time. Each mask is a `Source`."""
    heads, rows, keys, range_count, block_rows, block_keys = sizes
    row_tiles, key_tiles = tl.cdiv(rows, ROWS), tl.cdiv(keys, KEYS)
    row_tile, plane = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
    first_row, last_row = row_tile * ROWS, tl.minimum(row_tile * ROWS + ROWS, rows) - 1
    kinds_at, kinds_stride = _find_plane(kinds, plane, heads)
    ranges_at, ranges_stride = _find_plane(key_ranges, plane, heads)
    blocks_at, blocks_stride = _find_plane(block_mask, plane, heads)

    entries = pointer(lists, tl.int32) + tl.program_id(0).to(tl.int64) * (key_tiles + 1) * 2
    count = 0
    for first in range(0, key_tiles, BLOCK):
        tile = first + tl.arange(0, BLOCK)
        exists, start, stop = tile < key_tiles, tile * KEYS, tl.minimum(tile * KEYS + KEYS, keys)
        shown, entry = exists, tile << table.FLAG_BITS
        if kinds_at != 0:
            kind = tl.load(pointer(kinds_at + row_tile * kinds_stride, tl.int8) + tile, mask=exists, other=0)
            shown, entry = shown & (kind != EMPTY), entry | tl.where(kind == PARTIAL, table.PARTIAL_VALUES, 0)
        if ranges_at != 0:
            row = tl.minimum(first_row + tl.arange(0, ROWS), last_row)
            bounds = pointer(ranges_at + row * ranges_stride, tl.int32)
            some, whole = _range_cover(bounds, range_count, start, stop, first * KEYS, KEYS)
            shown, entry = shown & some, entry | tl.where(whole, 0, table.PARTIAL_RANGES)
        if blocks_at != 0:
            down = first_row // block_rows, last_row // block_rows
            across = start // block_keys, (stop - 1) // block_keys
            some, whole = _block_cover(blocks_at, blocks_stride, down, across, exists)
            shown, entry = shown & some, entry | tl.where(whole, 0, table.PARTIAL_BLOCKS)
        place = count + tl.cumsum(shown.to(tl.int32), 0) - shown.to(tl.int32)
        tl.store(entries + 2 * tile, place, mask=exists)
        tl.store(entries + 2 * place + 1, entry, mask=shown)
        count += tl.sum(shown.to(tl.int32))
    tl.store(entries + 2 * key_tiles, count)


@triton.jit
def _find_plane(source: tl.tuple, plane: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """Where a mask's rows for one sequence and head start, and their stride."""
    address, batch_stride, head_stride, row_stride, group = source
    head = plane % heads // group.to(tl.int32)
    return address + (plane // heads).to(tl.int64) * batch_stride + head.to(
        tl.int64
    ) * head_stride, row_stride


@triton.jit
def _range_cover(
    bounds: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """For each tile from `start` to `stop`: whether some row's ranges touch it, and whether every row's n-th
    range holds it. `bounds` points at each row's ranges, and the first tile starts at `first_key`.
    """
    TILES: tl.constexpr = start.shape[0]
    # The ranges that touch a tile are those that have opened at or before it, less those that have closed.
    change, whole = tl.zeros((TILES,), tl.int32), tl.zeros((TILES,), tl.int1)
    for n in tl.range(count, num_stages=1):
        low, high = tl.load(bounds + 2 * n), tl.load(bounds + 2 * n + 1)
        whole |= (tl.max(low) <= start) & (tl.min(high) >= stop)
        low, high = tl.maximum(low, first_key) - first_key, tl.maximum(high, first_key) - first_key
        opens, closes = low // KEYS, (high - 1) // KEYS + 1
        change += _histogram(opens, low < high, TILES) - _histogram(closes, low < high, TILES)
    return tl.cumsum(change, 0) > 0, whole


@triton.jit
def _histogram(tile: tl.tensor, counts: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.minimum(tile, TILES - 1), TILES, mask=counts & (tile < TILES))


@triton.jit
def _block_cover(
    address: tl.tensor, stride: tl.tensor, down: tl.tuple, across: tl.tuple, exists: tl.tensor
) -> tl.tuple:
    """For each tile: whether any, and whether all, of the blocks under it are set. `down` and `across` are
    its first and last block along the rows and along the keys.
    """
    height, width = down[1] - down[0] + 1, across[1] - across[0] + 1
    widest = tl.max(tl.where(exists, width, 1))
    found = tl.zeros_like(width)
    for first in tl.range(0, height * widest, 4, num_stages=1):
        cell = first + tl.arange(0, 4)[None, :]
        row, column = cell // widest, cell % widest
        blocks = pointer(address + (down[0] + row) * stride, tl.int8) + (across[0][:, None] + column)
        inside = exists[:, None] & (row < height) & (column < width[:, None])
        found += tl.sum(tl.load(blocks, mask=inside, other=0).to(tl.int32), 1)
    return found > 0, found == height * width
