"""Cuts a job into groups of sequences, blocks of rows and runs of heads, and gives each to an operator."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import torch

from attnd_kernels.backends.base import Backend, Job, Tensors
from attnd_kernels.backends.cpu.blocks import Block, seeing_rows
from attnd_kernels.backends.cpu.groups import BUDGET, Group, by_sequence, groups
from attnd_kernels.backends.cpu.operators import VECTOR_KEYS, Result, fused, scores_of, sliding, weigh
from attnd_kernels.backends.cpu.scores import ScoreChanges, joined
from attnd_kernels.backends.narrowing import narrowed
from attnd_kernels.pages import Paged, Part
from attnd_kernels.spec.problem import Problem
from attnd_kernels.views import canonical, like_scores

Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a block's q, k and v

_ALL = slice(None)


class CpuBackend(Backend):
    name = "cpu"

    def refusal(self, problem: Problem, inputs: Tensors) -> str | None:
        for name, tensor in inputs.items():
            if not tensor.is_cpu:
                return f"takes only tensors on the CPU, and {name} is on {tensor.device}"
        return None

    def prepare(self, problem: Problem, inputs: Tensors, paged: Paged | None = None) -> Job:
        outputs = {
            name: torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="cpu")
            for name, info in problem.outputs.items()
        }
        return Job(problem, inputs, outputs, self.name, variant=None, batch_key=self.name, paged=paged)

    def run(self, jobs: Sequence[Job]) -> None:
        with _plain_arithmetic():
            for job in jobs:  # one by one: the operators' rounding depends on their operands' shapes
                for _ in _Attention(job).steps():
                    pass

    def run_in_slices(self, job: Job, slices: int) -> Iterator[None]:
        """A slice is one operator over about BUDGET scores, or the copy of as many cached elements."""
        with _plain_arithmetic():
            steps = _Attention(job, sliced=True).steps()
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


class _Attention:
    """One job, with its tensors in `bhsd` order."""

    def __init__(self, job: Job, sliced: bool = False) -> None:
        problem, inputs, outputs = job.problem, job.inputs, job.outputs
        self.problem, self.paged, self.sliced = problem, job.paged, sliced
        self.q = canonical(_aligned(inputs["q"]), problem.layout)
        if not job.paged:
            self.k = canonical(_aligned(inputs["k"]), problem.layout)
            self.v = canonical(_aligned(inputs["v"]), problem.v_layout)
        self.out = canonical(outputs["out"], problem.layout)
        if problem.has_padding:
            self.out.zero_()
        self.lse = self.probs = self.sinks = None
        if "lse" in outputs:
            self.lse = canonical(outputs["lse"].fill_(-math.inf), problem.layout.replace("d", ""))
        if "probs" in outputs:
            self.probs = like_scores(outputs["probs"].zero_(), problem)

        wide = torch.float64 in (self.q.dtype, inputs.get("bias_values", self.q).dtype)
        # The host program may have let torch lower the precision of float32 products. That setting is
        # process-wide and not ours to change, so we compute in float64 instead.
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        wide = wide or precision in ("tf32", "bf16")
        masked_from = job.paged.masked_from if job.paged else None
        self.changes = ScoreChanges(problem, inputs, torch.float64 if wide else torch.float32, masked_from)
        if "sink_logits" in inputs:
            self.sinks = narrowed(inputs["sink_logits"], self.changes.dtype)[:, None, None]
        self.fusable = not problem.softcap and self.probs is None and self.sinks is None
        self.mask_only = self.fusable and not self.changes
        # The flash operator sums bfloat16 in float32. It does float16 too, but slower than float32.
        native = self.fusable and self.q.dtype == torch.bfloat16 and not wide
        self.operand_dtype = torch.bfloat16 if native else self.changes.dtype

    def steps(self) -> Iterator[None]:
        for group in groups(self.problem, alone=self.paged is not None):
            yield from self._run_group(group)

    def _run_group(self, group: Group) -> Iterator[None]:
        problem, sq, sk = self.problem, int(group.ranges.sq[0]), int(group.ranges.sk[0])
        if self.lse is not None and self.sinks is not None:  # a row that sees no key has only its sink logit
            by_sequence(self.lse, sq, problem.packed)[group.q_at] = narrowed(self.sinks, self.lse.dtype)
        whole = seeing_rows(group.ranges)
        if whole is None or len(whole.start) < sq:
            by_sequence(self.out, sq, problem.packed)[group.q_at] = 0
        if whole is None:
            yield
            return
        q = by_sequence(self.q, sq, problem.packed)[group.q_at].to(self.operand_dtype)
        # K and V are converted once for all blocks, and only from the first key that any block sees.
        seen = whole.spans
        if self.paged:
            k = yield from self._gather(self.paged, "k", group, seen)
            v = yield from self._gather(self.paged, "v", group, seen)
        else:
            seen = [slice(seen[0].start, seen[-1].stop)]
            k, v = (by_sequence(part, sk, problem.packed)[group.k_at] for part in (self.k, self.v))
            k, v = (part[:, :, seen[0]].to(self.operand_dtype) for part in (k, v))
        skipped = seen[-1].stop - k.shape[2]  # keys that are left out before the last span

        def operands(block: Block, heads: slice = _ALL, kv_heads: slice = _ALL) -> Operands:
            spans = [
                s if s.start < seen[-1].start else slice(s.start - skipped, s.stop - skipped)
                for s in block.spans
            ]
            its_k, its_v = (joined([part[:, kv_heads, span] for span in spans], 2) for part in (k, v))
            return q[:, heads, block.rows], its_k, its_v

        keys = sum(span.stop - span.start for span in whole.spans)
        is_small = not self.sliced or group.size * problem.heads * sq * keys <= BUDGET
        at_once = self.mask_only and keys >= VECTOR_KEYS and is_small
        if at_once and ((full := whole.is_full()) or (problem.scale > 0 and whole.is_triangle())):
            self._store(group, _ALL, whole, fused(*operands(whole), problem.scale, causal=not full))
            yield
            return
        height = whole.height()
        begin, end = whole.sliding(height) if self.mask_only and group.size == 1 else (0, 0)
        if begin < end:
            band = self.changes.added(group, _ALL, whole.part(begin, begin + height))
            rows = max(BUDGET // (band.numel() * problem.heads), 1) * height if self.sliced else end - begin
            for run in whole.part(begin, end).split(rows):
                self._store(group, _ALL, run, sliding(*operands(run), problem.scale, band))
                yield
        for rest in (whole.part(0, begin), whole.part(end, sq)):
            for block in rest.split(height):
                hidden = self.changes.added(group, _ALL, block) if self.mask_only else None  # for all heads
                for heads, kv_heads in self._head_runs(group, block):
                    result = self._attend(group, heads, block, *operands(block, heads, kv_heads), hidden)
                    self._store(group, heads, block, result)
                    yield

    def _gather(
        self, paged: Paged, part: Part, group: Group, spans: list[slice]
    ) -> Generator[None, None, torch.Tensor]:
        """One sequence's spans of K or V, end to end. Only their pages are read."""
        runs = [run for span in spans for run in paged.pages.runs(part, paged.tables[group.first], span)]
        heads, _, size = runs[0].shape
        keys = sum(span.stop - span.start for span in spans)
        gathered, filled = torch.empty((1, heads, keys, size), dtype=self.operand_dtype, device="cpu"), 0
        for run in runs:
            before, filled = filled, filled + run.shape[1]
            gathered[0, :, before:filled] = run
            if before * heads * size // BUDGET < filled * heads * size // BUDGET:
                yield
        return gathered

    def _head_runs(self, group: Group, block: Block) -> Iterator[tuple[slice, slice]]:
        """Query heads whose scores fit the budget together, each run with its key heads."""
        heads, share = self.problem.heads, self.problem.heads // self.problem.kv_heads
        scores = group.size * len(block.start) * sum(span.stop - span.start for span in block.spans)
        most = heads if self.mask_only and not self.sliced else max(BUDGET // scores, 1)
        first = 0
        while first < heads:
            if most >= share:  # whole key heads
                last = min(first + most // share * share, heads)
            else:  # a part of one
                last = min(first + most, (first // share + 1) * share)
            yield slice(first, last), slice(first // share, (last - 1) // share + 1)
            first = last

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
        scores = scores_of(q, k, self.problem.scale, self.problem.softcap)
        if self.changes:
            scores += self.changes.added(group, heads, block)
        else:
            block.hide(scores)
        return weigh(scores, v, None if self.sinks is None else self.sinks[heads])

    def _store(self, group: Group, heads: slice, block: Block, result: Result) -> None:
        sq, packed = int(group.ranges.sq[0]), self.problem.packed
        by_sequence(self.out, sq, packed)[group.q_at, heads, block.rows] = result.out.to(self.out.dtype)
        if self.lse is not None:
            lse = narrowed(result.lse, self.lse.dtype)
            by_sequence(self.lse, sq, packed)[group.q_at, heads, block.rows] = lse
        if self.probs is not None and result.probs is not None:
            parts = result.probs.to(self.probs.dtype).split(
                [span.stop - span.start for span in block.spans], 3
            )
            for span, part in zip(block.spans, parts, strict=True):
                self.probs[group.sequences, heads, block.rows, span] = part


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor that is not on 64 bytes: BLAS rounds differently at different alignments, and a
    request's bits must not depend on where it lies in a buffer.
    """
    return tensor.clone() if tensor.data_ptr() % 64 else tensor
