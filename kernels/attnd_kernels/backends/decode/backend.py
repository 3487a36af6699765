"""Launches the decode kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import NamedTuple, cast

import torch

from attnd_kernels.backends.base import Job, Tensors
from attnd_kernels.backends.decode import records, tuning
from attnd_kernels.backends.decode.kernel import decode_kernel, merge_kernel
from attnd_kernels.backends.decode.records import Record, Recorder
from attnd_kernels.backends.gpu import operands as forms
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.backend import CompiledBackend, triton_dtype
from attnd_kernels.backends.gpu.compiler import INTERPRETED, Kernel
from attnd_kernels.backends.gpu.job import JobRow
from attnd_kernels.backends.gpu.staging import Staging, ring_for
from attnd_kernels.backends.portable.tuning import WIDTHS
from attnd_kernels.pages import Paged
from attnd_kernels.spec.problem import Problem
from attnd_kernels.views import like_scores

_SIGNATURE = {"tables": ("i64",) * 3, "scratch": ("i64",) * 2}
_ENTRY_BYTES = 4 * records.ENTRY_FIELDS
KEPT_FLOATS = 1 << 20  # split-KV scratch memory up to this size is reused from launch to launch


class DecodeVariant(NamedTuple):
    dtype: str
    width: int  # of q, k and v
    rich: bool  # takes softcap, biases other than ALiBi, and `mask_values`
    settings: tuning.Settings


@dataclass(slots=True, eq=False)
class DecodeJob(Job):
    parts: JobRow
    row: bytes
    recorder: Recorder
    records: list[Record]


class Launch(NamedTuple):
    """A batch whose tables are on the device."""

    variant: DecodeVariant
    work: table.Addresses
    work_count: int
    merges: table.Addresses
    merge_count: int
    scratch: records.Scratch
    held: tuple[Staging | None, torch.Tensor | None]  # keeps alive the memory behind those addresses


class DecodeBackend(CompiledBackend[DecodeVariant]):
    name = "decode"

    def __init__(self, device: torch.device, capability: int = 0) -> None:
        super().__init__(device, capability)
        self._kept: dict[tuple[int, int], torch.Tensor] = {}  # scratch memory, by stream and thread

    def refusal(self, problem: Problem, inputs: Tensors) -> str | None:
        if "k" in inputs:
            return "takes only keys that lie in pages"
        if problem.dtype == "float64":
            return "does not take float64"
        if "probs" in problem.outputs:
            return "does not return probs"
        if problem.rows > 1 and _packed_rows(problem) > tuning.MOST_ROWS:
            return f"takes at most {tuning.MOST_ROWS} rows for each key head"
        return None

    def common_variants(self) -> list[DecodeVariant]:
        return [
            DecodeVariant(dtype, width, rich, tuning.configure(dtype, width, rows, self._capability))
            for dtype in ("float32", "float16", "bfloat16")
            for width in (64, 128)
            for rich, rows in ((False, 1), (True, 1), (True, tuning.MOST_ROWS))
        ]

    def prepare(self, problem: Problem, inputs: Tensors, paged: Paged | None = None) -> DecodeJob:
        assert paged is not None
        variant = self._variant(problem, inputs)
        parts = JobRow(problem, inputs, paged)
        masked_from: Sequence[int] = [table.NO_KEY] * problem.batch
        if "mask_values" in inputs:
            visible = like_scores(inputs["mask_values"], problem)
            parts.operands[table.MASK_BITS] = forms.broadcast(visible)
            parts.mask_step = visible.stride(3) if visible.shape[3] > 1 else 0
            masked_from = paged.masked_from or [0] * problem.batch

        recorder = Recorder(problem.heads, problem.heads // problem.kv_heads, variant.settings, self._num_sms)
        made, token = [], 0
        for index, ranges in enumerate(problem.ranges.each()):
            q_index = token if problem.packed else index
            outline = recorder.outline(ranges, index, q_index, masked_from[index])
            made.append((outline, records.NO_PLACES + paged.kernel_table(index, ranges[table.SK])))
            token += ranges[table.SQ]
        arguments = problem, inputs, parts.outputs, self.name, variant, variant
        return DecodeJob(*arguments, parts, parts.whole_row(), recorder, made, paged=paged)

    def run(self, jobs: Sequence[Job]) -> None:
        with self._on_device():
            self.launch(self.upload(jobs))

    def run_in_slices(self, job: Job, slices: int) -> Iterator[None]:
        with self._on_device():
            launch = self.upload([job], lasting=True)
        step = max(-(-launch.work_count // slices), 1)
        step += -step % (launch.variant.settings.split_waves * self._num_sms)
        for first in range(0, launch.work_count, step):
            if first:
                yield
            with self._on_device():
                self.launch(launch, first, step)

    def upload(self, jobs: Sequence[Job], lasting: bool = False) -> Launch:
        """Plans a batch and copies its tables. Unless `lasting`, they serve only until this thread's next
        upload.
        """
        batch = cast(Sequence[DecodeJob], jobs)
        variant = cast(DecodeVariant, batch[0].variant)
        plan = records.make_plan([job.records for job in batch])
        content = b"".join([plan.work, plan.merges, *(job.row for job in batch), plan.records])
        staging: Staging | None
        if lasting:
            staging = Staging(content, self._device)
            address = staging.address
        else:
            address, staging = ring_for(self._device, self._stream()).send(content)
        merges = address + len(plan.work)
        shared = merges + len(plan.merges), address + len(content) - len(plan.records)

        scratch, partial = None, 0
        if plan.scratch_rows:
            floats = plan.scratch_rows * (variant.width + 2)
            scratch = self._new_scratch(floats) if lasting else self._scratch_for_one_launch(floats)
            partial = scratch.data_ptr()
        return Launch(
            variant,
            table.Addresses(*shared, address),
            len(plan.work) // _ENTRY_BYTES,
            table.Addresses(*shared, merges),
            len(plan.merges) // _ENTRY_BYTES,
            records.Scratch(partial, partial + 4 * plan.scratch_rows * variant.width),
            (staging, scratch),
        )

    def launch(self, launch: Launch, first: int = 0, most: int | None = None) -> None:
        """Starts at most `most` work tiles from `first` on, and the merge kernel if they include the last."""
        (kernel, merger), stream = self._kernels(launch.variant), self._stream()
        left = launch.work_count - first
        count = left if most is None else min(left, most)
        if count:
            kernel.launch(count, stream, launch.work, launch.scratch, first)
        if launch.merge_count and count == left:
            merger.launch(launch.merge_count, stream, launch.merges, launch.scratch)

    def _scratch_for_one_launch(self, floats: int) -> torch.Tensor:
        """Small scratch memory can be reused, since the stream runs each merge before the next launch."""
        if floats > KEPT_FLOATS:
            return self._new_scratch(floats)
        if (key := (self._stream(), get_ident())) not in self._kept:
            self._kept[key] = self._new_scratch(KEPT_FLOATS)
        return self._kept[key]

    def _new_scratch(self, floats: int) -> torch.Tensor:
        return torch.empty(floats, dtype=torch.float32, device=self._device)

    def _variant(self, problem: Problem, inputs: Tensors) -> DecodeVariant:
        width = next(width for width in WIDTHS if width >= max(problem.head_dim, problem.v_head_dim))
        rows = _packed_rows(problem)
        rich = problem.bias not in ("none", "alibi") or problem.softcap > 0 or "mask_values" in inputs
        # Many rows mostly come from speculative decoding with a tree mask, so only the rich kernel is built
        # for them.
        rich = rich or rows > tuning.FEW_ROWS
        settings = tuning.configure(problem.dtype, width, rows, self._capability)
        return DecodeVariant(problem.dtype, width, rich, settings)

    def _make_kernels(self, variant: DecodeVariant) -> list[Kernel]:
        settings, pdl = variant.settings, self._capability >= 90
        constants = {
            "DTYPE": triton_dtype(variant.dtype),
            "ROWS": settings.rows,
            "KEYS": settings.keys,
            "WARP_SPLITS": settings.warp_splits,
            "WIDTH": variant.width,
            "RICH": variant.rich,
            "PRECISION": "ieee" if INTERPRETED else settings.precision,
            "PDL": pdl,
        }
        options = {"num_warps": settings.warps, "num_stages": settings.stages}
        kernel = Kernel(decode_kernel, _SIGNATURE | {"first": "i32"}, constants, **options)
        return [
            kernel,
            self._shared_kernel(_make_merger, variant.dtype, variant.width, pdl),
        ]


def _make_merger(dtype: str, width: int, pdl: bool) -> Kernel:
    constants = {"DTYPE": triton_dtype(dtype), "WIDTH": width, "BLOCK": 16, "PDL": pdl}
    return Kernel(merge_kernel, _SIGNATURE, constants, num_warps=max(width // 128, 1), launch_pdl=pdl)


def _packed_rows(problem: Problem) -> int:
    return problem.rows * (problem.heads // problem.kv_heads)
