"""How the decode kernels read the tables of `records.py`."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels.backends.decode import records
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work

_LATER_OPERANDS = tl.constexpr(table.OPERANDS - records.NEW_V - 1)


class Entry(NamedTuple):
    job: tl.tensor  # points at a row of the job table
    sequence: tl.tensor  # points at a record
    program: tl.tensor  # this program's index among those of the sequence
    scratch_row: tl.tensor  # the sequence's first


class Assignment(NamedTuple):
    """What one program of an attention kernel computes."""

    work: Work
    split: tl.tensor
    scratch_row: tl.tensor  # where the tile's first row goes, if the merge kernel is to finish it


@triton.jit
def read_assignment(tables: tl.tuple, index: tl.tensor, C: tl.constexpr) -> Assignment:
    """Programs that read the same keys are neighbours, so that all but one find them in the L2 cache. Then
    come the other key heads, which lie beside them in a page. The last rows, which see most, go first.
    """
    entry = read_entry(tables, index)
    pack, rows = tl.load(entry.sequence + table.PACK), tl.load(entry.sequence + table.SQ)
    packs, tiles_per_row = tl.load(entry.sequence + table.HEADS) // pack, tl.cdiv(pack, C.rows)
    row_tiles = rows * tiles_per_row if C.listed else tl.cdiv(rows * pack, C.rows)
    row_tile, split_and_pack = row_tiles - 1 - entry.program % row_tiles, entry.program // row_tiles
    first_row = row_tile * C.rows
    if C.listed:
        first_row = row_tile // tiles_per_row * pack + row_tile % tiles_per_row * C.rows
    scratch_row = entry.scratch_row + split_and_pack.to(tl.int64) * (rows * pack) + first_row
    return Assignment(
        work_of(entry, split_and_pack % packs * pack, first_row), split_and_pack // packs, scratch_row
    )


@triton.jit
def entry_at(tables: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`tables` is a `table.Addresses`."""
    _, _, entries = tables
    return wk.pointer(entries, tl.int32) + index.to(tl.int64) * records.ENTRY_FIELDS


@triton.jit
def read_entry(tables: tl.tuple, index: tl.tensor) -> Entry:
    """`index` is a scalar or a vector."""
    jobs, sequences, _ = tables
    entry = entry_at(tables, index)
    job = wk.pointer(jobs, tl.int64) + tl.load(entry + records.JOB) * records.JOB_FIELDS
    sequence = wk.pointer(sequences, tl.int32) + tl.load(entry + records.RECORD)
    return Entry(job, sequence, index - tl.load(entry + records.FIRST), tl.load(entry + records.SCRATCH_ROW))


@triton.jit
def work_of(entry: Entry, head: tl.tensor, row: tl.tensor) -> Work:
    """Its bases are the byte offsets in the record, in the order of `table`'s operands."""
    at, none = entry.sequence, tl.cast(0, tl.int64)
    q, out, lse = _offset(at, records.Q_AT), _offset(at, records.OUT_AT), _offset(at, records.LSE_AT)
    bases: tl.tuple = q, out, lse, none, none, none, _offset(at, records.K_AT), _offset(at, records.V_AT)
    for _ in tl.static_range(_LATER_OPERANDS):
        bases += (none,)
    return Work(bases, entry.job, entry.sequence, head, row)


@triton.jit
def _offset(sequence: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(sequence + field).to(tl.int64)
