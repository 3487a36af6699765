"""The decode kernels' tables. A record is one sequence as they read it, with its page table."""

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from attnd_kernels.backends.decode.tuning import Settings
from attnd_kernels.backends.gpu import table
from attnd_kernels.pages import GAP, PAGE_TOKENS
from attnd_kernels.spec.ranges import OneRange, key_span

# Operands for the tokens that the kernel is to append. They reuse the indices of two that it does not need.
NEW_K, NEW_V = table.PARTIAL, table.STATS

# A job is a row of the job table, then these.
MAIN_WIDTH = table.JOB_FIELDS  # the columns of a key that come before its tail
K_SCALES, V_SCALES, ROTARY = range(MAIN_WIDTH + 1, MAIN_WIDTH + 4)  # those parts of the page at unit 0
ROTARY_BYTES = ROTARY + 1  # of a row
LISTED, LISTS, LIST_STRIDES = range(ROTARY_BYTES + 1, ROTARY_BYTES + 4)  # `key_indices`: n, and an operand
JOB_FIELDS = LIST_STRIDES + table.AXES
JOB_ENDING = struct.Struct(f"<{JOB_FIELDS - MAIN_WIDTH}q")

# A record is a row of the sequence table, then these.
MASKED_FROM = table.SEQUENCE_FIELDS  # the first key that `mask_values` covers, or NO_KEY
NEW_KEYS = MASKED_FROM + 1  # how many of its last keys are in NEW_K and NEW_V, and not yet in its pages
KEY_TILES, SPLIT_TILES = NEW_KEYS + 1, NEW_KEYS + 2  # the most key tiles that a row visits; those of a split
Q_AT, K_AT, V_AT, OUT_AT, LSE_AT = range(NEW_KEYS + 3, NEW_KEYS + 8)  # bytes to add to the job's addresses
PAGES = LSE_AT + 1  # where the `Paged.kernel_table` starts

GRAIN = 16  # the alignment in bytes of Q_AT, K_AT, V_AT and OUT_AT
PLACES = struct.Struct("<5i")  # Q_AT to LSE_AT
NO_PLACES = bytes(PLACES.size)

# An entry of the work table, or of the list of rows to merge, is a row of int32.
JOB, RECORD, FIRST, SCRATCH_ROW = range(4)  # an entry's index, less FIRST, numbers it in its sequence
ENTRY_FIELDS = 4
ENTRY_BYTES = 4 * ENTRY_FIELDS
# In the table of shared prefixes, an entry names a run of later entries: one for each of its sequences.
MEMBERS, MEMBER_COUNT = 0, 1

# A program takes about as long to start as to read this many key tiles, and so does the merge kernel.
START_TILES = 5
SPREAD_COST = 1.5  # a key tile takes so much longer if its partial goes through the merge kernel
SPREAD_PER_SM = 2  # programs
LEAST_SPARED_WAVES = 1  # programs for each SM that shared prefixes must spare, to pay for their own launch

_FIELDS = struct.Struct(f"<{Q_AT}i")
_ENTRY = struct.Struct(f"<{ENTRY_FIELDS}i")


class Outline(NamedTuple):
    """The part of a record that depends only on lengths and the mask, with the counts that planning needs."""

    longest: int  # the key tiles of its first split
    fields: bytes  # the record up to Q_AT
    tiles: int  # work tiles, and so programs, for each split
    key_tiles: int
    splits: int
    rows: int  # times heads
    shareable: int  # how many of its first splits every row sees whole, and another sequence may share
    kind: Hashable  # what else sequences must agree on to share a split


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
    pack: int  # as `table.PACK`
    pool: Hashable = None  # equal for jobs in whose page tables a unit means the same keys
    listed: int | None = None  # the length of each row's `key_indices`

    def outline(
        self,
        ranges: OneRange,
        index: int = 0,
        q_index: int = 0,
        masked_from: int = table.NO_KEY,
        new_keys: int = 0,
        k_index: int = 0,
    ) -> Outline:
        """The splits depend on this sequence alone, so its bits are the same in any batch."""
        heads, group, settings, lanes, pack, pool, listed = self
        sq, sk, _, low, high, chunk, prefix, _ = ranges
        if listed is None:
            row_tiles, key_tiles = -(-sq * pack // settings.rows), _key_tiles(ranges, settings.keys)
        else:
            row_tiles, key_tiles = sq * -(-pack // settings.rows), -(-listed // settings.keys)
        tiles, key_tiles = heads // pack * row_tiles, key_tiles or 1
        # A split's length only ever doubles, so that forks of unequal lengths mostly have the same splits.
        span, most = settings.split_keys // settings.keys, settings.split_waves * lanes // (tiles or 1) or 1
        span <<= ((key_tiles - 1) // (span * most)).bit_length()
        if shortest := settings.short_split_keys // settings.keys:
            span = min(span, shortest << ((key_tiles - 1) // (shortest * min(most, 4))).bit_length())
        splits = -(-key_tiles // span)

        shareable = 0
        if settings.prefix_rows and 0 < sq * pack <= settings.rows and sq - 1 + low < chunk:
            unmasked = min(max(high, prefix), sk - new_keys)
            shareable = min(unmasked // (span * settings.keys), splits - 1)
        fields = _FIELDS.pack(
            *ranges,
            index,
            q_index,
            k_index,
            heads,
            group,
            pack,
            0,
            splits,
            0,
            masked_from,
            new_keys,
            key_tiles,
            span,
        )
        kind = pool, heads, sq, span
        return Outline(min(span, key_tiles), fields, tiles, key_tiles, splits, heads * sq, shareable, kind)


def _key_tiles(ranges: OneRange, keys: int) -> int:
    """What `work.all_key_tiles` counts for a work tile of all the rows."""
    (start, stop), sinks = key_span(ranges), ranges[table.SINKS]
    end = -(-stop // keys)
    begin = start // keys if start < stop else end
    return min(-(-sinks // keys), begin) + end - begin


class Plan(NamedTuple):
    records: bytes
    work: bytes
    merges: bytes
    scratch_rows: int
    per_sm: int  # how many programs of `decode_kernel` should share an SM
    spread: int = 0  # if not 0, each program takes so many key tiles instead of one split
    prefixes: bytes = b""  # an entry for each program of `prefix_kernel`, and then the members
    prefix_count: int = 0


# Equally long programs of one sequence, as `(key tiles, first, stop, job, record, scratch row)`. `first` and
# `stop` number the programs within the sequence. It is a bare tuple, since every step makes two.
Run = tuple[int, int, int, int, int, int]


class Prefix(NamedTuple):
    """A run of splits whose pages several sequences share."""

    members: list[int]  # indices of records
    first: int
    stop: int


def make_plan(jobs: Sequence[Sequence[Record]], settings: Settings, lanes: int) -> Plan:
    """Builds the tables of one launch."""
    records = [record for its in jobs for record in its]
    owners = [job for job, its in enumerate(jobs) for _ in its]
    spread = _spread(records, lanes) if settings.spreads else 0
    prefixes = [] if spread or not settings.prefix_rows else _worth_sharing(records, settings, lanes)
    shared = {member: prefix.stop for prefix in prefixes for member in prefix.members}

    contents: list[bytes] = []
    runs: list[Run] = []
    merges, entries = [], []
    at = merged = scratch_rows = 0
    for index, ((longest, fields, tiles, key_tiles, splits, rows, _, _), rest) in enumerate(records):
        job = owners[index]
        contents += fields, rest
        span, first = spread or longest, shared.get(index, 0) * tiles if shared else 0
        whole, left = divmod(key_tiles, span)
        if first < whole * tiles:
            runs.append((span, first, whole * tiles, job, at, scratch_rows))
        if left:
            runs.append((left, whole * tiles, (whole + 1) * tiles, job, at, scratch_rows))
        entries.append(entry := _ENTRY.pack(job, at, merged, scratch_rows))
        if spread or splits > 1:
            merges.append(entry * rows)
            merged += rows
            scratch_rows += rows * (key_tiles if spread else splits)
        at += Q_AT + len(rest) // 4
    work, per_sm = _work_table(runs, settings, lanes)
    tables = b"".join(contents), work, b"".join(merges)
    prefix_table = _prefix_table(prefixes, records, entries, settings)
    return Plan(*tables, scratch_rows, per_sm, spread, *prefix_table)


def _work_table(runs: list[Run], settings: Settings, lanes: int) -> tuple[bytes, int]:
    """`Plan.work` and `Plan.per_sm`. The longest programs go first, so that the launch ends on short ones."""
    runs.sort(key=itemgetter(0), reverse=True)
    work = []
    programs = key_tiles = 0
    for length, first, stop, job, at, scratch_row in runs:
        work.append(_ENTRY.pack(job, at, programs - first, scratch_row) * (stop - first))
        programs += stop - first
        key_tiles += length * (stop - first)
    return b"".join(work), _programs_per_sm(key_tiles, runs[0][0] if runs else 1, settings, lanes)


def _programs_per_sm(key_tiles: int, longest: int, settings: Settings, lanes: int) -> int:
    """Two or three. A wave that is nearly empty takes about half as long as a full one, so this takes the
    number that leaves fewer places empty in the last wave.
    """
    programs = -(-key_tiles // longest)  # all the work, as if each program were the longest
    if programs <= 2 * lanes:  # with room for three, some SMs would get three while others stood idle
        return 2
    if settings.needs_three or longest <= 2 * START_TILES:  # short programs spend much of their time starting
        return 3
    return 3 if -programs % (3 * lanes) <= -programs % (2 * lanes) else 2


def _spread(records: Sequence[Record], lanes: int) -> int:
    """`Plan.spread`: 0 unless whole splits would leave most SMs idle, and else enough to fill them once."""
    if not 0 < len(records) < lanes:
        return 0
    outlines, slots = [outline for outline, _ in records], SPREAD_PER_SM * lanes
    key_tiles = sum(its.tiles * its.key_tiles for its in outlines)
    if START_TILES + SPREAD_COST * key_tiles / lanes >= max(its.longest for its in outlines):
        return 0
    # Each sequence's last program is short of tiles, so one wave may need a little more than the mean.
    mean = -(-key_tiles // slots) or 1
    for spread in mean, mean + 1:
        if sum(its.tiles * -(-its.key_tiles // spread) for its in outlines) <= slots:
            return spread
    return mean


def _worth_sharing(records: Sequence[Record], settings: Settings, lanes: int) -> list[Prefix]:
    """The shared prefixes, if they spare enough programs."""
    prefixes = list(_find_prefixes(records, settings.keys))
    spared = sum(
        (len(members) * records[members[0]][0].tiles - _prefix_tiles(members, records, settings))
        * (stop - first)
        for members, first, stop in prefixes
    )
    return prefixes if spared >= LEAST_SPARED_WAVES * lanes else []


def _find_prefixes(records: Sequence[Record], tile_keys: int) -> Iterator[Prefix]:
    """Walks the tree of forks by comparing page tables. A prefix comes before its branches."""

    def pages(index: int, first: int, stop: int) -> bytes:
        """The table's entries for those splits. The first split's come with the table's gap."""
        outline, rest = records[index]
        start, step = PLACES.size + GAP.size, 4 * outline.longest * tile_keys // PAGE_TOKENS
        return rest[start + first * step if first else PLACES.size : start + stop * step]

    roots = [index for index, (outline, _) in enumerate(records) if outline.shareable]
    first_page = slice(PLACES.size + GAP.size, PLACES.size + GAP.size + 4)
    pending = [(roots, 0)] if len({records[index][1][first_page] for index in roots}) < len(roots) else []
    while pending:
        (candidates, first), branches = pending.pop(), defaultdict(list)
        for index in candidates:
            if (outline := records[index][0]).shareable > first:
                branches[outline.kind, pages(index, first, first + 1)].append(index)
        for members in (members for members in branches.values() if len(members) > 1):
            stop, limit = first + 1, min(records[index][0].shareable for index in members)
            # What the least and the greatest table have in common, all have.
            least, *_, greatest = sorted(members, key=lambda index: pages(index, first, limit))
            while stop < limit and pages(least, stop, stop + 1) == pages(greatest, stop, stop + 1):
                stop += 1
            yield Prefix(members, first, stop)
            pending.append((members, stop))


def _prefix_tiles(members: Sequence[int], records: Sequence[Record], settings: Settings) -> int:
    """The work tiles of one shared split. A sequence that shares has one work tile for each key head."""
    outline = records[members[0]][0]
    return outline.tiles * -(-len(members) * (outline.rows // outline.tiles) // settings.prefix_rows)


def _prefix_table(
    prefixes: Sequence[Prefix], records: Sequence[Record], entries: Sequence[bytes], settings: Settings
) -> tuple[bytes, int]:
    """`Plan.prefixes` and `Plan.prefix_count`. `entries` has an entry that names each record."""
    tiles = [_prefix_tiles(prefix.members, records, settings) for prefix in prefixes]
    count = sum(its * (prefix.stop - prefix.first) for its, prefix in zip(tiles, prefixes, strict=True))
    work: list[bytes] = []
    named: list[bytes] = []
    programs = 0
    for its, (members, first, stop) in zip(tiles, prefixes, strict=True):
        work.append(
            _ENTRY.pack(count + len(named), len(members), programs - its * first, 0) * (its * (stop - first))
        )
        named += [entries[index] for index in members]
        programs += its * (stop - first)
    return b"".join(work + named), count
