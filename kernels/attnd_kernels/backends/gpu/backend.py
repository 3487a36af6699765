"""The host code that the Triton back ends share: compiled variants, and running a batch by the plan."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from threading import Lock
from typing import Any, Generic, Protocol, TypeVar, cast

import torch
import triton
import triton.language as tl

from attnd_kernels.backends.base import Backend, Job, Tensors
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.compiler import Kernel
from attnd_kernels.backends.gpu.job import GpuJob, Tile, make_job
from attnd_kernels.backends.gpu.launch import Bases, Tables, tables_for, tables_for_graph, tables_in_slices
from attnd_kernels.backends.gpu.mask_tiles import MaskClassifier
from attnd_kernels.backends.gpu.merge import merge_kernel, merge_options
from attnd_kernels.pages import Paged
from attnd_kernels.spec.problem import Problem

# The first two arguments of every kernel that follows the plan.
SIGNATURE = {"tables": ("i64",) * 3, "bases": ("i64",) * table.OPERANDS}
INTERPRETER_SMS = 8  # what Triton's interpreter is planned for

_ALREADY_ON_DEVICE = nullcontext()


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
    def split_kv(self) -> bool: ...


K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=Variant)


class CompiledBackend(Backend, Generic[K]):
    """A back end that compiles and keeps kernels for each variant."""

    def __init__(self, device: torch.device, capability: int = 0) -> None:
        """With the CPU as `device`, `capability` says which GPU its kernels are to be built for."""
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._num_sms, self._sm_shared_bytes, self._capability = INTERPRETER_SMS, 0, capability
        if self._on_gpu:
            properties = torch.cuda.get_device_properties(device)
            self._num_sms = properties.multi_processor_count
            self._sm_shared_bytes = properties.shared_memory_per_multiprocessor
            self._capability = 10 * properties.major + properties.minor
        self._kernels = cache(self._make_kernels)
        self._shared_kernel = cache(lambda make, *arguments: make(*arguments))
        # Without it, two threads that miss those caches would each load a kernel of their own.
        self._making = Lock()
        self._compiled: set[Hashable] = set()
        self._in_graphs: list[object] = []  # what captured launches read, for as long as they may be replayed

    @abstractmethod
    def _variant(self, problem: Problem, inputs: Tensors) -> K: ...

    @abstractmethod
    def _make_kernels(self, variant: K) -> list[Kernel]: ...

    def kernels(self, variant: K) -> list[Kernel]:
        """The variant's attention kernel, then those for tile lists, then the split-KV merge, if it has
        them.
        """
        with self._making:
            return self._kernels(variant)

    def is_compiled(self, variant: Hashable) -> bool:
        return variant in self._compiled

    def compile(self, variant: Hashable) -> None:
        for kernel in self.kernels(cast(K, variant)):
            kernel.load(self._device)
        self._compiled.add(variant)
        self.compiles = len(self._compiled)

    def _on_device(self) -> AbstractContextManager[object]:
        elsewhere = self._on_gpu and torch._C._cuda_getDevice() != self._device.index
        return torch.cuda.device(self._device) if elsewhere else _ALREADY_ON_DEVICE

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._device.index) if self._on_gpu else 0


class TritonBackend(CompiledBackend[V]):
    """A back end whose kernel reads the tables of `table.py`: `hopper` and `portable`."""

    sparse_masks = frozenset({"key_ranges", "block_mask", "token_positions"})
    merge_uses_pdl = False  # whether the merge kernel uses programmatic dependent launch, which needs sm_90

    def __init__(self, device: torch.device, capability: int = 0) -> None:
        super().__init__(device, capability)
        self._classifier = cache(MaskClassifier)

    @abstractmethod
    def _make_kernel(self, variant: V) -> Kernel: ...

    @abstractmethod
    def _launch(self, kernel: Kernel, job: GpuJob, tables: Tables, bases: Bases, stream: int) -> None:
        """Starts the kernel on all of the tables' work. `job` is any job of the batch."""

    def prepare(self, problem: Problem, inputs: Tensors, paged: Paged | None = None) -> GpuJob:
        variant = self._variant(problem, inputs)
        return make_job(problem, inputs, self.name, variant, variant.tile, self._num_sms, paged)

    def run(self, jobs: Sequence[Job]) -> None:
        batch: Sequence[GpuJob] = jobs  # type: ignore[assignment]
        variant: V = batch[0].variant  # type: ignore[assignment]
        with self._on_device():
            stream = self._stream()
            if variant.masked:
                self._classify(batch)  # first, so that the device works while the host plans
            if self._on_gpu and torch.cuda.is_current_stream_capturing():
                tables, bases = tables_for_graph(batch, variant.tile.rows, self._device)
                self._in_graphs += [tables, *(job.parts.cached for job in batch)]
            else:
                tables, bases = tables_for(batch, variant.tile.rows, self._device, stream)
            self._start(batch[0], tables, bases, stream)

    def run_in_slices(self, job: Job, slices: int) -> Iterator[None]:
        """The work tiles are those of `run`, so the results have the same bits."""
        assert isinstance(job, GpuJob)
        with self._on_device():
            self._classify([job])
            runs = list(tables_in_slices(job, cast(V, job.variant).tile, self._device, slices, self._num_sms))
        for index, (tables, bases) in enumerate(runs):
            if index:
                yield
            with self._on_device():
                self._start(job, tables, bases, self._stream())

    def _classify(self, batch: Sequence[GpuJob]) -> None:
        for job in batch:
            if job.mask:
                self._classifier(*job.mask.tile).launch(job.mask, self._stream())

    def _start(self, job: GpuJob, tables: Tables, bases: Bases, stream: int) -> None:
        kernel, *others = self._kernels(job.variant)
        if tables.work_count:
            self._launch(kernel, job, tables, bases, stream)
        if tables.merge_count:
            *_, merger = others
            merger.launch(tables.merge_count, stream, tables.merges, bases)

    def _make_kernels(self, variant: V) -> list[Kernel]:
        kernels = [self._make_kernel(variant)]
        for rows in variant.tile.heights if variant.masked else ():
            kernels += self._classifier(rows, variant.tile.keys).kernels
        if variant.split_kv:
            kernels.append(self._shared_kernel(self._make_merger, variant.dtype, variant.v_width))
        return kernels

    def _make_merger(self, dtype: str, width: int) -> Kernel:
        width, pdl = triton.next_power_of_2(width), self.merge_uses_pdl
        constants = {"DTYPE": triton_dtype(dtype), "WIDTH": width, "PDL": pdl}
        return Kernel(merge_kernel, SIGNATURE, constants, **merge_options(width, pdl))


def triton_dtype(name: str) -> Any:
    return getattr(tl, name)
