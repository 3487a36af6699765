"""A warpgroup's share of a tile of work, and how its registers are laid out."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnd_kernels.backends.gpu import scores as sc
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Walk, Work


class Task(NamedTuple):
    work: Work  # its `row` is this warpgroup's first
    walk: Walk
    interior_start: gl.tensor  # every row sees every key from here
    interior_stop: gl.tensor  # to here
    unit: gl.tensor  # a score times this is a logit: the scale, or the softcap
    squash: gl.tensor  # with a softcap, what multiplies a product before its tanh
    slope: gl.tensor  # with ALiBi, in units of a score


@gluon.constexpr_function
def accumulator(width: int) -> gl.NVMMADistributedLayout:
    """A thread holds two rows. Of each 8 columns it holds 2, and three neighbours hold the rest."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def heads_and_rows(work: Work, layout: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """For each row of a tile in this layout. Unless heads are packed, the head is a scalar."""
    return wk.locate(work, gl.arange(0, C.group_rows, gl.SliceLayout(1, layout)), C.short)


@gluon.jit
def columns(width: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def open_task(plan: gl.tuple, ticket: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> Task:
    tile = wk.read_work(plan[0], plan[1], ticket)
    walk = wk.plan_walk(tile, C.rows, C.keys, C.short, C.masked)
    work = Work(tile.bases, tile.job, tile.sequence, tile.head, tile.row + GROUP * C.group_rows)
    first_row, last_row = wk.row_span(work, 0, C.group_rows, C.short)
    unit, squash, slope = wk.job_float(work, table.SCALE), 0.0, 0.0
    if C.softcap:
        squash = unit / wk.job_float(work, table.SOFTCAP)
        unit = wk.job_float(work, table.SOFTCAP)
    if C.bias == table.ALIBI:
        slope = -sc.per_head(work, table.SLOPES, heads_and_rows(work, accumulator(C.keys), C)[0]) / unit
    return Task(work, walk, wk.key_start(work, last_row), wk.key_stop(work, first_row), unit, squash, slope)
