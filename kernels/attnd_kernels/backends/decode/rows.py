"""A work tile's rows: which keys they visit, and the biases and masks on their scores.

These functions name no register layout, so `wide` calls them too. An `offset` is `arange` over a tile's rows
or keys, in the caller's layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels.backends.decode import masks, records
from attnd_kernels.backends.gpu import positions, table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import NEG_INF
from attnd_kernels.backends.gpu.work import HeadRow, KeyTiles, Work
from attnd_kernels.backends.portable import tiles


class Alibi(NamedTuple):
    slope: tl.tensor  # 0 without ALiBi
    position: tl.tensor


class KeyWalk(NamedTuple):
    """The keys that a work tile visits."""

    work: Work
    length: tl.tensor  # of the sequence's keys
    key_tiles: KeyTiles


class QueryRows(NamedTuple):
    """What stays the same from key tile to key tile."""

    walk: KeyWalk
    head: tl.tensor
    row: tl.tensor
    alibi: Alibi
    has_alibi: tl.tensor
    unmasked: tiles.KeySpan


class TileKeys(NamedTuple):
    """A key tile's indices are `first + offset`. Listed keys have all of theirs in `offset`."""

    first: tl.tensor
    offset: tl.tensor
    exists: tl.tensor  # False for padding, and past the sequence's end


@triton.jit
def locate(work: Work, offset: tl.tensor, C: tl.constexpr) -> HeadRow:
    head, row = wk.locate(work, offset, True)
    if C.listed:  # the heads of later rows belong to other tiles
        row = tl.where(row == wk.locate(work, 0, True).row, row, tl.load(work.sequence + table.SQ))
    return HeadRow(head, row)


@triton.jit
def find(work: Work, offset: tl.tensor, C: tl.constexpr) -> QueryRows:
    head, row = locate(work, offset, C)
    first_key, unmasked = 0, tiles.unmasked_keys(work, C.rows)
    if C.listed:  # any key may be masked
        unmasked = tiles.KeySpan(unmasked.start * 0 + table.NO_KEY, unmasked.stop)
    elif C.positions:
        first_key, start, stop = positions.find_spans(work, row)
        unmasked = tiles.KeySpan(start, stop)
    key_tiles = wk.all_key_tiles(work, C.rows, C.keys, True, False, first_key)
    walk = KeyWalk(work, tl.load(work.sequence + table.SK), key_tiles)
    return QueryRows(walk, head, row, read_alibi(work, head, row), wk.has(work, table.SLOPES), unmasked)


@triton.jit
def count_key_tiles(walk: KeyWalk, C: tl.constexpr) -> tl.tensor:
    return tl.load(walk.work.sequence + records.KEY_TILES) if C.listed else walk.key_tiles.iterations


@triton.jit
def count_to_append(walk: KeyWalk, stop: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """How many new tokens the program whose key tiles end at `stop` must write: all, if it reads any.

    The last program appends even if the mask hides them.
    """
    count = tl.load(walk.work.sequence + records.NEW_KEYS)
    reads_new = wk.key_tile(walk.key_tiles, stop - 1, C.keys, False).key + C.keys > walk.length - count
    return tl.where(reads_new | (stop >= walk.key_tiles.iterations), count, 0)


@triton.jit
def tile_keys(walk: KeyWalk, n: tl.tensor, offset: tl.tensor, C: tl.constexpr) -> TileKeys:
    if C.listed:
        listed = _read_list(walk.work, n * C.keys + offset)
        exists = (listed >= 0) & (listed < walk.length)
        keys = TileKeys(walk.length * 0, tl.where(exists, listed, 0), exists)
    else:
        first = wk.key_tile(walk.key_tiles, n, C.keys, False).key
        keys = TileKeys(first, offset, offset < walk.length - first)
    return keys


@triton.jit
def apply_biases_and_masks(scores: tl.tensor, rows: QueryRows, keys: TileKeys, C: tl.constexpr) -> tl.tensor:
    walk, head, row, alibi, has_alibi, unmasked = rows
    work, key, column = walk.work, keys.first, keys.offset[None, :]
    if C.rich:
        bias_column = column * wk.job_int(work, table.BIAS_STEP) if C.listed else column
        scores = tiles.apply_softcap_and_bias(scores, work, head, row, key, bias_column, C.positions)
        stop = walk.length if C.listed else key + C.keys
        scores = masks.apply_mask_values(scores, work, head, row, key + column, stop)
    elif has_alibi:  # a branch costs less than another variant to compile
        scores = apply_alibi(scores, alibi, key + column)
    if C.sparse:
        scores = tl.where(masks.sparse_shows(work, head, row, key + column, 1), scores, NEG_INF)
    if C.listed:
        scores = tl.where(keys.exists[None, :], scores, NEG_INF)
    return tiles.apply_range_mask(scores, work, row, key, column, unmasked, C.keys, C.positions)


@triton.jit
def read_alibi(work: Work, head: tl.tensor, row: tl.tensor) -> Alibi:
    slopes = wk.pointer(wk.address(work, table.SLOPES, head, 0), tl.float32)
    slope = tl.load(slopes, mask=wk.has(work, table.SLOPES), other=0.0)
    return Alibi(slope[:, None], (row + tl.load(work.sequence + table.SHIFT))[:, None])


@triton.jit
def apply_alibi(scores: tl.tensor, alibi: Alibi, keys: tl.tensor) -> tl.tensor:
    return scores - alibi.slope * tl.abs(keys - alibi.position).to(tl.float32)


@triton.jit
def _read_list(work: Work, place: tl.tensor) -> tl.tensor:
    """Those entries of the work tile's row of `key_indices`, and -1 past its end."""
    pack, strides = tl.load(work.sequence + table.PACK), work.job + records.LIST_STRIDES
    start = (
        tl.load(work.job + records.LISTS)
        + tl.load(work.sequence + table.INDEX) * tl.load(strides + table.SEQUENCE_AXIS)
        + work.head // pack * tl.load(strides + table.HEAD_AXIS)
        + work.row // pack * tl.load(strides + table.ROW_AXIS)
    )
    return tl.load(
        wk.pointer(start, tl.int32) + place, mask=place < wk.job_int(work, records.LISTED), other=-1
    )
