"""Which tiles of a sequence's scores the GPU kernels skip, test key by key, or take whole.

This is the arithmetic of `all_key_tiles` and `unmasked_keys` in the kernels, for showing it with no GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from attnd_kernels.spec.errors import InvalidRequest, TooLarge
from attnd_kernels.spec.lengths import limit_length
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.parsing import Spec, as_integer
from attnd_kernels.spec.ranges import Ints, KeyRanges

DEFAULT_TILE = 64  # rows and keys
MAX_TILES = 1024  # a side of the picture
MAX_COUNTED = 2**16  # tiles a side, when the picture is scaled down
SKIPPED, EDGE, INTERIOR = ".", "+", "#"


@dataclass(frozen=True, slots=True)
class Tiling:
    tile_rows: int
    tile_keys: int
    skipped: int
    edge: int
    interior: int
    picture: list[str]  # a letter for each tile; scaled down, for each block of tiles


def tiling(
    mask: Spec | None, sq: int, sk: int, tile_rows: int, tile_keys: int, picture_size: int | None = None
) -> Tiling:
    """With `picture_size`, the picture has at most that many letters a side. The counts stay exact."""
    the_mask, most = parse_mask(mask), MAX_TILES if picture_size is None else MAX_COUNTED
    size = MAX_TILES if picture_size is None else as_integer("picture_size", picture_size, least=1)
    if size > MAX_TILES:
        raise InvalidRequest(f"picture_size is {size}, but may be at most {MAX_TILES}")
    sq, rows = _side("sq", sq, "tile_rows", tile_rows, most)
    sk, keys = _side("sk", sk, "tile_keys", tile_keys, most)
    ranges, down, across = the_mask.ranges(sq, sk, batch=1), _ceil(sq, rows), _ceil(sk, keys)

    walks = _Walks.of(ranges, sq, rows, keys)
    visited = int((walks.sinks + walks.stop - walks.start).sum())
    interior = int(np.maximum(walks.interior_stop - walks.interior_start, 0).sum())
    block_rows, block_keys = max(_ceil(down, size), 1), max(_ceil(across, size), 1)
    picture = _picture(_Walks.of(ranges, sq, rows * block_rows, keys), across, block_keys)
    return Tiling(rows, keys, down * across - visited, visited - interior, interior, picture)


class _Walks(NamedTuple):
    """For each row of tiles, counted in tiles: it visits `[0, sinks)` and `[start, stop)`."""

    sinks: Ints
    start: Ints
    stop: Ints
    interior_start: Ints
    interior_stop: Ints

    @classmethod
    def of(cls, ranges: KeyRanges, sq: int, rows: int, keys: int) -> Self:
        first_row = np.arange(0, sq, rows)
        last_row = np.minimum(first_row + rows, sq) - 1
        first_key, end_key = ranges.start(first_row), ranges.stop(last_row)
        stop = -(-end_key // keys)
        start = np.where(first_key < end_key, first_key // keys, stop)
        sinks = np.minimum(-(-ranges.sinks // keys), start)
        return cls(sinks, start, stop, -(-ranges.start(last_row) // keys), ranges.stop(first_row) // keys)


def _picture(walks: _Walks, across: int, block: int) -> list[str]:
    """A letter stands for `block` tiles across. It is an edge unless they are all skipped or all interior."""
    sinks, start, stop, interior_start, interior_stop = (field[:, None] for field in walks)
    first = np.arange(0, across, block)
    end = np.minimum(first + block, across)
    letters = np.full((len(start), len(first)), ord(SKIPPED), np.uint8)
    letters[(first < sinks) | ((end > start) & (first < stop) & (start < stop))] = ord(EDGE)
    letters[(first >= interior_start) & (end <= interior_stop)] = ord(INTERIOR)
    return [line.tobytes().decode() for line in letters]


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _side(name: str, length: int, tile_name: str, tile: int, most: int) -> tuple[int, int]:
    length, tile = as_integer(name, length, least=0), as_integer(tile_name, tile, least=1)
    limit_length(name, length)
    limit_length(tile_name, tile)
    if length > tile * most:
        raise TooLarge(
            f"{name} is {length}, which is over {most} tiles of {tile}: "
            f"{tile_name} must be at least {_ceil(length, most)}"
        )
    return length, tile
