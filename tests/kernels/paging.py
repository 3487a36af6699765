"""Ordinary requests, run with their keys in shuffled pages of a pool that is otherwise NaN."""

import random
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.append_kernel import Appender
from attnd_kernels.appends import Append, NewTokens, quantise
from attnd_kernels.eager import dispatcher_for
from attnd_kernels.pages import UNIT, Gap, Paged, Pages, as_bits, pages_for
from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.kv_layout import FP8
from tests.kernels.jobs import checked
from tests.kernels.targets import PORTABLE, Target, assert_accurate

DECODE = PORTABLE._replace(name="decode", probs=False)


def paged_job(target, request, masked_from=None, gaps=None, storage=None):
    """With `masked_from`, the job gets only those columns of `mask_values`, which must have all four axes."""
    problem, inputs = checked(request)
    k, v = inputs.pop("k"), inputs.pop("v")
    sizes = problem.kv_heads, problem.head_dim, problem.v_head_dim
    shape = CacheShape(*sizes, problem.dtype, problem.v_from_k or None, storage)
    units, lengths = Pages(torch.empty(0, dtype=torch.uint8), shape).units, problem.ranges.sk.tolist()
    starts = [1 + n * (units + 1) for n in range(sum(map(pages_for, lengths)) + 1)]
    pages = Pages(torch.full(((starts[-1] + units) * UNIT,), 255, dtype=torch.uint8, device=k.device), shape)
    random.Random(0).shuffle(starts)
    tables = [np.array([starts.pop() for _ in range(pages_for(n))], np.int32) for n in lengths]

    dispatcher, tokens = dispatcher_for(k.device), NewTokens(pages, problem, k, v)
    firsts = np.cumsum([0, *lengths]).tolist() if problem.packed else range(problem.batch)
    appends = [Append(tokens, *one, 0, n) for *one, n in zip(firsts, tables, lengths, strict=False)]
    (Appender(k.device) if target.interpreted and sum(lengths) < 400 else dispatcher.append)(appends)
    assert all(append.is_in_place() for append in appends)

    if masked_from:
        width = max(n - first for n, first in zip(lengths, masked_from, strict=True))
        rolled = [one.roll(-first, -1) for one, first in zip(inputs["mask_values"], masked_from, strict=True)]
        inputs["mask_values"] = torch.stack(rolled)[..., :width]
    for index, gap in enumerate(gaps or ()):
        freed = slice(gap.first, gap.first + gap.pages)
        for part in pages.parts.values():
            as_bits(part)[tables[index][freed].tolist()] = -1 if part.itemsize > 1 else 255
        tables[index] = np.delete(tables[index], freed)
    return dispatcher.prepare(problem, inputs, target.name, Paged(pages, tables, masked_from, gaps))


class OverPages(NamedTuple):
    """Stands in for a `Target` in `assert_accurate`."""

    target: Target
    masked_from: list[int] | None = None
    slices: int = 0
    gaps: list[Gap] | None = None

    def moved(self, request):
        return self.target.moved(request)

    def attention(self, **request):
        job = paged_job(self.target, request, self.masked_from, self.gaps)
        dispatcher = dispatcher_for(job.inputs["q"].device)
        if self.slices:
            list(dispatcher.run_in_slices(job, self.slices))
        else:
            dispatcher.run([job])
        return tuple(job.outputs.values())


def dequantised(request):
    """The request with the keys and values that an fp8 cache gives back for its own, in float32."""
    problem, changed = checked(request)[0], {}
    for name, layout in ("k", problem.layout), ("v", problem.v_layout):
        if name in request:
            values = request[name].float().movedim(layout.index("d"), -1).clone()
            stored, scale = quantise(values[..., : request.get("v_from_k")])
            values[..., : request.get("v_from_k")] = stored.float() * scale
            changed[name] = values.movedim(-1, layout.index("d"))
    return request | changed


def assert_accurate_in_fp8(target, request, gaps=None):
    request = target.moved(request)

    class OverFp8Pages(OverPages):
        def attention(self, **_):
            job = paged_job(target, request, gaps=gaps, storage=FP8)
            dispatcher_for(job.inputs["q"].device).run([job])
            return tuple(job.outputs.values())

    return assert_accurate(OverFp8Pages(target), dequantised(request))
