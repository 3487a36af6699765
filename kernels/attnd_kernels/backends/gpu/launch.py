"""Plans a batch and puts its tables on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.job import NO_ADDRESSES, GpuJob, row_from_bases
from attnd_kernels.backends.gpu.plan import Plan, make_plan
from attnd_kernels.backends.gpu.quick_plan import make_quick_plan

CACHED_PLANS = 128
CACHED_BYTES = 1 << 19  # each: a larger plan takes no time beside its work

_COUNTER = bytes(16)


class Tables(NamedTuple):
    memory: torch.Tensor  # starts with a counter, 0 between launches, that a persistent kernel may use
    staging: torch.Tensor  # its source, which a CUDA graph copies from at each replay
    work: tuple[int, int, int]  # the addresses of the jobs, the sequences and the work
    work_count: int
    merges: tuple[int, int, int]  # likewise for the rows to merge
    merge_count: int
    most_rows: int  # of any sequence, with its packed heads


class _Key(NamedTuple):
    """All that a lone job's tables depend on."""

    fields: bytes
    sequences: bytes
    tile_rows: int
    key_bytes: int
    by_head: bool
    device: torch.device
    stream: int  # two streams must not share a counter


_recent: dict[_Key, Tables] = {}  # the last used comes last


def tables_for(
    jobs: Sequence[GpuJob], tile_rows: int, stream: int, capturing: bool = False
) -> tuple[Tables, tuple[int, ...]]:
    """The batch's tables, and the bases that their addresses count from.

    A lone job's tables hold no address, so the layers of a model all use the same ones.
    """
    first = jobs[0]
    q = first.inputs["q"]
    key_bytes = (first.problem.head_dim + first.problem.v_head_dim) * q.element_size()
    sequence_rows = [job.sequences for job in jobs]
    if len(jobs) > 1:  # these tables are used once
        plan = make_quick_plan(sequence_rows, tile_rows) or make_plan(sequence_rows, tile_rows, key_bytes)
        return _upload(b"".join([job.row for job in jobs]), sequence_rows, plan, q.device), NO_ADDRESSES

    key = _Key(first.fields, first.sequences, tile_rows, key_bytes, first.shares_bias, q.device, stream)
    tables = known = _recent.pop(key, None)
    if tables is None:
        plan = make_plan(sequence_rows, tile_rows, key_bytes, by_head=first.shares_bias)
        tables = _upload(row_from_bases(first), sequence_rows, plan, q.device)
    # While a graph is captured nothing is copied, so only that graph can use new tables.
    if known or (not capturing and tables.staging.nbytes <= CACHED_BYTES):
        _recent[key] = tables
        if len(_recent) > CACHED_PLANS:
            for stale in list(_recent)[: CACHED_PLANS // 4]:
                _recent.pop(stale, None)
    return tables, first.addresses


def _upload(job_rows: bytes, sequence_rows: Sequence[bytes], plan: Plan, device: torch.device) -> Tables:
    start = b"".join([_COUNTER, job_rows, *sequence_rows, plan.merges])
    at_sequences, at_work = len(_COUNTER) + len(job_rows), -(-len(start) // 16) * 16
    size = at_work + plan.work_count * table.WORK_BYTES
    staging = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    content = staging.numpy()
    content.data[: len(start)] = start
    plan.write_work(np.ndarray((plan.work_count, table.WORK_FIELDS), np.int32, content, at_work))
    memory = staging.to(device, non_blocking=True)
    base = memory.data_ptr()
    shared = base + len(_COUNTER), base + at_sequences
    return Tables(
        memory,
        staging,
        (*shared, base + at_work),
        plan.work_count,
        (*shared, base + len(start) - len(plan.merges)),
        len(plan.merges) // table.WORK_BYTES,
        plan.most_rows,
    )
