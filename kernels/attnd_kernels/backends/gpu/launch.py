"""Plans a batch and puts its tables on the device."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.job import NO_ADDRESSES, GpuJob, Tile, row_from_bases
from attnd_kernels.backends.gpu.plan import Plan, Table, cut_work, make_plan, read_sequences
from attnd_kernels.backends.gpu.quick_plan import make_quick_plan
from attnd_kernels.backends.gpu.sequences import uses_split_kv
from attnd_kernels.backends.gpu.staging import Staging, lasting_copy, ring_for

CACHED_PLANS = 128
CACHED_BYTES = 1 << 19  # the largest plan to cache: making a larger one is negligible beside its work
KEY_STEP = 128  # a plan's order holds for lengths and mask edges that round up to the same multiple of this

_COUNTER = bytes(16)


class Tables(NamedTuple):
    counter: int  # the address of the tile scheduler's int32 counter, which is 0 between launches
    work: table.Addresses
    work_count: int
    merges: table.Addresses
    merge_count: int
    most_rows: int  # as in `Plan`
    owner: object  # keeps their memory alive, unless that is a ring's


class Content(NamedTuple):
    """The tables end to end: the counter, the jobs, the sequences, the rows to merge and the work tiles."""

    data: bytes
    at_sequences: int
    plan: Plan

    def at(self, address: int, owner: object = None) -> Tables:
        """The tables, once `data` lies at that address."""
        plan = self.plan
        jobs, sequences = address + len(_COUNTER), address + self.at_sequences
        at_work = address + len(self.data) - plan.work.nbytes
        work = table.Addresses(jobs, sequences, at_work)
        merges = table.Addresses(jobs, sequences, at_work - len(plan.merges))
        merge_count = len(plan.merges) // table.WORK_BYTES
        return Tables(address, work, len(plan.work), merges, merge_count, plan.most_rows, owner)


Bases = tuple[int, ...]  # what each operand's address in the job table counts from

_plans: dict[Hashable, Plan] = {}  # of lone jobs. An LRU cache: the most recently used comes last
_captured: dict[
    tuple[torch.device, bytes], torch.Tensor
] = {}  # for good: a graph may be replayed at any time


def tables_for(
    jobs: Sequence[GpuJob], tile_rows: int, device: torch.device, stream: int
) -> tuple[Tables, Bases]:
    """The tables for the launch that this thread makes next on `stream`, and their bases.

    A lone job's tables hold no address, so all of a model's layers use those that the first one sent.
    """
    ring, first = ring_for(device, stream), jobs[0]
    key = (first.fields, first.sequences, tile_rows) if len(jobs) == 1 else None
    tables = ring.sent.get(key)
    if tables is None:
        content = _content(jobs, tile_rows)
        tables = content.at(*ring.send(content.data))
        if key and not tables.owner:
            ring.sent[key] = tables
    return tables, tuple(first.parts.addresses) if key else NO_ADDRESSES


def tables_for_graph(jobs: Sequence[GpuJob], tile_rows: int, device: torch.device) -> tuple[Tables, Bases]:
    """As `tables_for`, while a CUDA graph is captured. They are written now, so that a replay copies nothing.

    The caller must keep them. A graph may be replayed on any stream, beside other users of the same tables,
    so each launch gets a counter of its own.
    """
    content, counter = _content(jobs, tile_rows), lasting_copy(_COUNTER, device)
    if (key := (device, content.data)) not in _captured:
        _captured.setdefault(key, lasting_copy(content.data, device))
    tables = content.at(_captured[key].data_ptr(), counter)._replace(counter=counter.data_ptr())
    return tables, tuple(jobs[0].parts.addresses) if len(jobs) == 1 else NO_ADDRESSES


def tables_in_slices(
    job: GpuJob, tile: Tile, device: torch.device, slices: int, num_sms: int
) -> Iterator[tuple[Tables, Bases]]:
    """As `tables_for`, cut into runs of about equal work. The last has the rows to merge."""
    content = _content([job], tile.rows)
    staging = Staging(content.data, device)
    tables = content.at(staging.address, staging)
    sequences, _ = read_sequences([job.sequences])
    cuts = cut_work(sequences, content.plan.work, tile.rows, tile.keys, slices, num_sms)
    for first, stop in pairwise(cuts):
        run = tables.work._replace(entries=tables.work.entries + first * table.WORK_BYTES)
        merge_count = tables.merge_count if stop == tables.work_count else 0
        yield (
            tables._replace(work=run, work_count=stop - first, merge_count=merge_count),
            tuple(job.parts.addresses),
        )


def _content(jobs: Sequence[GpuJob], tile_rows: int) -> Content:
    sequence_rows = [job.sequences for job in jobs]
    if len(jobs) == 1:
        job_rows, plan = [row_from_bases(jobs[0])], _plan_alone(jobs[0], tile_rows)
    else:
        job_rows, quick = [job.row for job in jobs], make_quick_plan(sequence_rows, tile_rows)
        plan = quick or make_plan(sequence_rows, tile_rows, _key_bytes(jobs[0]))
    at_sequences = len(_COUNTER) + len(job_rows) * len(job_rows[0])
    padding = bytes(-(at_sequences + sum(map(len, sequence_rows))) % table.WORK_BYTES)
    data = b"".join([_COUNTER, *job_rows, *sequence_rows, padding, plan.merges, plan.work.data])
    return Content(data, at_sequences, plan)


def _plan_alone(job: GpuJob, tile_rows: int) -> Plan:
    """A work table names tiles and not lengths, so one plan serves all lengths that make the same tiles."""
    rows = np.frombuffer(job.sequences, np.int32).reshape(-1, table.SEQUENCE_FIELDS)
    count, rows = len(rows), rows[0] if job.problem.shared_range and len(rows) else rows
    # Split-KV packs and merges single rows, so there the exact number of rows matters.
    row_step = 1 if uses_split_kv(job.problem) else tile_rows // job.pack
    rounded_up, key_bytes = rows // _negated_steps(row_step), _key_bytes(job)
    key = rounded_up.tobytes(), count, row_step, tile_rows, key_bytes, job.parts.shares_bias
    plan = _plans.pop(key, None) or make_plan([job.sequences], tile_rows, key_bytes, job.parts.shares_bias)
    if len(job.sequences) + len(plan.merges) + plan.work.nbytes <= CACHED_BYTES:
        _plans[key] = plan
        if len(_plans) > CACHED_PLANS:
            for stale in list(_plans)[: CACHED_PLANS // 4]:
                _plans.pop(stale, None)
    return plan


@cache
def _negated_steps(row_step: int) -> Table:
    """What to round each field of a sequence up to a multiple of. Floor division by a negative rounds up."""
    steps = np.ones(table.SEQUENCE_FIELDS, np.int32)
    steps[table.SQ], steps[table.SK : table.INDEX] = row_step, KEY_STEP
    steps[[table.SHIFT, table.Q_INDEX, table.K_INDEX]] = table.NO_KEY  # these are nothing to a plan
    return -steps


def _key_bytes(job: GpuJob) -> int:
    return (job.problem.head_dim + job.problem.v_head_dim) * job.parts.format.element_bytes
