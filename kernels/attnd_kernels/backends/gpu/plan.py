"""Turns sequences into an ordered list of work tiles. NumPy only, with no loop over sequences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnd_kernels.backends.gpu import table
from attnd_kernels.spec.ranges import Ints, KeyRanges

Table = NDArray[np.int32]

# How many bytes of K and V may be in use at once. An H100's 50 MB of L2 is two partitions, and each keeps its
# own copy of what all SMs read.
WAVE_BYTES = 16 << 20


class Plan(NamedTuple):
    work: Table
    merges: bytes  # the rows to merge, as another work table
    most_rows: int  # of any sequence, counting the heads that packed GQA interleaves; only split-KV reads it


def make_plan(sequence_rows: Sequence[bytes], rows: int, key_bytes: int, by_head: bool = False) -> Plan:
    """`sequence_rows` has each job's rows of the sequence table. The rest is as for `order_work`."""
    sequences, jobs = read_sequences(sequence_rows)
    work = order_work(sequences, jobs, rows, key_bytes, by_head)
    merges = list_merges(sequences, jobs).tobytes() if sequences[:, table.SPLIT].any() else b""
    most_rows = int((sequences[:, table.SQ] * sequences[:, table.PACK]).max(initial=0))
    return Plan(np.ascontiguousarray(work), merges, most_rows)


def read_sequences(sequence_rows: Sequence[bytes]) -> tuple[Table, Ints]:
    """The sequence table, and each sequence's job."""
    counts = [len(rows) // table.SEQUENCE_BYTES for rows in sequence_rows]
    sequences = np.frombuffer(b"".join(sequence_rows), np.int32).reshape(-1, table.SEQUENCE_FIELDS)
    return sequences, np.arange(len(counts)).repeat(counts)


def order_work(sequences: Table, jobs: Ints, rows: int, key_bytes: int, by_head: bool = False) -> Table:
    """The tiles of `rows` rows, in the order to start them. `jobs` gives each sequence's job.

    A sequence's key heads are cut into sections that fit in L2, and sections are gathered into waves
    that do. Waves run one after another; inside a wave the longest tiles go first. `key_bytes` is the
    size of one key and its value. `by_head` makes each key head a wave, across all sequences: they
    then share the reads of a bias.
    """
    fields = sequences.T.astype(np.int64)
    head_bytes = fields[table.SK] * key_bytes // fields[table.SPLITS] + 1
    key_heads = fields[table.HEADS] // fields[table.GROUP]
    section_heads = np.minimum(np.maximum((0 if by_head else WAVE_BYTES) // head_bytes, 1), key_heads)
    tiles = (fields[table.SQ] * fields[table.PACK] + (rows - 1)) // rows

    # Long sequences come first, and waves are counted from the end: the last is then full of short tiles.
    longest_first = (-head_bytes).argsort(kind="stable")
    bytes_after = np.empty_like(head_bytes)
    bytes_after[longest_first[::-1]] = (head_bytes * key_heads)[longest_first[::-1]].cumsum()

    # A run is one tile of rows in every head of a section.
    counts = (-(-key_heads // section_heads) * tiles)[longest_first]
    sequence = longest_first.repeat(counts)
    section, tile = np.divmod(count_up(counts), tiles[sequence])
    # Where lengths tie, the last rows go first: under most mask tensors they see the most keys.
    tile = tiles[sequence] - 1 - tile
    fields, section_heads = fields.take(sequence, axis=1), section_heads[sequence]
    first_head = section * section_heads
    end_head = np.minimum(first_head + section_heads, key_heads[sequence])

    ranges, pack, row = KeyRanges(*fields[: table.INDEX]), fields[table.PACK], tile * rows
    keys = ranges.stop((row + (rows - 1)) // pack) - ranges.start(row // pack) + ranges.sinks
    shortness = -keys // fields[table.SPLITS]
    if by_head:
        order = np.lexsort((-tile, shortness, section))
    else:
        order = np.lexsort(
            (shortness, -((bytes_after[sequence] - end_head * head_bytes[sequence]) // WAVE_BYTES))
        )

    # One column more than the table's: the step from head to head.
    runs = np.array([jobs[sequence], sequence, first_head * fields[table.GROUP], row, pack], np.int32)
    counts = ((end_head - first_head) * fields[table.GROUP] // pack)[order]
    runs = runs.take(order, axis=1)
    work: Table = runs[: table.WORK_FIELDS].T.repeat(counts, axis=0)
    work[:, table.HEAD] += count_up(counts) * runs[-1].repeat(counts)
    return work


def cut_work(
    sequences: Table, work: Table, rows: int, tile_keys: int, slices: int, num_sms: int
) -> list[int]:
    """The bounds of at most `slices` runs of about equal work, each a multiple of `num_sms` work tiles."""
    fields = sequences.T.astype(np.int64).take(work[:, table.SEQUENCE], axis=1)
    ranges, pack, row = KeyRanges(*fields[: table.INDEX]), fields[table.PACK], work[:, table.ROW]
    keys = np.maximum(ranges.stop((row + (rows - 1)) // pack) - ranges.start(row // pack), 0) + ranges.sinks
    done = (keys // fields[table.SPLITS] + tile_keys).cumsum()
    cuts = done.searchsorted(np.linspace(0, done.max(initial=0), slices, endpoint=False)) // num_sms * num_sms
    return [*np.unique(cuts).tolist(), len(work)]


def list_merges(sequences: Table, jobs: Ints) -> Table:
    """A row of the work table for each row of each head whose keys were split. It names the first split."""
    (split,) = ((sequences[:, table.SPLITS] > 1) & (sequences[:, table.SPLIT] == 0)).nonzero()
    counts = sequences[split, table.SQ] * sequences[split, table.HEADS]
    sequence = split.repeat(counts)
    head, row = np.divmod(count_up(counts), sequences[sequence, table.SQ])
    return np.stack([jobs[sequence], sequence, head, row], axis=1, dtype=np.int32)


def count_up(counts: NDArray[np.integer]) -> Table:
    """`range(n)` for each n in `counts`, concatenated."""
    ends = counts.cumsum(dtype=np.int32)
    total = int(ends[-1]) if len(ends) else 0
    counted = np.arange(total, dtype=np.int32)
    counted -= (ends - counts).astype(np.int32).repeat(counts)
    return counted
