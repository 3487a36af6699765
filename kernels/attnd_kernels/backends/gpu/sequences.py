"""A request's rows of the sequence table, and the split-KV heuristic."""

import numpy as np

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.plan import Table, count_up
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import Ints

SPLIT_KV_MAX_ROWS = 128
SPLIT_KV_MIN_KEYS = 1024
SPLIT_KEYS = 256  # the fewest keys worth a split; starting a split costs about as much as this many


def uses_split_kv(problem: Problem) -> bool:
    """Whether the request has too few rows to fill a GPU without packed GQA and split-KV."""
    return 0 < problem.rows <= SPLIT_KV_MAX_ROWS and problem.keys >= SPLIT_KV_MIN_KEYS and problem.batch > 0


def describe(problem: Problem, pack: int) -> Table:
    """A row of the sequence table for each sequence, with its keys unsplit. `pack` is as `table.PACK`."""
    rows = np.empty((table.SEQUENCE_FIELDS, problem.batch), np.int32)
    rows[: table.INDEX] = problem.ranges
    rows[table.INDEX : table.HEADS] = np.arange(problem.batch, dtype=np.int32)
    if problem.packed:
        lengths = rows[table.SQ : table.SK + 1]
        rows[table.Q_INDEX : table.K_INDEX + 1] = lengths.cumsum(axis=1, dtype=np.int32) - lengths
    sequences = rows.T
    sequences[:, table.HEADS :] = problem.heads, problem.heads // problem.kv_heads, pack, 0, 1, 0
    return sequences


def split_keys(sequences: Table, problem: Problem, tile_rows: int, num_sms: int) -> Table:
    """Repeats each sequence's row once for each split of its keys.

    It tries splits that fill the GPU's `num_sms` SMs once, twice and four times, and takes the fastest by
    estimate.
    """
    ranges, pack = problem.ranges, int(sequences[0, table.PACK])
    keys = np.maximum(ranges.stop(ranges.sq - 1) - ranges.start(0), 0) * (ranges.sq > 0) + 1
    tiles = -(-ranges.sq * pack // tile_rows) * (problem.heads // pack)
    total = int(tiles @ keys)

    def time(splits: Ints) -> float:
        count = max(int(tiles @ splits), 1)
        rounds = -(-count // num_sms)
        return max(rounds * (total / count + SPLIT_KEYS), float((keys / splits).max()))

    spans = (max(total / (num_sms * rounds), SPLIT_KEYS) for rounds in (1, 2, 4))
    splits = min((np.maximum((keys / span).astype(np.int64), 1) for span in spans), key=time)
    parts = sequences.repeat(splits, axis=0)
    parts[:, table.SPLITS] = splits.repeat(splits)
    parts[:, table.SPLIT] = count_up(splits)
    is_split = parts[:, table.SPLITS] > 1
    parts[:, table.PART] = is_split.cumsum() - is_split
    return parts
