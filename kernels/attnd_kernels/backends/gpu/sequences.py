"""A request's rows of the sequence table, and the split-KV heuristic."""

import struct
from functools import lru_cache

import numpy as np

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.operands import kernel_ranges
from attnd_kernels.backends.gpu.plan import Table, count_up
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import Ints, OneRange, key_span

SPLIT_KV_MAX_ROWS = 128
SPLIT_KV_MIN_KEYS = 1024
# A shorter sequence needs no splits, but many of them gain by packed GQA: if so few rows share a key head, on
# at least so many keys, in at least so many heads over the batch.
PACKED_MAX_ROWS, PACKED_MIN_KEYS, PACKED_MIN_HEADS = 64, 128, 2048
SPLIT_KEYS = 256  # the fewest keys worth a split; starting a split costs about as much as this many
SPLIT_ROUNDS = 1, 2, 4  # how many times over the splits may fill the GPU's SMs
FEW_SEQUENCES = 256  # the most whose rows are joined as bytes; it bounds the memory of `_row_endings`' cache

_RANGE = struct.Struct(f"<{table.INDEX}i")


def uses_split_kv(problem: Problem) -> bool:
    """Whether the request has so few rows that it needs packed GQA, and perhaps splits of its keys."""
    if not 0 < problem.rows <= SPLIT_KV_MAX_ROWS or problem.keys < PACKED_MIN_KEYS:
        return False
    if problem.keys >= SPLIT_KV_MIN_KEYS:
        return problem.batch > 0
    group = problem.heads // problem.kv_heads
    return (
        group > 1
        and problem.rows * group <= PACKED_MAX_ROWS
        and problem.batch * problem.heads >= PACKED_MIN_HEADS
    )


def sequence_rows(
    problem: Problem, pack: int, tile_rows: int, num_sms: int, first_pages: Ints | None = None
) -> tuple[bytes, int, int]:
    """A row for each sequence; or, unless `num_sms` is 0, for each split of its keys.

    Returns the rows, how many of them are splits and so need scratch memory, and the most query rows of any
    split. `pack` is as `table.PACK`. `first_pages` says where each sequence's page table starts.
    """
    one, batch, heads = problem.shared_range, problem.batch, problem.heads
    if one and batch <= FEW_SEQUENCES and first_pages is None:  # the rows differ only after their range
        splits = _shared_splits(one, batch * heads // pack, pack, tile_rows, num_sms) if num_sms else 1
        rows = _RANGE.pack(*one).join(_row_endings(batch, heads, problem.kv_heads, pack, splits))
        return (rows, batch * splits, problem.rows) if splits > 1 else (rows, 0, 0)
    sequences = describe(problem, pack)
    if first_pages is not None:
        sequences[:, table.K_INDEX] = first_pages
    if not num_sms:
        return sequences.tobytes(), 0, 0
    sequences = split_keys(sequences, problem, tile_rows, num_sms)
    lengths = sequences[sequences[:, table.SPLITS] > 1, table.SQ]
    return sequences.tobytes(), len(lengths), int(lengths.max(initial=0))


def describe(problem: Problem, pack: int) -> Table:
    """A row of the sequence table for each sequence, with its keys unsplit."""
    sequences = _without_ranges(problem.batch, problem.heads, problem.kv_heads, pack)
    fields = sequences.T
    fields[: table.INDEX] = kernel_ranges(problem)
    if problem.packed:
        lengths = fields[table.SQ : table.SK + 1]
        fields[table.Q_INDEX : table.K_INDEX + 1] = lengths.cumsum(axis=1, dtype=np.int32) - lengths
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

    spans = (max(total / (num_sms * rounds), SPLIT_KEYS) for rounds in SPLIT_ROUNDS)
    splits = min((np.maximum((keys / span).astype(np.int64), 1) for span in spans), key=time)
    return _with_splits(sequences, splits)


def _shared_splits(one: OneRange, heads: int, pack: int, tile_rows: int, num_sms: int) -> int:
    """What `split_keys` chooses where all the sequences have one range, and so many packed `heads` in all."""
    start, stop = key_span(one)
    keys = max(stop - start, 0) + 1
    tiles = -(-one[table.SQ] * pack // tile_rows) * heads
    total, best, least_time = tiles * keys, 1, float("inf")
    for rounds in SPLIT_ROUNDS:
        span = total / (num_sms * rounds)
        splits = int(keys / max(span, SPLIT_KEYS)) or 1
        count = tiles * splits
        time = max(-(-count // num_sms) * (total / count + SPLIT_KEYS), keys / splits)
        if time < least_time:
            best, least_time = splits, time
        if span <= SPLIT_KEYS:  # more rounds would give the same splits
            break
    return best


@lru_cache(256)
def _row_endings(batch: int, heads: int, kv_heads: int, pack: int, splits: int) -> list[bytes]:
    """An empty string, then what follows the range in each row: joined by a range, they are the rows."""
    sequences = _with_splits(_without_ranges(batch, heads, kv_heads, pack), np.full(batch, splits))
    return [b"", *(row.tobytes() for row in sequences[:, table.INDEX :])]


def _without_ranges(batch: int, heads: int, kv_heads: int, pack: int) -> Table:
    fields = np.empty((table.SEQUENCE_FIELDS, batch), np.int32)
    fields[table.INDEX : table.HEADS] = np.arange(batch, dtype=np.int32)
    fields.T[:, table.HEADS :] = heads, heads // kv_heads, pack, 0, 1, 0
    return fields.T


def _with_splits(sequences: Table, splits: Ints) -> Table:
    parts = sequences.repeat(splits, axis=0)
    parts[:, table.SPLITS] = splits.repeat(splits)
    parts[:, table.SPLIT] = count_up(splits)
    is_split = parts[:, table.SPLITS] > 1
    parts[:, table.PART] = is_split.cumsum() - is_split
    return parts
