"""`token_positions`: the structured mask and the biases compare positions instead of indices.

A sequence's last keys are *listed*: they take their positions from the tensor, in any order. Each earlier key
stands at its index, so among those a row still sees one range and the sink tokens, and whole tiles are
skipped or left unmasked as usual. Every tile with a listed key is visited and masked.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.scores import NEG_INF
from attnd_kernels.backends.gpu.work import Work


class Spans(NamedTuple):
    first_key: tl.tensor  # no row sees a key before this one, but for sink tokens
    unmasked_start: tl.tensor  # every row sees every key from here
    unmasked_stop: tl.tensor  # up to here


@triton.jit
def find_spans(work: Work, row: tl.tensor) -> Spans:
    """`row` has all the rows of the work tile."""
    position = of_rows(work, row)
    lowest, highest = tl.min(position, 0), tl.max(position, 0)
    listed = _first_listed(work)
    return Spans(
        tl.minimum(_start(work, lowest), listed),
        _start(work, highest),
        tl.minimum(_stop(work, lowest), listed),
    )


@triton.jit
def distances(work: Work, row: tl.tensor, key: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Each key's position, less each row's."""
    return of_keys(work, key + column) - of_rows(work, row)[:, None]


@triton.jit
def apply_mask(scores: tl.tensor, work: Work, row: tl.tensor, key: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Applies the structured mask and the sequence's end."""
    keys, own = key + column, of_rows(work, row)
    position = tl.where(keys < tl.load(work.sequence + table.SK), of_keys(work, keys), 0x7FFFFFFF)
    is_sink = position < tl.load(work.sequence + table.SINKS)
    visible = (position < _stop(work, own)[:, None]) & ((position >= _start(work, own)[:, None]) | is_sink)
    return tl.where(visible, scores, NEG_INF)


@triton.jit
def of_rows(work: Work, row: tl.tensor) -> tl.tensor:
    """Rows past the sequence's end get the position of its last."""
    last = tl.load(work.sequence + table.SQ) - 1
    return tl.load(_entries(work) + wk.job_int(work, table.EARLIER_POSITIONS) + tl.minimum(row, last))


@triton.jit
def of_keys(work: Work, keys: tl.tensor) -> tl.tensor:
    first = _first_listed(work)
    is_listed = (keys >= first) & (keys < tl.load(work.sequence + table.SK))
    return tl.load(_entries(work) + (keys - first), mask=is_listed, other=keys)


@triton.jit
def _entries(work: Work) -> tl.tensor:
    return wk.pointer(wk.address(work, table.POSITIONS, 0, 0), tl.int32)


@triton.jit
def _first_listed(work: Work) -> tl.tensor:
    listed = wk.job_int(work, table.EARLIER_POSITIONS) + tl.load(work.sequence + table.SQ)
    return tl.load(work.sequence + table.SK) - listed


@triton.jit
def _start(work: Work, position: tl.tensor) -> tl.tensor:
    """The lowest position that a row at `position` sees, apart from sink tokens."""
    start = tl.maximum(position + wk.job_int(work, table.POSITION_LOW), 0)
    return start - start % tl.load(work.sequence + table.CHUNK)


@triton.jit
def _stop(work: Work, position: tl.tensor) -> tl.tensor:
    return tl.maximum(position + wk.job_int(work, table.POSITION_HIGH), tl.load(work.sequence + table.PREFIX))
