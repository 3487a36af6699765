"""A request's rows of the sequence table, and where its keys are split."""

import numpy as np

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.plan import Table, count_up
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import Ints

SHORT_ROWS = 128
LONG_KEYS = 1024
SPLIT_KEYS = 256  # the fewest that are worth a split, and about what starting one costs


def is_short(problem: Problem) -> bool:
    """Whether the request has too few rows to fill a GPU unless its heads are packed and its keys split."""
    return 0 < problem.rows <= SHORT_ROWS and problem.keys >= LONG_KEYS and problem.batch > 0


def describe(problem: Problem, pack: int) -> Table:
    rows = np.empty((table.SEQUENCE_FIELDS, problem.batch), np.int32)
    rows[: table.INDEX] = problem.ranges
    rows[table.INDEX : table.HEADS] = np.arange(problem.batch, dtype=np.int32)
    if problem.packed:
        lengths = rows[table.SQ : table.SK + 1]
        rows[table.Q_INDEX : table.K_INDEX + 1] = lengths.cumsum(axis=1, dtype=np.int32) - lengths
    sequences = rows.T
    sequences[:, table.HEADS :] = problem.heads, problem.heads // problem.kv_heads, pack, 0, 1, 0
    return sequences


def split_keys(sequences: Table, problem: Problem, tile_rows: int, lanes: int) -> Table:
    """Repeats each sequence once for each split. `lanes` is how many tiles the GPU runs at once."""
    ranges, pack = problem.ranges, int(sequences[0, table.PACK])
    keys = np.maximum(ranges.stop(ranges.sq - 1) - ranges.start(0), 0) * (ranges.sq > 0) + 1
    tiles = -(-ranges.sq * pack // tile_rows) * (problem.heads // pack)
    total = int(tiles @ keys)

    def time(splits: Ints) -> float:
        count = max(int(tiles @ splits), 1)
        rounds = -(-count // lanes)
        return max(rounds * (total / count + SPLIT_KEYS), float((keys / splits).max()))

    spans = (max(total / (lanes * rounds), SPLIT_KEYS) for rounds in (1, 2, 4))
    splits = min((np.maximum((keys / span).astype(np.int64), 1) for span in spans), key=time)
    parts = sequences.repeat(splits, axis=0)
    parts[:, table.SPLITS] = splits.repeat(splits)
    parts[:, table.SPLIT] = count_up(splits)
    is_split = parts[:, table.SPLITS] > 1
    parts[:, table.PART] = is_split.cumsum() - is_split
    return parts
