"""A cheap plan for a small batch: whole sequences, the longest first, each head by head.

Sorting single work tiles, as `plan.py` does, saves the device at most the time of the longest one. If all are
short, that plan's hundred NumPy calls cost the host more. Here a sequence costs a few lines of Python.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.plan import Plan, Table, list_merges, read_sequences

MOST_KEYS = 4096  # in one work tile; with more, the order of tiles matters
MOST_SEQUENCES = 512  # with more, NumPy is faster than this loop
MOST_TILES = 2048  # in one sequence; it bounds the memory of `_tiles`' cache

_WANTED = table.SQ, table.SK, table.HEADS, table.PACK, table.SPLITS  # in the table's order
_FIELDS = struct.Struct("<" + "".join("i" if n in _WANTED else "4x" for n in range(table.SEQUENCE_FIELDS)))


def make_quick_plan(sequence_rows: Sequence[bytes], rows: int) -> Plan | None:
    """As `make_plan`; or None if the batch is large enough to be worth `make_plan`."""
    if not 0 < sum(map(len, sequence_rows)) <= MOST_SEQUENCES * table.SEQUENCE_BYTES:
        return None
    found: list[tuple[int, int, int, Table]] = []
    split = False
    for job, its_rows in enumerate(sequence_rows):
        for sq, sk, heads, pack, splits in _FIELDS.iter_unpack(its_rows):
            tiles = _tiles(-(-sq * pack // rows), heads, pack, rows)
            if tiles is None or sk > MOST_KEYS * splits:
                return None
            # JOB and SEQUENCE lie side by side, and are written as one number.
            found.append((-sk // splits, len(found) << 32 | job, sq * pack, tiles))
            split |= splits > 1
    found.sort()
    _, owners, packed_rows, pieces = zip(*found, strict=True)
    work = np.concatenate(pieces)
    work.view(np.int64)[:, 0] = np.array(owners, np.int64).repeat(list(map(len, pieces)))
    merges = list_merges(*read_sequences(sequence_rows)).tobytes() if split else b""
    return Plan(work, merges, max(packed_rows))


@lru_cache(256)
def _tiles(row_tiles: int, heads: int, pack: int, rows: int) -> Table | None:
    """The work tiles of any sequence of this shape, with JOB and SEQUENCE left at 0."""
    if max(row_tiles, 1) * heads > MOST_TILES * pack:
        return None
    work = np.zeros((heads // pack, row_tiles, table.WORK_FIELDS), np.int32)
    work[..., table.HEAD] = np.arange(0, heads, pack)[:, None]
    work[..., table.ROW] = np.arange(row_tiles)[::-1] * rows
    return work.reshape(-1, table.WORK_FIELDS)
