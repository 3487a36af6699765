"""How a kernel reads the tables: which tile is mine, where are its tensors, which keys does it visit?

These functions name no layout, so plain Triton and Gluon can both call them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels import pages as paging
from attnd_kernels.backends.gpu import table


class Work(NamedTuple):
    bases: tl.tuple  # an address for each operand
    job: tl.tensor  # points at a row of the job table
    sequence: tl.tensor  # and of the sequence table
    head: tl.tensor
    row: tl.tensor


class Walk(NamedTuple):
    """The key tiles that a tile of rows visits: those with sink tokens, a gap, then those of its range."""

    first: tl.tensor  # steps that belong to earlier splits
    steps: tl.tensor
    lead: tl.tensor  # steps before the gap
    gap: tl.tensor
    mask_tiles: tl.tensor  # points at this row tile's list, where there is one


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def vector_pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For addresses on 16 bytes. The hint must sit on the cast itself: on a call, inlining drops it."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def read_work(tables: tl.tuple, bases: tl.tuple, index: tl.tensor) -> Work:
    """`tables` holds the addresses of the jobs, the sequences and the work."""
    entry = pointer(tables[2], tl.int32) + index.to(tl.int64) * table.WORK_FIELDS
    job = pointer(tables[0], tl.int64) + tl.load(entry + table.JOB) * table.JOB_FIELDS
    sequence = pointer(tables[1], tl.int32) + tl.load(entry + table.SEQUENCE) * table.SEQUENCE_FIELDS
    return Work(bases, job, sequence, tl.load(entry + table.HEAD), tl.load(entry + table.ROW))


@triton.jit
def job_int(work: Work, field: tl.constexpr) -> tl.tensor:
    return tl.load(work.job + field).to(tl.int32)


@triton.jit
def job_float(work: Work, field: tl.constexpr) -> tl.tensor:
    return job_int(work, field).to(tl.float32, bitcast=True)


@triton.jit
def has(work: Work, operand: tl.constexpr) -> tl.tensor:
    return (job_int(work, table.PRESENT) & (1 << operand)) != 0


@triton.jit
def row_stride(work: Work, operand: tl.constexpr) -> tl.tensor:
    return tl.load(work.job + table.STRIDES + 3 * operand + 2)


@triton.jit
def address(work: Work, operand: tl.constexpr, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where a row of an operand starts, in 64 bits. `head` and `row` are scalars or vectors."""
    if operand <= table.LSE:
        index = tl.load(work.sequence + table.Q_INDEX)
    elif operand <= table.PAGES:
        index = tl.load(work.sequence + table.K_INDEX)
    elif operand <= table.STATS:
        index = tl.load(work.sequence + table.PART)
    else:
        index = tl.load(work.sequence + table.INDEX)
    strides = work.job + table.STRIDES + 3 * operand
    start = work.bases[operand] + tl.load(work.job + operand) + index * tl.load(strides)
    return start + head * tl.load(strides + 1) + row * tl.load(strides + 2)


@triton.jit
def key_head(work: Work) -> tl.tensor:
    return work.head // tl.load(work.sequence + table.GROUP)


@triton.jit
def find_pages(work: Work) -> tl.tuple:
    """The sequence's page table, and whether it has one."""
    return pointer(address(work, table.PAGES, 0, 0), tl.int32), has(work, table.PAGES)


@triton.jit
def find_key(pages: tl.tuple, key: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """Where a key is, from the start of K or V: the bytes to its page, and its row there."""
    entries, paged = pages
    unit = tl.load(entries + key // paging.PAGE_TOKENS, mask=paged & exists, other=0)
    return unit.to(tl.int64) * paging.UNIT, tl.where(paged, key & (paging.PAGE_TOKENS - 1), key)


@triton.jit
def locate(work: Work, offset: tl.tensor, PACKED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The query head and the row that stand at an offset into the tile."""
    head, row = work.head, work.row + offset
    if PACKED:
        pack = tl.load(work.sequence + table.PACK)
        head, row = head + row % pack, row // pack
    return head, row


@triton.jit
def is_live(work: Work, row: tl.tensor) -> tl.tensor:
    return row < tl.load(work.sequence + table.SQ)


@triton.jit
def row_span(
    work: Work, offset: tl.constexpr, count: tl.constexpr, PACKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last row among `count` offsets, less those past the sequence's end."""
    last = tl.minimum(locate(work, offset + count - 1, PACKED)[1], tl.load(work.sequence + table.SQ) - 1)
    return locate(work, offset, PACKED)[1], last


@triton.jit
def key_start(work: Work, row: tl.tensor) -> tl.tensor:
    """As `KeyRanges.start`."""
    start = tl.maximum(row + tl.load(work.sequence + table.LOW), 0)
    chunk = tl.load(work.sequence + table.CHUNK)
    if chunk > 1:  # spares every other mask a division
        start -= start % chunk
    return start


@triton.jit
def key_stop(work: Work, row: tl.tensor) -> tl.tensor:
    """As `KeyRanges.stop`."""
    stop = tl.maximum(row + tl.load(work.sequence + table.HIGH), tl.load(work.sequence + table.PREFIX))
    return tl.minimum(stop, tl.load(work.sequence + table.SK))


@triton.jit
def plan_walk(
    work: Work, ROWS: tl.constexpr, KEYS: tl.constexpr, PACKED: tl.constexpr, masked: tl.tensor
) -> Walk:
    walk = whole_walk(work, ROWS, KEYS, PACKED, masked)
    if PACKED:  # only short queries are split
        walk = share_walk(walk, tl.load(work.sequence + table.SPLIT), tl.load(work.sequence + table.SPLITS))
    return walk


@triton.jit
def share_walk(walk: Walk, split: tl.tensor, splits: tl.tensor) -> Walk:
    share, spare = walk.steps // splits, walk.steps % splits
    first, steps = split * share + tl.minimum(split, spare), share + (split < spare).to(tl.int32)
    return Walk(first, steps, walk.lead, walk.gap, walk.mask_tiles)


@triton.jit
def whole_walk(
    work: Work, ROWS: tl.constexpr, KEYS: tl.constexpr, PACKED: tl.constexpr, masked: tl.tensor
) -> Walk:
    """Ranges never move left as rows go down, so a tile's first and last rows bound all that it sees."""
    first_row, last_row = row_span(work, 0, ROWS, PACKED)
    start, stop = key_start(work, first_row), key_stop(work, last_row)
    end = (stop + (KEYS - 1)) // KEYS
    begin = tl.where(start < stop, start // KEYS, end)
    lead = tl.minimum((tl.load(work.sequence + table.SINKS) + (KEYS - 1)) // KEYS, begin)
    mask_tiles = work.sequence
    if masked:  # count in places of the list of tiles that show something, not in tiles
        mask_tiles = pointer(address(work, table.MASK_TILES, work.head, first_row // ROWS), tl.int32)
        lead = tl.load(mask_tiles + 2 * lead)
        begin = tl.load(mask_tiles + 2 * begin)
        end = tl.load(mask_tiles + 2 * end)
    steps = lead + end - begin
    return Walk(steps * 0, steps, lead, begin - lead, mask_tiles)


@triton.jit
def key_tile(
    walk: Walk, step: tl.tensor, KEYS: tl.constexpr, masked: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A step's first key, and whether `mask_values` hides part of its tile. An empty walk gives NO_KEY."""
    place = walk.first + step
    place += tl.where(place < walk.lead, 0, walk.gap)
    entry = place * 2
    if masked:
        entry = tl.load(walk.mask_tiles + 2 * place + 1, mask=walk.steps > 0, other=0)
    return tl.where(walk.steps > 0, (entry >> 1) * KEYS, table.NO_KEY), (entry & 1) != 0
