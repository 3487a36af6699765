"""The kernels' side of the decode fast path: single steps whose tensors lie in memory that the device can
reach.

Making tensors and a job for a step costs the host far more than the step costs the device. So all steps with
the same shapes and options share one job, and a step only adds a record to it. The kernel reads the inputs,
appends the new tokens to the cache and writes the outputs, all in place.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch

from attnd_kernels.backends.decode import records
from attnd_kernels.backends.decode.backend import DecodeJob
from attnd_kernels.backends.gpu import operands as forms
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.operands import Operand
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.pages import Paged, Pages
from attnd_kernels.spec.cached import CachedProblem
from attnd_kernels.spec.masks import Prefix
from attnd_kernels.spec.problem import TensorInfo
from attnd_kernels.spec.ranges import area_of, keys_seen

MOST_NEW_TOKENS = 128


class StepKind:
    """The job that like decode steps share. To run steps, add their records to it, run it, clear them."""

    def __init__(self, job: DecodeJob, cached: CachedProblem) -> None:
        self.job, self._mask, self._rows = job, cached.mask, cached.new.rows
        self.new_keys = int(cached.new.ranges.sk[0])
        self.over = lru_cache(256)(self._over)  # all of a model's layers ask for the same length

    def _over(self, length: int) -> tuple[records.Outline, int, int]:
        """A step's outline, its visible pairs and the keys that it reads. `length` includes new tokens."""
        ranges = self._mask.one_range(self._rows, length)
        return self.job.recorder.outline(ranges, new_keys=self.new_keys), area_of(ranges), keys_seen(ranges)


def step_kind(
    dispatcher: Dispatcher,
    cached: CachedProblem,
    pages: Pages,
    tensors: Mapping[str, TensorInfo],
    memory: torch.Tensor,
) -> StepKind | None:
    """The shared job for such requests, or None if they cannot have one.

    The request must be one short sequence of q, k and v alone, whose rows need no copy. A step's tensors and
    outputs must lie in `memory`, aligned to `records.GRAIN`.
    """
    new, shape, mask = cached.new, pages.shape, cached.mask
    if new.batch != 1 or new.packed or cached.extras or not new.rows or new.keys > MOST_NEW_TOKENS:
        return None
    if shape.head_dim % table.ALIGN or shape.v_head_dim % table.ALIGN or new.has_padding:
        return None
    if new.layout[-1] != "d" or new.v_layout[-1] != "d":
        return None
    if isinstance(mask, Prefix) and not isinstance(mask.length, int):
        return None
    problem = cached.over(shape, [0])
    if not dispatcher.decodes_in_place(problem, pages.layout):
        return None

    def placed(info: TensorInfo, layout: str) -> Operand:
        tensor = torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="meta")
        return Operand(memory, memory.data_ptr(), forms.operand(tensor, layout).strides)

    q = torch.empty(tensors["q"].shape, dtype=getattr(torch, new.dtype), device=dispatcher.device)
    job = dispatcher.prepare(problem, {"q": q}, None, Paged(pages, [np.empty(0, np.int32)]))
    assert isinstance(job, DecodeJob)
    found = {**tensors, **problem.outputs}
    for name, operand, layout in (
        ("q", table.Q, new.layout),
        ("k", records.NEW_K, new.layout),
        ("v", records.NEW_V, new.v_layout),
        ("out", table.OUT, new.layout),
        ("lse", table.LSE, new.layout[:-1]),
    ):
        if name in found:
            job.parts.operands[operand] = placed(found[name], layout)
    job.row, job.records, job.inputs, job.outputs = job.parts.whole_row() + job.ending, [], {}, {}
    job.parts.outputs = {}
    return StepKind(job, cached)
