"""Turns `mask_values` into a block-sparse mask on the device, so that a mask costs only what it shows.

Each tile is empty, full or partial. Each row of tiles becomes a list of int32 pairs: entry `2 t` counts the
tiles before tile `t` that are not empty, and entry `2 n + 1` is the index of the n-th such tile, doubled,
plus 1 if it is partial. Partial tiles also get a bitmask, with a bit for each pair.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnd_kernels.backends.gpu.compiler import Kernel
from attnd_kernels.backends.gpu.work import pointer, vector_pointer

EMPTY, FULL, PARTIAL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class MaskTiles(NamedTuple):
    values: torch.Tensor  # [b, h, rows, keys] bool, as `operands.tile_readable` leaves it
    key_step: int  # 1, or 0 where one tile's width stands for all keys
    keys: int
    lists: torch.Tensor  # [b, h, row tiles, 2 * (key tiles + 1)]
    bits: torch.Tensor  # [b, h, rows, key tiles * words a tile]; one tile's words if `key_step` is 0


def allocate_mask(
    values: torch.Tensor, key_step: int, keys: int, tile_rows: int, tile_keys: int
) -> MaskTiles:
    batch, heads, rows, _ = values.shape
    key_tiles = -(-keys // tile_keys)
    lists = values.new_empty((batch, heads, -(-rows // tile_rows), 2 * key_tiles + 2), dtype=torch.int32)
    words = (key_tiles if key_step else 1) * tile_keys // 32
    bits = values.new_empty((batch, heads, rows, words), dtype=torch.int32)
    return MaskTiles(values, key_step, keys, lists, bits)


class MaskClassifier:
    def __init__(self, rows: int, keys: int) -> None:
        addresses = dict.fromkeys(("values", "lists", "bits"), "i64")
        self.kernels = (
            Kernel(
                _classify,
                addresses | {"strides": ("i64",) * 3, "sizes": ("i32",) * 4},
                {"ROWS": rows, "KEYS": keys},
            ),
            Kernel(_list_tiles, {"lists": "i64", "key_tiles": "i32"}, {"BLOCK": 256}, num_warps=1),
        )

    def launch(self, mask: MaskTiles, stream: int) -> None:
        batch, heads, row_tiles, entries = mask.lists.shape
        lists, key_tiles = batch * heads * row_tiles, entries // 2 - 1
        values_at, lists_at, bits_at = mask.values.data_ptr(), mask.lists.data_ptr(), mask.bits.data_ptr()
        classify, list_tiles = self.kernels
        sizes = heads, mask.values.shape[2], mask.keys, mask.key_step
        classify.launch(
            lists * key_tiles, stream, values_at, lists_at, bits_at, mask.values.stride()[:3], sizes
        )
        list_tiles.launch(lists, stream, lists_at, key_tiles)


@triton.jit
def _classify(
    values: tl.tensor,
    lists: tl.tensor,
    bits: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each tile. It leaves the tile's kind in its list's even entry, for `_list_tiles`."""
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
    tl.store(pointer(lists, tl.int32) + (tile_row.to(tl.int64) * (key_tiles + 1) + key_tile) * 2, kind)
    tiles_with_bits = tl.where(key_step == 0, 1, key_tiles)
    if (kind == PARTIAL) & (key_tile < tiles_with_bits):
        nibbles = ((quads * 0x01020408) >> 24) << (quad % 8 * 4)  # this product's top byte is their four bits
        words = tl.sum(tl.reshape(nibbles, (ROWS, KEYS // 32, 8)), 2)
        first_word = ((plane * rows + row) * tiles_with_bits + key_tile) * (KEYS // 32)
        tl.store(pointer(bits, tl.int32) + first_word[:, None] + tl.arange(0, KEYS // 32), words, mask=live)


@triton.jit
def _list_tiles(lists: tl.tensor, key_tiles: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program for each row of tiles. It turns their kinds into the list, in place."""
    entries = pointer(lists, tl.int32) + tl.program_id(0).to(tl.int64) * (key_tiles + 1) * 2
    count = 0
    for first in range(0, key_tiles + 1, BLOCK):
        tile = first + tl.arange(0, BLOCK)
        kind = tl.load(entries + 2 * tile, mask=tile < key_tiles, other=EMPTY)
        shown = (kind != EMPTY).to(tl.int32)
        place = count + tl.cumsum(shown, 0) - shown
        tl.store(entries + 2 * tile, place, mask=tile <= key_tiles)
        tl.store(entries + 2 * place + 1, 2 * tile + (kind == PARTIAL).to(tl.int32), mask=kind != EMPTY)
        count += tl.sum(shown)
