"""A sequence as the decode kernel reads it, and the tables of a launch."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from attnd_kernels.backends.decode.tuning import Settings
from attnd_kernels.backends.gpu import table
from attnd_kernels.pages import PAGE_TOKENS, PageTable
from attnd_kernels.spec.ranges import OneRange, keys_seen

# A record is a row of the sequence table, then these.
MASKED_FROM = table.SEQUENCE_FIELDS  # the first key that `mask_values` covers, or NO_KEY
PAGES = MASKED_FROM + 1  # its page table

# An entry of the work table, or of the list of rows to merge, is a row of int32.
JOB, RECORD, FIRST, SCRATCH_ROW = range(4)  # FIRST is the sequence's first entry
ENTRY_FIELDS = 4

_RECORD = struct.Struct(f"<{PAGES}i")
_ENTRY = struct.Struct(f"<{ENTRY_FIELDS}i")


class Record(NamedTuple):
    split_keys: int
    content: bytes
    tiles: int
    merged_rows: int  # those of all its heads; or 0 if it is not split
    splits: int


class Recorder(NamedTuple):
    """Makes the records of one job."""

    heads: int
    group: int
    settings: Settings
    lanes: int  # multiprocessors

    def record(
        self, ranges: OneRange, index: int, q_index: int, pages: PageTable, masked_from: int = table.NO_KEY
    ) -> Record:
        """Its splits depend on this sequence alone, so steps may be joined into any job."""
        heads, group, settings, lanes = self
        sq, sk, keys = ranges[0], ranges[1], keys_seen(ranges)
        tiles = heads // group * -(-sq * group // settings.rows)
        splits = min(round(keys / settings.split_keys), settings.split_waves * lanes // (tiles or 1)) or 1
        fields = _RECORD.pack(*ranges, index, q_index, 0, heads, group, group, 0, splits, 0, masked_from)
        content = fields + pages[: -(-sk // PAGE_TOKENS)].tobytes()
        return Record(keys // splits, content, tiles * splits, heads * sq if splits > 1 else 0, splits)


class Plan(NamedTuple):
    records: bytes
    work: bytes
    merges: bytes
    scratch_rows: int


def make_plan(jobs: Sequence[Sequence[Record]]) -> Plan:
    """The longest splits go first, so that the launch ends on short ones."""
    ordered = [(record, job) for job, records in enumerate(jobs) for record in records]
    ordered.sort(key=lambda pair: -pair[0].split_keys)
    contents, work, merges = [], [], []
    at = tiles = merged = scratch_rows = 0
    for (_, content, its_tiles, its_merged, splits), job in ordered:
        contents.append(content)
        work.append(_ENTRY.pack(job, at, tiles, scratch_rows) * its_tiles)
        merges.append(_ENTRY.pack(job, at, merged, scratch_rows) * its_merged)
        at += len(content) // 4
        tiles += its_tiles
        merged += its_merged
        scratch_rows += its_merged * splits
    return Plan(b"".join(contents), b"".join(work), b"".join(merges), scratch_rows)
