"""Plans a batch and puts its tables on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.gpu import plan, table
from attnd_kernels.backends.gpu.job import NO_ADDRESSES, GpuJob, row_from_bases

CACHED_PLANS = 128
CACHED_BYTES = 1 << 19  # each: a larger plan takes no time beside its work

_COUNTER = bytes(16)
_SEQUENCE_BYTES = 4 * table.SEQUENCE_FIELDS


class Tables(NamedTuple):
    memory: torch.Tensor  # starts with a counter, 0 between launches, that a persistent kernel may use
    staging: torch.Tensor  # its source, which a CUDA graph copies from at each replay
    work: tuple[int, int, int]  # the addresses of the jobs, the sequences and the work
    work_count: int
    merges: tuple[int, int, int]  # likewise for the rows to merge
    merge_count: int
    most_rows: int  # of any sequence, with its packed heads


class _Batch(NamedTuple):
    """All that the tables depend on."""

    job_rows: bytes
    sequence_rows: tuple[bytes, ...]  # for each job
    tile_rows: int
    key_bytes: int
    by_head: bool
    device: torch.device
    stream: int  # two streams must not share a counter


_recent: dict[_Batch, Tables] = {}  # the last used comes last


def tables_for(
    jobs: Sequence[GpuJob], tile_rows: int, stream: int, capturing: bool = False
) -> tuple[Tables, tuple[int, ...]]:
    """The batch's tables, and the bases that their addresses count from.

    A lone job's tables hold no address, so the layers of a model all use the same ones.
    """
    first, alone = jobs[0], len(jobs) == 1
    q = first.inputs["q"]
    batch = _Batch(
        row_from_bases(first) if alone else b"".join([job.row for job in jobs]),
        tuple([job.sequences for job in jobs]),
        tile_rows,
        (first.problem.head_dim + first.problem.v_head_dim) * q.element_size(),
        alone and first.shares_bias,
        q.device,
        stream,
    )
    if not alone:
        return _upload(batch), NO_ADDRESSES
    known = _recent.pop(batch, None)
    tables = known or _upload(batch)
    # While a graph is captured nothing is copied, so only that graph can use new tables.
    if known or (not capturing and tables.staging.nbytes <= CACHED_BYTES):
        _recent[batch] = tables
        if len(_recent) > CACHED_PLANS:
            for stale in list(_recent)[: CACHED_PLANS // 4]:
                _recent.pop(stale, None)
    return tables, first.addresses


def _upload(batch: _Batch) -> Tables:
    joined = b"".join(batch.sequence_rows)
    sequences = np.frombuffer(joined, np.int32).reshape(-1, table.SEQUENCE_FIELDS)
    counts = [len(rows) // _SEQUENCE_BYTES for rows in batch.sequence_rows]
    jobs = np.arange(len(counts)).repeat(counts)
    work = plan.order_work(sequences, jobs, batch.tile_rows, batch.key_bytes, batch.by_head)
    merges = plan.list_merges(sequences, jobs) if sequences[:, table.SPLIT].any() else work[:0]

    content = b"".join([_COUNTER, batch.job_rows, joined, work.tobytes(), merges.tobytes()])
    staging = torch.empty(len(content), dtype=torch.uint8, pin_memory=batch.device.type == "cuda")
    staging.numpy().data[:] = content
    memory = staging.to(batch.device, non_blocking=True)
    at_jobs = memory.data_ptr() + len(_COUNTER)
    at_sequences = at_jobs + len(batch.job_rows)
    at_work = at_sequences + len(joined)
    at_merges = at_work + work.nbytes
    return Tables(
        memory,
        staging,
        (at_jobs, at_sequences, at_work),
        len(work),
        (at_jobs, at_sequences, at_merges),
        len(merges),
        int((sequences[:, table.SQ] * sequences[:, table.PACK]).max(initial=0)),
    )
