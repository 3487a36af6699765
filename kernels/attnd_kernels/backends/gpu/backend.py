"""The half of a Triton back end that is the same for every kernel."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import count
from threading import Lock
from typing import Any, Generic, Protocol, TypeVar, cast

import torch
import triton
import triton.language as tl

from attnd_kernels.backends.base import Backend, Job, Tensors
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.compiler import Kernel
from attnd_kernels.backends.gpu.job import GpuJob, Tile, make_job
from attnd_kernels.backends.gpu.launch import Tables, tables_for
from attnd_kernels.backends.gpu.mask_tiles import MaskClassifier
from attnd_kernels.backends.gpu.merge import merge_kernel
from attnd_kernels.spec.problem import Problem

# The first two arguments of every kernel that follows the plan.
SIGNATURE = {"tables": ("i64",) * 3, "bases": ("i64",) * table.OPERANDS}
INTERPRETER_LANES = 8
GRAPH_COUNTERS = 1 << 16


class Variant(Hashable, Protocol):
    """All that a kernel is compiled for."""

    @property
    def dtype(self) -> str: ...
    @property
    def tile(self) -> Tile: ...
    @property
    def v_width(self) -> int: ...
    @property
    def masked(self) -> bool: ...
    @property
    def short(self) -> bool: ...


V = TypeVar("V", bound=Variant)


class TritonBackend(Backend, Generic[V]):
    merges_early = False  # needs Hopper's dependent launches

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._lanes = (
            torch.cuda.get_device_properties(device).multi_processor_count
            if self._on_gpu
            else INTERPRETER_LANES
        )
        self._kernel = cache(self._make_kernel)
        self._classifier = cache(MaskClassifier)
        self._merger = cache(self._make_merger)
        self._making = Lock()  # or two threads that miss those caches would each load a kernel of their own
        self._compiled: set[Hashable] = set()
        self._in_graphs: list[object] = []
        self._graph_counters = torch.zeros(GRAPH_COUNTERS, dtype=torch.int32, device=device)
        self._graph_launches = count()

    @abstractmethod
    def _variant(self, problem: Problem, inputs: Tensors) -> V: ...

    @abstractmethod
    def _make_kernel(self, variant: V) -> Kernel: ...

    @abstractmethod
    def _launch(
        self, kernel: Kernel, job: GpuJob, tables: Tables, bases: tuple[int, ...], stream: int
    ) -> None:
        """Starts the kernel on all of the tables' work. `job` is any job of the batch."""

    def prepare(self, problem: Problem, inputs: Tensors) -> GpuJob:
        variant = self._variant(problem, inputs)
        return make_job(problem, inputs, self.name, variant, variant.tile, self._lanes)

    def kernels(self, variant: V) -> list[Kernel]:
        """The variant's kernel, then those that may run before and after it."""
        with self._making:
            kernels = [self._kernel(variant)]
            if variant.masked:
                kernels += self._classifier(*variant.tile).kernels
            if variant.short:
                kernels.append(self._merger(variant.dtype, variant.v_width))
        return kernels

    def is_compiled(self, variant: Hashable) -> bool:
        return variant in self._compiled

    def compile(self, variant: Hashable) -> None:
        for kernel in self.kernels(cast(V, variant)):
            kernel.load(self._device)
        self._compiled.add(variant)
        self.compiles = len(self._compiled)

    def run(self, jobs: Sequence[Job]) -> None:
        if self._on_gpu and torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self.run(jobs)
        batch = cast(Sequence[GpuJob], jobs)
        variant = cast(V, batch[0].variant)
        stream = triton.runtime.driver.active.get_current_stream(self._device.index) if self._on_gpu else 0
        if variant.masked:  # first, so that the device works while the host plans
            for job in batch:
                if job.mask:
                    self._classifier(*variant.tile).launch(job.mask, stream)
        capturing = self._on_gpu and torch.cuda.is_current_stream_capturing()
        tables, bases = tables_for(batch, variant.tile.rows, self._device, stream, capturing)
        if capturing:
            tables = tables._replace(counter=self._graph_counter())
        if tables.work_count:
            self._launch(self._kernel(variant), batch[0], tables, bases, stream)
        if tables.merge_count:
            self._merger(variant.dtype, variant.v_width).launch(
                tables.merge_count, stream, tables.merges, bases
            )
        if capturing:
            # The graph will read these long after the caches that own them have moved on.
            self._in_graphs += [tables, *(job.cached for job in batch)]
        return None

    def _graph_counter(self) -> int:
        """A graph may be replayed on any stream, beside other users of its tables, so it counts alone."""
        if (n := next(self._graph_launches)) < GRAPH_COUNTERS:
            return self._graph_counters[n].data_ptr()
        counter = self._graph_counters.new_zeros(1)  # the graph takes a step more, to clear it
        self._in_graphs.append(counter)
        return counter.data_ptr()

    def _make_merger(self, dtype: str, width: int) -> Kernel:
        constants = {
            "DTYPE": triton_dtype(dtype),
            "WIDTH": triton.next_power_of_2(width),
            "BLOCK": 8,
            "EARLY": self.merges_early,
        }
        return Kernel(merge_kernel, SIGNATURE, constants, num_warps=1, launch_pdl=self.merges_early)


def triton_dtype(name: str) -> Any:
    return getattr(tl, name)
