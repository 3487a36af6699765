"""How a kernel reads the tables: its work tile, the addresses of its tensors, and the key tiles to visit.

These functions name no register layout, so plain Triton and Gluon can both call them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels import pages as paging
from attnd_kernels.backends.gpu import table


class Work(NamedTuple):
    """A work tile: a run of rows in one head of one sequence, or of one split of its keys."""

    bases: tl.tuple  # what each operand's address in the job table counts from
    job: tl.tensor  # points at a row of the job table
    sequence: tl.tensor  # points at a row of the sequence table
    head: tl.tensor  # the first of them, with packed GQA
    row: tl.tensor  # the tile's first; with packed GQA, it counts interleaved rows


class HeadRow(NamedTuple):
    head: tl.tensor
    row: tl.tensor


class KeyTile(NamedTuple):
    key: tl.tensor  # its first
    partial: tl.tensor  # `table.PARTIAL_VALUES` and so on, for the masks that hide some of it


class PageTable(NamedTuple):
    entries: tl.tensor  # points at the pool unit of each of the sequence's pages
    is_paged: tl.tensor  # False where K and V are plain tensors
    gap_first: tl.tensor  # these two are a `pages.Gap`
    gap_pages: tl.tensor


class KeyLocation(NamedTuple):
    page_offset: tl.tensor  # bytes from the start of K or V; 0 unless they are paged
    row: tl.tensor  # from there
    is_kept: tl.tensor  # False in the table's gap, where nothing may be read


class KeyTiles(NamedTuple):
    """The key tiles that a work tile visits: those with sink tokens, a gap, then those of its range."""

    first: tl.tensor  # how many of them belong to earlier splits
    iterations: tl.tensor  # of the mainloop: one for each key tile of this split
    sink_tiles: tl.tensor  # how many lie before the gap
    gap: tl.tensor
    mask_tiles: tl.tensor  # with a mask tensor, points at these rows' list from `mask_tiles.py`


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def vector_pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For 16-byte-aligned addresses. The hint must sit on the cast itself: on a call, inlining drops it."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def read_work(tables: tl.tuple, bases: tl.tuple, index: tl.tensor) -> Work:
    """The work tile at `index`. `tables` is a `table.Addresses`; `bases` has an address for each operand."""
    jobs, sequences, entries = tables
    entry = pointer(entries, tl.int32) + index.to(tl.int64) * table.WORK_FIELDS
    job = pointer(jobs, tl.int64) + tl.load(entry + table.JOB) * table.JOB_FIELDS
    sequence = pointer(sequences, tl.int32) + tl.load(entry + table.SEQUENCE) * table.SEQUENCE_FIELDS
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
    return tl.load(work.job + table.STRIDES + table.AXES * operand + table.ROW_AXIS)


@triton.jit
def sequence_stride(work: Work, operand: tl.constexpr) -> tl.tensor:
    return tl.load(work.job + table.STRIDES + table.AXES * operand + table.SEQUENCE_AXIS)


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
    strides = work.job + table.STRIDES + table.AXES * operand
    start = work.bases[operand] + tl.load(work.job + operand) + index * tl.load(strides + table.SEQUENCE_AXIS)
    return start + head * tl.load(strides + table.HEAD_AXIS) + row * tl.load(strides + table.ROW_AXIS)


@triton.jit
def mask_address(work: Work, operand: tl.constexpr, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """As `address`, for an operand that may have an entry for each key head instead of each query head."""
    if (job_int(work, table.BY_KEY_HEAD) & (1 << operand)) != 0:
        head = head * 0 + key_head(work)
    return address(work, operand, head, row)


@triton.jit
def key_head(work: Work) -> tl.tensor:
    return work.head // tl.load(work.sequence + table.GROUP)


@triton.jit
def read_pages(start: tl.tensor, is_paged: tl.tensor) -> PageTable:
    """`start` points at a `Paged.kernel_table`."""
    gap_first, gap_pages = tl.load(start, mask=is_paged, other=0), tl.load(start + 1, mask=is_paged, other=0)
    return PageTable(start + 2, is_paged, gap_first, gap_pages)


@triton.jit
def find_pages(work: Work) -> PageTable:
    return read_pages(pointer(address(work, table.PAGES, 0, 0), tl.int32), has(work, table.PAGES))


@triton.jit
def find_key(pages: PageTable, key: tl.tensor, exists: tl.tensor) -> KeyLocation:
    """Looks a key up in the page table, which is read only where the key `exists`."""
    entries, paged, gap_first, gap_pages = pages
    page = key // paging.PAGE_TOKENS
    is_kept = (page < gap_first) | (page >= gap_first + gap_pages)
    entry = page - tl.where(page < gap_first, 0, gap_pages)
    unit = tl.load(entries + entry, mask=paged & exists & is_kept, other=0)
    row = tl.where(paged, key & (paging.PAGE_TOKENS - 1), key)
    return KeyLocation(unit.to(tl.int64) * paging.UNIT, row, is_kept)


@triton.jit
def locate(work: Work, offset: tl.tensor, PACK_GQA: tl.constexpr) -> HeadRow:
    """The query head and the row that stand at an offset into the tile."""
    head, row = work.head, work.row + offset
    if PACK_GQA:
        pack = tl.load(work.sequence + table.PACK)
        head, row = head + row % pack, row // pack
    return HeadRow(head, row)


@triton.jit
def is_live(work: Work, row: tl.tensor) -> tl.tensor:
    return row < tl.load(work.sequence + table.SQ)


@triton.jit
def is_split(work: Work) -> tl.tensor:
    return tl.load(work.sequence + table.SPLITS) > 1


@triton.jit
def row_span(
    work: Work, offset: tl.tensor, count: tl.tensor, PACK_GQA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and last row indices among `count` rows of the tile, clipped to the sequence's end."""
    last = tl.minimum(locate(work, offset + count - 1, PACK_GQA).row, tl.load(work.sequence + table.SQ) - 1)
    return locate(work, offset, PACK_GQA).row, last


@triton.jit
def key_start(work: Work, row: tl.tensor) -> tl.tensor:
    """The first key of a row's range, as `KeyRanges.start`."""
    start = tl.maximum(row + tl.load(work.sequence + table.LOW), 0)
    chunk = tl.load(work.sequence + table.CHUNK)
    if chunk > 1:  # spares every other mask a division
        start -= start % chunk
    return start


@triton.jit
def key_stop(work: Work, row: tl.tensor) -> tl.tensor:
    """One past the last key that a row sees, as `KeyRanges.stop`."""
    stop = tl.maximum(row + tl.load(work.sequence + table.HIGH), tl.load(work.sequence + table.PREFIX))
    return tl.minimum(stop, tl.load(work.sequence + table.SK))


@triton.jit
def find_key_tiles(
    work: Work,
    rows: tl.tensor,
    KEYS: tl.constexpr,
    SPLIT_KV: tl.constexpr,
    masked: tl.tensor,
    first_key: tl.tensor = 0,
) -> KeyTiles:
    """The key tiles of this work tile's split. A kernel with SPLIT_KV also has packed GQA."""
    key_tiles = all_key_tiles(work, rows, KEYS, SPLIT_KV, masked, first_key)
    if SPLIT_KV:
        key_tiles = split_key_tiles(
            key_tiles, tl.load(work.sequence + table.SPLIT), tl.load(work.sequence + table.SPLITS)
        )
    return key_tiles


@triton.jit
def split_key_tiles(key_tiles: KeyTiles, split: tl.tensor, splits: tl.tensor) -> KeyTiles:
    """One split's even share of the key tiles."""
    share, spare = key_tiles.iterations // splits, key_tiles.iterations % splits
    first, iterations = split * share + tl.minimum(split, spare), share + (split < spare).to(tl.int32)
    return KeyTiles(first, iterations, key_tiles.sink_tiles, key_tiles.gap, key_tiles.mask_tiles)


@triton.jit
def all_key_tiles(
    work: Work,
    rows: tl.tensor,
    KEYS: tl.constexpr,
    PACK_GQA: tl.constexpr,
    masked: tl.tensor,
    first_key: tl.tensor = 0,
) -> KeyTiles:
    """The key tiles of all splits together, for a work tile of so many `rows`. Only sink tokens are visited
    before `first_key`.

    Key ranges never move left as rows go down, so a tile's first and last rows bound all that it sees.
    """
    first_row, last_row = row_span(work, 0, rows, PACK_GQA)
    start, stop = tl.maximum(key_start(work, first_row), first_key), key_stop(work, last_row)
    end = (stop + (KEYS - 1)) // KEYS
    begin = tl.where(start < stop, start // KEYS, end)
    sink_tiles = tl.minimum((tl.load(work.sequence + table.SINKS) + (KEYS - 1)) // KEYS, begin)
    mask_tiles = work.sequence
    if masked:  # from here on, indices count only the tiles that the mask tensors do not leave empty
        mask_tiles = pointer(mask_address(work, table.MASK_TILES, work.head, first_row // rows), tl.int32)
        sink_tiles = tl.load(mask_tiles + 2 * sink_tiles)
        begin = tl.load(mask_tiles + 2 * begin)
        end = tl.load(mask_tiles + 2 * end)
    iterations = sink_tiles + end - begin
    return KeyTiles(iterations * 0, iterations, sink_tiles, begin - sink_tiles, mask_tiles)


@triton.jit
def key_tile(key_tiles: KeyTiles, iteration: tl.tensor, KEYS: tl.constexpr, masked: tl.tensor) -> KeyTile:
    """The key tile of one mainloop iteration. Where there are none to visit, its key is NO_KEY."""
    index = key_tiles.first + iteration
    index += tl.where(index < key_tiles.sink_tiles, 0, key_tiles.gap)
    entry = index << table.FLAG_BITS
    if masked:
        entry = tl.load(key_tiles.mask_tiles + 2 * index + 1, mask=key_tiles.iterations > 0, other=0)
    key = tl.where(key_tiles.iterations > 0, (entry >> table.FLAG_BITS) * KEYS, table.NO_KEY)
    return KeyTile(key, entry & ((1 << table.FLAG_BITS) - 1))
