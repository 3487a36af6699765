"""Plans a batch and puts its tables on the device."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.gpu import plan, table
from attnd_kernels.backends.gpu.job import NO_ADDRESSES, GpuJob, row_from_bases

CACHED_PLANS = 128
CACHED_TILES = 1 << 15  # a larger plan takes no time beside its work

_COUNTER = bytes(16)


class Tables(NamedTuple):
    memory: torch.Tensor  # starts with a counter, 0 between launches, that a persistent kernel may use
    work: tuple[int, int, int]  # the addresses of the jobs, the sequences and the work
    work_count: int
    merges: tuple[int, int, int]  # likewise for the rows to merge
    merge_count: int


def tables_for(jobs: Sequence[GpuJob], tile_rows: int, stream: int) -> tuple[Tables, tuple[int, ...]]:
    """The batch's tables, and the bases that their addresses count from.

    A lone job's tables hold no address, so the layers of a model all use the same ones.
    """
    first = jobs[0]
    problem, q = first.problem, first.inputs["q"]
    key_bytes = (problem.head_dim + problem.v_head_dim) * q.element_size()
    if len(jobs) > 1:
        rows, sequences = b"".join([job.row for job in jobs]), tuple([job.sequences for job in jobs])
        return _upload(rows, sequences, tile_rows, key_bytes, False, q.device, stream), NO_ADDRESSES
    small = problem.batch * problem.heads * -(-problem.rows // tile_rows) <= CACHED_TILES
    upload = _upload_once if small else _upload
    tables = upload(row_from_bases(first), (first.sequences,), tile_rows, key_bytes, first.shares_bias, q.device, stream)
    return tables, first.addresses


def _upload(
    job_rows: bytes,
    sequence_rows: tuple[bytes, ...],
    tile_rows: int,
    key_bytes: int,
    by_head: bool,
    device: torch.device,
    stream: int,  # only a part of the cache's key: two streams must not share a counter
) -> Tables:
    joined = b"".join(sequence_rows)
    sequences = np.frombuffer(joined, np.int32).reshape(-1, table.SEQUENCE_FIELDS)
    jobs = np.arange(len(sequence_rows)).repeat([len(rows) // (4 * table.SEQUENCE_FIELDS) for rows in sequence_rows])
    work = plan.order_work(sequences, jobs, tile_rows, key_bytes, by_head)
    merges = plan.list_merges(sequences, jobs) if sequences[:, table.SPLIT].any() else work[:0]

    content = b"".join([_COUNTER, job_rows, joined, work.tobytes(), merges.tobytes()])
    staging = torch.empty(len(content), dtype=torch.uint8, pin_memory=device.type == "cuda")
    staging.numpy().data[:] = content
    memory = staging.to(device, non_blocking=True)
    at_jobs = memory.data_ptr() + len(_COUNTER)
    at_sequences = at_jobs + len(job_rows)
    at_work = at_sequences + len(joined)
    at_merges = at_work + work.nbytes
    return Tables(memory, (at_jobs, at_sequences, at_work), len(work), (at_jobs, at_sequences, at_merges), len(merges))


_upload_once = lru_cache(CACHED_PLANS)(_upload)
