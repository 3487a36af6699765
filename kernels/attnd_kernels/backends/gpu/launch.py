"""Plans a batch and puts its tables on the device."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.job import NO_ADDRESSES, GpuJob, Tile, row_from_bases
from attnd_kernels.backends.gpu.operands import round_up
from attnd_kernels.backends.gpu.plan import Plan, Table, cut_work, make_plan, read_sequences
from attnd_kernels.backends.gpu.quick_plan import make_quick_plan
from attnd_kernels.backends.gpu.staging import Staging, for_one_launch

CACHED_PLANS = 128
CACHED_BYTES = 1 << 19  # the largest tables to cache: planning larger ones is negligible beside their work

_COUNTER = bytes(16)


class Tables(NamedTuple):
    staging: Staging
    counter: int  # the address of the tile scheduler's int32 counter, which is 0 between launches
    work: table.Addresses
    work_count: int
    merges: table.Addresses
    merge_count: int
    most_rows: int  # of any sequence, counting the heads that packed GQA interleaves


class _Key(NamedTuple):
    """All that a lone job's tables depend on."""

    fields: bytes
    sequences: bytes
    tile_rows: int
    key_bytes: int
    by_head: bool
    device: torch.device
    stream: int  # two streams must not share a counter


_recent: dict[_Key, Tables] = {}  # an LRU cache: the most recently used comes last


def tables_for(
    jobs: Sequence[GpuJob], tile_rows: int, device: torch.device, stream: int, capturing: bool = False
) -> tuple[Tables, tuple[int, ...]]:
    """The batch's tables, and the bases that their addresses count from.

    A lone job's tables hold no address, so the layers of a model all use the same ones. Those of several
    jobs last only until the thread's next call, unless a graph is being captured.
    """
    first, sequence_rows = jobs[0], [job.sequences for job in jobs]
    if len(jobs) > 1:
        plan = make_quick_plan(sequence_rows, tile_rows)
        plan = plan or make_plan(sequence_rows, tile_rows, _key_bytes(first))
        job_rows = [job.row for job in jobs]
        return _upload(job_rows, sequence_rows, plan, device, None if capturing else stream), NO_ADDRESSES

    key = _Key(first.fields, first.sequences, tile_rows, _key_bytes(first), first.shares_bias, device, stream)
    tables = known = _recent.pop(key, None)
    if tables is None:
        plan = make_plan(sequence_rows, tile_rows, key.key_bytes, key.by_head)
        tables = _upload([row_from_bases(first)], sequence_rows, plan, device)
    # While a graph is captured nothing is copied, so only that graph can use new tables.
    if known or (not capturing and tables.staging.content.nbytes <= CACHED_BYTES):
        _recent[key] = tables
        if len(_recent) > CACHED_PLANS:
            for stale in list(_recent)[: CACHED_PLANS // 4]:
                _recent.pop(stale, None)
    return tables, first.addresses


def tables_in_slices(
    job: GpuJob, tile: Tile, device: torch.device, slices: int, num_sms: int
) -> Iterator[tuple[Tables, tuple[int, ...]]]:
    """As `tables_for`, cut into runs of about equal work. The last has the rows to merge."""
    plan = make_plan([job.sequences], tile.rows, _key_bytes(job), job.shares_bias)
    tables = _upload([row_from_bases(job)], [job.sequences], plan, device)
    start = tables.work.entries
    at_work = start - tables.staging.address
    work: Table = np.ndarray((plan.work_count, table.WORK_FIELDS), np.int32, tables.staging.content, at_work)
    sequences, _ = read_sequences([job.sequences])
    cuts = cut_work(sequences, work, tile, slices, num_sms)
    for first, stop in pairwise(cuts):
        run = tables.work._replace(entries=start + first * table.WORK_BYTES)
        merge_count = tables.merge_count if stop == plan.work_count else 0
        yield tables._replace(work=run, work_count=stop - first, merge_count=merge_count), job.addresses


def _key_bytes(job: GpuJob) -> int:
    return (job.problem.head_dim + job.problem.v_head_dim) * job.inputs["q"].element_size()


def _upload(
    job_rows: list[bytes],
    sequence_rows: list[bytes],
    plan: Plan,
    device: torch.device,
    once_on: int | None = None,
) -> Tables:
    """Copies the tables to the device. Given a stream, `once_on`, they serve one launch on it."""
    start = b"".join([_COUNTER, *job_rows, *sequence_rows, plan.merges])
    at_sequences = len(_COUNTER) + len(job_rows) * len(job_rows[0])
    at_work = round_up(len(start), table.WORK_BYTES)
    size = at_work + plan.work_count * table.WORK_BYTES
    staging = Staging(size, device) if once_on is None else for_one_launch(size, device, once_on)
    staging.content.data[: len(start)] = start
    plan.write_work(np.ndarray((plan.work_count, table.WORK_FIELDS), np.int32, staging.content, at_work))
    staging.send(size)
    base = staging.address
    shared = base + len(_COUNTER), base + at_sequences
    return Tables(
        staging,
        base,
        table.Addresses(*shared, base + at_work),
        plan.work_count,
        table.Addresses(*shared, base + len(start) - len(plan.merges)),
        len(plan.merges) // table.WORK_BYTES,
        plan.most_rows,
    )
