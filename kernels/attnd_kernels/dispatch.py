"""Picks a back end for each request, and keeps its kernels compiled."""

import logging
import os
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from attnd_kernels.appends import Append, append_with_torch
from attnd_kernels.backends.base import Backend, Job, Tensors
from attnd_kernels.backends.cpu import CpuBackend
from attnd_kernels.pages import Paged
from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.problem import Problem

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


class Dispatcher:
    """The back ends of one device, fastest first.

    A request goes `prepare`, then `compile` unless it `is_compiled`, then `run` with any other jobs of
    the same `batch_key`.
    """

    def __init__(self, device: torch.device, backends: Sequence[Backend] | None = None) -> None:
        """`backends` replaces those that the device would get."""
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device = device
        self.fallback: str | None = None  # why `hopper` is off on a GPU that it was written for
        self._backends = {backend.name: backend for backend in backends or _backends_for(device)}
        self._appender = None
        # In Triton's interpreter the CPU back end goes first, and the others run only when they are named.
        self.decodes = "decode" in self._backends and self.backend != "cpu"
        if self.decodes:
            from attnd_kernels.append_kernel import Appender

            self._appender = Appender(device)

    @property
    def backend(self) -> str:
        """The name of the fastest back end in use."""
        return self._usable()[0].name

    @property
    def compiles(self) -> int:
        return sum(backend.compiles for backend in self._backends.values())

    def device_for(self, problem: Problem) -> torch.device:
        """Where the request's tensors must be for `prepare`."""
        return CPU if problem.dtype == "float64" else self.device

    def backend_for(self, problem: Problem, inputs: Tensors, paged: bool = False) -> str:
        """The fastest back end that takes the request."""
        if paged and self.decodes and self._backends["decode"].refusal(problem, inputs) is None:
            return "decode"
        return next(b.name for b in self._usable() if b.refusal(problem, inputs) is None)

    def prepare(
        self, problem: Problem, inputs: Tensors, backend: str | None = None, paged: Paged | None = None
    ) -> Job:
        """Makes a job on the fastest back end that takes the request, or on the one named.

        A named back end is compiled here, so that a fallback can never swap it for another.
        """
        arguments: Any = (problem, inputs) if paged is None else (problem, inputs, paged)
        if backend is None:
            return self._backends[self.backend_for(problem, inputs, paged is not None)].prepare(*arguments)
        usable = self._usable()
        chosen = next((b for b in usable if b.name == backend), None)
        if chosen is None:
            names = ", ".join(b.name for b in usable)
            why = self.fallback if backend in self._backends else f"{self.device} has only {names}"
            raise InvalidRequest(f"backend is {backend!r}, but {why}")
        if refusal := chosen.refusal(problem, inputs):
            raise InvalidRequest(f"backend is {backend!r}, which {refusal}")
        job = chosen.prepare(*arguments)
        if not (chosen.is_compiled(job.variant) or self._compile(chosen, job.variant)):
            raise InvalidRequest(f"backend is {backend!r}, but {self.fallback}")
        return job

    def is_compiled(self, job: Job) -> bool:
        return self._backends[job.backend].is_compiled(job.variant)

    def compile(self, job: Job) -> Job:
        """Compiles what the job needs, from any thread. Returns the job to run: another after a fallback."""
        if self._compile(self._backends[job.backend], job.variant):
            return job
        return self.compile(self.prepare(job.problem, job.inputs, None, job.paged))

    def run(self, jobs: Sequence[Job]) -> None:
        self._backends[jobs[0].backend].run(jobs)

    def run_in_slices(self, job: Job, slices: int) -> Iterator[None]:
        """Runs a long job in about that many launches. It yields between them, so that others can run."""
        return self._backends[job.backend].run_in_slices(job, slices)

    def append(self, appends: Sequence[Append]) -> None:
        """Writes new tokens to their pages. On a GPU: one launch, on the current stream."""
        (self._appender or append_with_torch)(appends)

    def warm_up(self) -> None:
        """Compiles the common variants, in parallel."""
        wanted = [(backend, variant) for backend in self._usable() for variant in backend.common_variants()]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(lambda pair: self._compile(*pair), wanted))
        if self._appender:
            self._appender.kernel.load(self.device)

    def _usable(self) -> list[Backend]:
        return [b for b in self._backends.values() if not (self.fallback and b.name == "hopper")]

    def _compile(self, backend: Backend, variant: Hashable) -> bool:
        if backend not in self._usable():  # another thread has meanwhile switched it off
            return False
        try:
            backend.compile(variant)
        except Exception as error:
            if backend.name != "hopper" or is_out_of_memory(error):  # a later try may have the memory
                raise
            self.fallback = f"the hopper kernel did not compile: {type(error).__name__}"
            log.warning("%s; using the slower portable kernel", self.fallback, exc_info=True)
            return False
        return True


def is_out_of_memory(error: BaseException) -> bool:
    """Also by the message, since torch on the CPU, and Triton as it loads a kernel, raise RuntimeError."""
    phrases = "can't allocate memory", "out of memory"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)


def _backends_for(device: torch.device) -> list[Backend]:
    # Triton is imported only where it will run: it is slow to load, and exists for Linux alone.
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return [CpuBackend()]
    from attnd_kernels.backends.decode.backend import DecodeBackend
    from attnd_kernels.backends.portable.backend import PortableBackend

    if device.type == "cpu":
        return [CpuBackend(), PortableBackend(device), DecodeBackend(device)]
    if torch.cuda.get_device_capability(device) != (9, 0):
        return [PortableBackend(device), DecodeBackend(device), CpuBackend()]
    from attnd_kernels.backends.hopper.backend import HopperBackend

    return [HopperBackend(device), PortableBackend(device), DecodeBackend(device), CpuBackend()]
