"""The decode kernel's tables. A record is one sequence as the kernel reads it, with its page table."""

import struct
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from attnd_kernels.backends.decode.tuning import Settings
from attnd_kernels.backends.gpu import table
from attnd_kernels.spec.ranges import OneRange, keys_seen

# Operands for the tokens that the kernel is to append. They reuse the indices of two that it does not need.
NEW_K, NEW_V = table.PARTIAL, table.STATS

# A record is a row of the sequence table, then these.
MASKED_FROM = table.SEQUENCE_FIELDS  # the first key that `mask_values` covers, or NO_KEY
NEW_KEYS = MASKED_FROM + 1  # how many of its last keys are in NEW_K and NEW_V, and not yet in its pages
Q_AT, K_AT, V_AT, OUT_AT, LSE_AT = range(NEW_KEYS + 1, NEW_KEYS + 6)  # bytes to add to the job's addresses
PAGES = LSE_AT + 1  # where the `Paged.kernel_table` starts

GRAIN = 16  # the alignment in bytes of Q_AT, K_AT, V_AT and OUT_AT
PLACES = struct.Struct("<5i")  # Q_AT to LSE_AT
NO_PLACES = bytes(PLACES.size)

# An entry of the work table, or of the list of rows to merge, is a row of int32.
JOB, RECORD, FIRST, SCRATCH_ROW = range(4)  # FIRST is the index of the sequence's first entry
ENTRY_FIELDS = 4

_FIELDS = struct.Struct(f"<{Q_AT}i")
_ENTRY = struct.Struct(f"<{ENTRY_FIELDS}i")


class Outline(NamedTuple):
    """The part of a record that depends only on lengths and the mask, with the counts that planning needs."""

    split_keys: int  # in each split
    fields: bytes  # the record up to Q_AT
    tiles: int  # work tiles, and so programs, over all splits
    merged_rows: int  # rows times heads; or 0 if the keys are not split
    splits: int


Record = tuple[Outline, bytes]  # the bytes are PLACES and then the page table


class Scratch(NamedTuple):
    """The device addresses of what the splits leave for the merge kernel."""

    partial: int  # unnormalised outputs
    stats: int  # row maxima and row sums


class Recorder(NamedTuple):
    """Makes the outlines of one job's sequences."""

    heads: int
    group: int
    settings: Settings
    lanes: int  # the GPU's SMs

    def outline(
        self,
        ranges: OneRange,
        index: int = 0,
        q_index: int = 0,
        masked_from: int = table.NO_KEY,
        new_keys: int = 0,
    ) -> Outline:
        """The number of splits depends on this sequence alone, so its bits are the same in any batch."""
        heads, group, settings, lanes = self
        sq, keys = ranges[table.SQ], keys_seen(ranges)
        tiles = heads // group * -(-sq * group // settings.rows)
        splits = min(round(keys / settings.split_keys), settings.split_waves * lanes // (tiles or 1)) or 1
        fields = _FIELDS.pack(
            *ranges, index, q_index, 0, heads, group, group, 0, splits, 0, masked_from, new_keys
        )
        return Outline(keys // splits, fields, tiles * splits, heads * sq if splits > 1 else 0, splits)


class Plan(NamedTuple):
    records: bytes
    work: bytes
    merges: bytes
    scratch_rows: int


def make_plan(jobs: Sequence[Sequence[Record]]) -> Plan:
    """Builds the tables of one launch. The longest splits go first, so that the launch ends on short ones."""
    ordered = [
        (outline.split_keys, outline, rest, job)
        for job, records in enumerate(jobs)
        for outline, rest in records
    ]
    ordered.sort(key=itemgetter(0), reverse=True)
    contents: list[bytes] = []
    work, merges = [], []
    at = tiles = merged = scratch_rows = 0
    for _, (_, fields, its_tiles, its_merged, splits), rest, job in ordered:
        contents += fields, rest
        work.append(_ENTRY.pack(job, at, tiles, scratch_rows) * its_tiles)
        if its_merged:
            merges.append(_ENTRY.pack(job, at, merged, scratch_rows) * its_merged)
            merged += its_merged
            scratch_rows += its_merged * splits
        at += Q_AT + len(rest) // 4
        tiles += its_tiles
    return Plan(b"".join(contents), b"".join(work), b"".join(merges), scratch_rows)
