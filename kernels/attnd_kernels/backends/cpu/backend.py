"""Cuts a job into groups of sequences, blocks of rows and runs of heads, and gives each to an operator."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import torch

from attnd_kernels.backends.base import Backend, Job, Tensors
from attnd_kernels.backends.cpu.blocks import Block, seeing_rows
from attnd_kernels.backends.cpu.groups import BUDGET, Group, by_sequence, groups, head_runs
from attnd_kernels.backends.cpu.operands import JobTensors
from attnd_kernels.backends.cpu.operators import (
    VECTOR_KEYS,
    OnlineSoftmax,
    Result,
    fused,
    scores_of,
    sliding,
    weigh,
)
from attnd_kernels.backends.cpu.scores import joined
from attnd_kernels.backends.cpu.sparse import SparseAttention
from attnd_kernels.backends.narrowing import narrowed
from attnd_kernels.pages import Paged
from attnd_kernels.spec.kv_layout import KVLayout
from attnd_kernels.spec.layouts import MAX_LATENT_DIM
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.sparse import SPARSE_NAMES

Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a block's q, k and v

_ALL = slice(None)

COPY_BUDGET = 2 * BUDGET  # elements of K and V that are copied at a time, out of pages or to another dtype


class CpuBackend(Backend):
    name = "cpu"
    sparse_masks = frozenset(SPARSE_NAMES)
    max_head_dim = MAX_LATENT_DIM

    def refusal(self, problem: Problem, inputs: Tensors) -> str | None:
        for name, tensor in inputs.items():
            if not tensor.is_cpu:
                return f"takes only tensors on the CPU, and {name} is on {tensor.device}"
        return None

    def reads(self, layout: KVLayout) -> bool:
        return True

    def prepare(self, problem: Problem, inputs: Tensors, paged: Paged | None = None) -> Job:
        outputs = {
            name: torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="cpu")
            for name, info in problem.outputs.items()
        }
        return Job(problem, inputs, outputs, self.name, variant=None, batch_key=self.name, paged=paged)

    def run(self, jobs: Sequence[Job]) -> None:
        with _plain_arithmetic():
            for job in jobs:  # one by one: the operators' rounding depends on their operands' shapes
                for _ in _steps(job):
                    pass

    def run_in_slices(self, job: Job, slices: int) -> Iterator[None]:
        """A slice is one operator over about BUDGET scores, or the copy of as many cached elements."""
        with _plain_arithmetic():
            steps = _steps(job, sliced=True)
        while True:
            with _plain_arithmetic():
                if next(steps, True):
                    return
            yield


@contextmanager
def _plain_arithmetic() -> Iterator[None]:
    """Turns off gradients, and any autocast in the calling thread, which would narrow the matrix products."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def _steps(job: Job, sliced: bool = False) -> Iterator[None]:
    return (SparseAttention(job) if job.problem.sparse else _Attention(job, sliced)).steps()


class _Attention(JobTensors):
    """A job whose masks are the structured one and `mask_values`."""

    def __init__(self, job: Job, sliced: bool) -> None:
        super().__init__(job)
        self.sliced = sliced
        self.mask_only = self.fusable and not self.changes
        # The flash operator sums bfloat16 in float32. It does float16 too, but slower than float32.
        native = self.fusable and self.q.dtype == torch.bfloat16 and self.changes.dtype == torch.float32
        self.operand_dtype = torch.bfloat16 if native else self.changes.dtype

    def steps(self) -> Iterator[None]:
        for group in groups(self.problem, alone=self.paged is not None):
            yield from self._run_group(group)

    def _run_group(self, group: Group) -> Iterator[None]:
        problem, sq = self.problem, int(group.ranges.sq[0])
        if self.lse is not None and self.sinks is not None:  # a row that sees no key has only its sink logit
            by_sequence(self.lse, sq, problem.packed)[group.q_at] = narrowed(self.sinks, self.lse.dtype)
        whole = seeing_rows(group.ranges)
        if whole is None or len(whole.start) < sq:
            by_sequence(self.out, sq, problem.packed)[group.q_at] = 0
        if whole is None:
            yield
            return
        most = problem.kv_heads
        if self.paged or (self.sliced and (self.k.dtype != self.operand_dtype or len(whole.spans) > 1)):
            most = COPY_BUDGET // (sum(span.stop - span.start for span in whole.spans) * self.key_width)
        if most:
            for first in range(0, problem.kv_heads, most):
                yield from self._run_heads(group, whole, slice(first, min(first + most, problem.kv_heads)))
        else:
            yield from self._run_in_key_blocks(group, whole)

    def _run_heads(self, group: Group, whole: Block, kv_heads: slice) -> Iterator[None]:
        """Those key heads, with their query heads. K and V are copied once, for all the blocks."""
        problem, sq = self.problem, int(group.ranges.sq[0])
        heads = slice(kv_heads.start * self.share, kv_heads.stop * self.share)
        q = by_sequence(self.q, sq, problem.packed)[group.q_at, heads]
        seen = whole.spans
        k, v = self._read(group, kv_heads, seen, self.operand_dtype)
        skipped = seen[-1].stop - k.shape[2]  # keys that are left out before the last span
        if k.numel() + v.numel() > BUDGET:
            yield

        def operands(block: Block, some: slice = _ALL, some_kv: slice = _ALL) -> Operands:
            spans = [
                s if s.start < seen[-1].start else slice(s.start - skipped, s.stop - skipped)
                for s in block.spans
            ]
            its_k, its_v = (joined([part[:, some_kv, span] for span in spans], 2) for part in (k, v))
            return q[:, some, block.rows].to(self.operand_dtype), its_k, its_v

        keys = sum(span.stop - span.start for span in whole.spans)
        is_small = not self.sliced or group.size * q.shape[1] * sq * keys <= BUDGET
        at_once = self.mask_only and keys >= VECTOR_KEYS and is_small
        if at_once and ((full := whole.is_full()) or (problem.scale > 0 and whole.is_triangle())):
            self._store(group, heads, whole, fused(*operands(whole), problem.scale, causal=not full))
            yield
            return
        height = whole.height()
        begin, end = whole.sliding(height) if self.mask_only and group.size == 1 else (0, 0)
        if begin < end:
            band = self.changes.added(group, _ALL, whole.part(begin, begin + height))
            rows = max(BUDGET // (band.numel() * q.shape[1]), 1) * height if self.sliced else end - begin
            for run in whole.part(begin, end).split(rows):
                self._store(group, heads, run, sliding(*operands(run), problem.scale, band))
                yield
        for rest in (whole.part(0, begin), whole.part(end, sq)):
            for block in rest.split(height):
                hidden = self.changes.added(group, _ALL, block) if self.mask_only else None  # for all heads
                for some, some_kv in self._head_runs(group, block, q.shape[1]):
                    these = slice(heads.start + some.start, heads.start + some.stop)
                    result = self._attend(group, these, block, *operands(block, some, some_kv), hidden)
                    self._store(group, these, block, result)
                    yield

    def _run_in_key_blocks(self, group: Group, whole: Block) -> Iterator[None]:
        """For a sequence so long that even one head's K and V are too much to copy at once."""
        q = by_sequence(self.q, int(group.ranges.sq[0]), self.problem.packed)[group.q_at]
        most, dtype = min(self.share, 32), self.changes.dtype
        for kv_head, first in product(range(self.problem.kv_heads), range(0, self.share, most)):
            heads = slice(kv_head * self.share + first, kv_head * self.share + min(first + most, self.share))
            for block in whole.split(1024 // most):
                its_q = q[:, heads, block.rows].to(dtype)
                softmax = OnlineSoftmax(None if self.sinks is None else self.sinks[heads])
                parts = list(block.split_keys(BUDGET // max(its_q[..., 0].numel(), self.key_width)))
                for part in parts:
                    k, v = self._read(group, slice(kv_head, kv_head + 1), part.spans, dtype)
                    softmax.add(self._scores(group, heads, part, its_q, k), v)
                    yield
                self._store(group, heads, block, softmax.result())
                for part in parts if self.probs is not None else ():
                    k, _ = self._read(group, slice(kv_head, kv_head + 1), part.spans, dtype)
                    self._store_probs(
                        group, heads, part, softmax.probs(self._scores(group, heads, part, its_q, k))
                    )
                    yield

    def _read(
        self, group: Group, kv_heads: slice, spans: list[slice], dtype: torch.dtype
    ) -> list[torch.Tensor]:
        """Those spans of K and of V, end to end. Of a cache, only their pages are read."""
        if not self.paged:
            sk = int(group.ranges.sk[0])
            parts = (by_sequence(part, sk, self.problem.packed) for part in (self.k, self.v))
            return [joined([part[group.k_at, kv_heads, s].to(dtype) for s in spans], 2) for part in parts]
        table, gap = self.paged.tables[group.first], self.paged.gap(group.first)
        copies = self.paged.pages.copy_spans(table, kv_heads, spans, dtype, gap)
        return [copy[None].cpu() for copy in copies]  # a float64 cache may lie on a GPU

    def _head_runs(self, group: Group, block: Block, heads: int) -> Iterator[tuple[slice, slice]]:
        """Cuts that many query heads into runs whose scores fit the budget, each with its key heads."""
        scores = group.size * len(block.start) * sum(span.stop - span.start for span in block.spans)
        most = heads if self.mask_only and not self.sliced else max(BUDGET // scores, 1)
        return head_runs(slice(0, heads), self.share, most)

    def _attend(
        self,
        group: Group,
        heads: slice,
        block: Block,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        hidden: torch.Tensor | None,
    ) -> Result:
        if self.fusable:
            added = self.changes.added(group, heads, block) if hidden is None else hidden
            result = fused(q, k, v, self.problem.scale, added)
            if self.lse is not None and self.changes:
                result.lse.masked_fill_(added.amax(-1, keepdim=True) == -math.inf, -math.inf)
            return result
        return weigh(
            self._scores(group, heads, block, q, k), v, None if self.sinks is None else self.sinks[heads]
        )

    def _scores(
        self, group: Group, heads: slice, block: Block, q: torch.Tensor, k: torch.Tensor
    ) -> torch.Tensor:
        scores = scores_of(q, k, self.problem.scale, self.problem.softcap)
        if self.changes:
            scores += self.changes.added(group, heads, block)
        else:
            block.hide(scores)
        return scores

    def _store(self, group: Group, heads: slice, block: Block, result: Result) -> None:
        sq, packed = int(group.ranges.sq[0]), self.problem.packed
        by_sequence(self.out, sq, packed)[group.q_at, heads, block.rows] = result.out.to(self.out.dtype)
        if self.lse is not None:
            lse = narrowed(result.lse, self.lse.dtype)
            by_sequence(self.lse, sq, packed)[group.q_at, heads, block.rows] = lse
        if result.probs is not None:
            self._store_probs(group, heads, block, result.probs)

    def _store_probs(self, group: Group, heads: slice, block: Block, probs: torch.Tensor) -> None:
        if self.probs is not None:
            parts = probs.to(self.probs.dtype).split([span.stop - span.start for span in block.spans], 3)
            for span, part in zip(block.spans, parts, strict=True):
                self.probs[group.sequences, heads, block.rows, span] = part
