"""Takes many callers' single steps to the device and back together.

Making tensors and a job of a step costs the host far more than the step costs the device. So all steps of
one kind share a job that is made once, and a step only adds its bytes to a buffer and its record to that job.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from attnd_kernels.appends import Append, NewTokens
from attnd_kernels.backends.decode.backend import DecodeJob
from attnd_kernels.backends.gpu import operands as forms
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.compiler import current_stream
from attnd_kernels.backends.gpu.operands import Operand
from attnd_kernels.backends.gpu.staging import Reusable, Staging
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.pages import Paged, Pages, PageTable
from attnd_kernels.spec.cached import CachedProblem
from attnd_kernels.spec.masks import Mask, Prefix
from attnd_kernels.spec.problem import TensorInfo
from attnd_kernels.spec.ranges import OneRange

TRAY_BYTES = 16 << 20
STEP_BYTES = 256 << 10  # at most
GRAIN = 256  # bytes. A step's place on the tray, in grains, is the index of its sequence.

Spans = dict[str, tuple[int, int]]  # where each tensor starts and stops in a step's place


class StepKind(NamedTuple):
    job: DecodeJob
    tokens: NewTokens | None
    mask: Mask
    rows: int
    new_keys: int
    inputs: Spans
    outputs: Spans
    size: int  # bytes
    pair_flops: int  # `Problem.flops` for each visible pair
    pair_work: int  # likewise


class Tray:
    """Belongs to one thread: `add` some steps, `send` them, `run` their jobs, read `results`, `clear`."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        device, pinned = dispatcher.device, dispatcher.device.type == "cuda"
        self._inputs = (
            Reusable(TRAY_BYTES, device, current_stream(device)) if pinned else Staging(TRAY_BYTES, device)
        )
        # Kernels write straight to the host's memory, which spares a copy and its wait.
        self._outputs = torch.empty(TRAY_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._content, self.results = self._inputs.content.data, self._outputs.numpy().data
        self._filled = 0
        self._appends: list[Append] = []
        self._jobs: list[DecodeJob] = []

    def kind(self, cached: CachedProblem, pages: Pages, tensors: Mapping[str, TensorInfo]) -> StepKind | None:
        """None unless the request is one short sequence of q, k and v alone, in rows that need no copy."""
        new, shape, mask = cached.new, pages.shape, cached.mask
        if new.batch != 1 or new.packed or cached.extras or new.has_padding or not new.rows:
            return None
        if shape.head_dim % table.ALIGN or shape.v_head_dim % table.ALIGN:
            return None
        if new.layout[-1] != "d" or new.v_layout[-1] != "d":
            return None
        if isinstance(mask, Prefix) and not isinstance(mask.length, int):
            return None
        problem = cached.over(shape, [0])
        inputs, outputs = _spans(tensors), _spans(problem.outputs)
        size = forms.round_up(max(stop for spans in (inputs, outputs) for _, stop in spans.values()), GRAIN)
        if size > STEP_BYTES or self._dispatcher.backend_for(problem, {}, paged=True) != "decode":
            return None

        def placed(memory: torch.Tensor, span: tuple[int, int], info: TensorInfo, layout: str) -> Operand:
            tensor = memory[slice(*span)].view(getattr(torch, info.dtype)).view(info.shape)
            return Operand(tensor, (GRAIN, *forms.operand(tensor, layout).strides[1:]))

        layouts = {"q": new.layout, "k": new.layout, "v": new.v_layout}
        found = {n: placed(self._inputs.memory, inputs[n], tensors[n], layouts[n]) for n in tensors}
        paged = Paged(pages, [_NO_PAGES])
        job = self._dispatcher.prepare(problem, {"q": found["q"].tensor}, None, paged)
        assert isinstance(job, DecodeJob)
        job.parts.operands[table.Q] = found["q"]
        for name, operand, layout in ("out", table.OUT, new.layout), ("lse", table.LSE, new.layout[:-1]):
            if name in outputs:
                job.parts.operands[operand] = placed(
                    self._outputs, outputs[name], problem.outputs[name], layout
                )
        job.row, job.records = job.parts.pack().row, []
        tokens = NewTokens(pages, found["k"], found["v"]) if cached.appends else None
        return StepKind(
            job,
            tokens,
            mask,
            new.rows,
            int(new.ranges.sk[0]),
            inputs,
            outputs,
            size,
            problem.pair_flops,
            problem.pair_work,
        )

    @property
    def is_full(self) -> bool:
        return self._filled + STEP_BYTES > TRAY_BYTES

    def add(
        self, kind: StepKind, tensors: Mapping[str, memoryview], ranges: OneRange, pages: PageTable
    ) -> int:
        """Returns the step's place. Its `ranges` and `pages` include its new tokens."""
        place, job = self._filled, kind.job
        self._filled += kind.size
        for name, (start, stop) in kind.inputs.items():
            self._content[place + start : place + stop] = tensors[name]
        if kind.tokens:
            start = ranges[1] - kind.new_keys
            self._appends.append(Append(kind.tokens, place // GRAIN, pages, start, kind.new_keys))
        if not job.records:
            self._jobs.append(job)
        job.records.append(job.recorder.record(ranges, 0, place // GRAIN, pages))
        return place

    def send(self) -> list[Append]:
        """Starts the copy to the device. Returns what must be appended before the steps' jobs run."""
        if self._filled:
            self._inputs.send(self._filled)
        return self._appends

    def clear(self) -> None:
        """Only once the device has finished with it."""
        for job in self._jobs:
            job.records.clear()
        self._filled, self._appends, self._jobs = 0, [], []


_NO_PAGES: PageTable = torch.empty(0, dtype=torch.int32, device="cpu").numpy()


def _spans(tensors: Mapping[str, TensorInfo]) -> Spans:
    spans, start = {}, 0
    for name, (shape, dtype) in tensors.items():
        spans[name] = start, start + math.prod(shape) * getattr(torch, dtype).itemsize
        start = forms.round_up(spans[name][1], forms.VECTOR_BYTES)
    return spans
