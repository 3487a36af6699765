"""Which tiles of a sequence's scores the GPU kernels skip, test key by key, or take whole.

This is the arithmetic of `all_key_tiles` and `unmasked_keys` in the kernels, for showing it with no GPU.
"""

from dataclasses import dataclass

import numpy as np

from attnd_kernels.spec.errors import TooLarge
from attnd_kernels.spec.lengths import limit_length
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.parsing import Spec, as_integer

DEFAULT_TILE = 64  # rows and keys
MAX_TILES = 1024  # a side
SKIPPED, EDGE, INTERIOR = ".", "+", "#"


@dataclass(frozen=True, slots=True)
class Tiling:
    tile_rows: int
    tile_keys: int
    skipped: int
    edge: int
    interior: int
    picture: list[str]  # a letter for each tile


def tiling(mask: Spec | None, sq: int, sk: int, tile_rows: int, tile_keys: int) -> Tiling:
    the_mask = parse_mask(mask)
    (sq, rows), (sk, keys) = _side("sq", sq, "tile_rows", tile_rows), _side("sk", sk, "tile_keys", tile_keys)
    ranges = the_mask.ranges(sq, sk, batch=1)
    first_row, key = np.arange(0, sq, rows)[:, None], np.arange(0, sk, keys)
    last_row = np.minimum(first_row + rows, sq) - 1

    start, stop = ranges.start(first_row), ranges.stop(last_row)
    in_range = (key + keys > start) & (start < stop)
    visited = (key < stop) & (in_range | (key < ranges.sinks))
    whole = (key >= ranges.start(last_row)) & (key + keys <= ranges.stop(first_row))

    letters = np.full(visited.shape, ord(SKIPPED), np.uint8)
    letters[visited], letters[whole] = ord(EDGE), ord(INTERIOR)
    counts = (int(np.count_nonzero(letters == ord(kind))) for kind in (SKIPPED, EDGE, INTERIOR))
    skipped, edge, interior = counts
    return Tiling(rows, keys, skipped, edge, interior, [line.tobytes().decode() for line in letters])


def _side(name: str, length: int, tile_name: str, tile: int) -> tuple[int, int]:
    length, tile = as_integer(name, length, least=0), as_integer(tile_name, tile, least=1)
    limit_length(name, length)
    limit_length(tile_name, tile)
    if length > tile * MAX_TILES:
        raise TooLarge(
            f"{name} is {length}, which is over {MAX_TILES} tiles of {tile}: "
            f"{tile_name} must be at least {-(-length // MAX_TILES)}"
        )
    return length, tile
