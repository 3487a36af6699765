"""Picks a back end for each request, and keeps its kernels compiled."""

import logging
import os
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import torch

from attnd_kernels.appends import Append, append_with_torch
from attnd_kernels.backends.base import Backend, Job, Tensors
from attnd_kernels.backends.cpu import CpuBackend
from attnd_kernels.cgroups import usable_cores
from attnd_kernels.pages import Paged
from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.kv_layout import KVLayout
from attnd_kernels.spec.problem import Problem

if TYPE_CHECKING:
    from attnd_kernels.backends.decode.backend import DecodeBackend
    from attnd_kernels.backends.gpu.backend import CompiledBackend
    from attnd_kernels.widening import Widener

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
HOPPER_CAPABILITY = 90
GLUON_BACKENDS = "hopper", "wide"  # for that GPU alone. If one is switched off, those after it are too.
PROGRESS_SECONDS = 5  # between the log's lines while the common kernels compile


class KernelUnavailable(RuntimeError):
    """A variant did not compile or load. Its message is one line, fit for a client. Its cause says why."""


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
        self.fallback: str | None = None  # why a back end is off on a GPU that it was written for
        self._off: set[str] = set()
        self._backends = {backend.name: backend for backend in backends or self._default_backends()}
        self._appender, self._has_usual_backends = None, backends is None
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

    def backend_for(
        self, problem: Problem, inputs: Tensors, paged: bool = False, layout: KVLayout | None = None
    ) -> str:
        """The fastest back end that takes the request. `layout` is that of its pages."""
        for decoder in self._decoders if paged and self.decodes else ():
            takes = decoder.name not in self._off and _refusal(decoder, problem, inputs) is None
            if takes and decoder.is_fastest(problem, inputs, layout):
                return decoder.name
        for name, backend in self._backends.items():
            if _refusal(backend, problem, inputs) is None and name not in self._off:
                return name
        reasons = (f"{b.name} {why}" for b in self._usable() if (why := _refusal(b, problem, inputs)))
        raise InvalidRequest(f"no back end on {self.device} takes this request: {'; '.join(reasons)}")

    def decodes_in_place(self, problem: Problem, layout: KVLayout) -> bool:
        """Whether a request of q, k and v alone goes to a kernel that can append, and reads such pages."""
        backend = self._backends[self.backend_for(problem, {}, True, layout)]
        return backend in self._decoders and backend.reads(layout)

    def prepare(
        self, problem: Problem, inputs: Tensors, backend: str | None = None, paged: Paged | None = None
    ) -> Job:
        """Makes a job on the fastest back end that takes the request, or on the one named.

        A named back end is compiled here, so that a fallback can never swap it for another.
        """
        if backend is None:
            name = self.backend_for(problem, inputs, paged is not None, paged.pages.layout if paged else None)
            return self._prepare(self._backends[name], problem, inputs, paged)
        usable = self._usable()
        chosen = next((b for b in usable if b.name == backend), None)
        if chosen is None:
            names = ", ".join(b.name for b in usable)
            why = (backend in self._off and self.fallback) or f"{self.device} has only {names}"
            raise InvalidRequest(f"backend is {backend!r}, but {why}")
        if refusal := _refusal(chosen, problem, inputs):
            raise InvalidRequest(f"backend is {backend!r}, which {refusal}")
        job = self._prepare(chosen, problem, inputs, paged)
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
        for job in jobs:
            if job.widen:
                job.widen()
        self._backends[jobs[0].backend].run(jobs)

    def run_in_slices(self, job: Job, slices: int) -> Iterator[None]:
        """Runs a long job in about that many launches. It yields between them, so that others can run."""
        if job.widen:
            job.widen()
            yield
        yield from self._backends[job.backend].run_in_slices(job, slices)

    def append(self, appends: Sequence[Append]) -> None:
        """Writes new tokens to their pages. On a GPU: one or two launches, on the current stream."""
        (self._appender or append_with_torch)(appends)

    def warm_up(self) -> None:
        """Compiles the common variants, in parallel, and logs its progress.

        A variant that fails is logged, and tried again by each request that needs it. But if all of a back
        end's fail, the installation is broken, and this raises.
        """
        wanted = [(backend, variant) for backend in self._usable() for variant in backend.common_variants()]
        began = time.monotonic()
        if self._has_usual_backends and self.device.type == "cuda":
            from attnd_kernels.backends.gpu import first_start

            first_start.fill_cache(self._capability, PROGRESS_SECONDS)
        with ThreadPoolExecutor(min(usable_cores(), 16)) as pool:
            compiles = [pool.submit(self._compile, *pair) for pair in wanted]
            while left := wait(compiles, PROGRESS_SECONDS).not_done:
                progress = len(wanted) - len(left), len(wanted), time.monotonic() - began
                log.info("compiling the common kernels: %d of %d after %.0f s", *progress)
        errors = [future.exception() for future in compiles]
        working = {backend for (backend, _), error in zip(wanted, errors, strict=True) if not error}
        for (backend, variant), error in zip(wanted, errors, strict=True):
            if error and backend not in working:
                raise error.__cause__ or error
            if error:
                message = "the %s kernel for %s did not load: requests that need it may fail"
                log.error(message, backend.name, variant, exc_info=error)
        ready = sum(future.result() for future in compiles if not future.exception())
        for kernel in (*self._appender.kernels, self._widener.kernel) if self._appender else ():
            kernel.load(self.device)
        if ready:
            log.info("%d common kernels are ready after %.1f s", ready, time.monotonic() - began)

    def _prepare(self, backend: Backend, problem: Problem, inputs: Tensors, paged: Paged | None) -> Job:
        if paged is None:
            return backend.prepare(problem, inputs)
        if backend.reads(paged.pages.layout):
            return backend.prepare(problem, inputs, paged)
        widening = self._widener.prepare(problem, paged)
        job = backend.prepare(problem, inputs, widening.paged)
        job.paged, job.widen = paged, partial(self._widener.fill, widening)
        return job

    @cached_property
    def _decoders(self) -> list["DecodeBackend"]:
        """The back ends that are made for few rows over pages, fastest first."""
        return [
            cast("DecodeBackend", self._backends[name])
            for name in ("wide", "decode")
            if name in self._backends
        ]

    @cached_property
    def _widener(self) -> "Widener":
        from attnd_kernels.widening import Widener

        return Widener(self.device, self._capability)

    @cached_property
    def _capability(self) -> int:
        """Such as 90, or 0 on a CPU."""
        major, minor = torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else (0, 0)
        return 10 * major + minor

    def _usable(self) -> list[Backend]:
        return [b for b in self._backends.values() if b.name not in self._off]

    def _compile(self, backend: Backend, variant: Hashable) -> bool:
        if backend not in self._usable():  # another thread has meanwhile switched it off
            return False
        try:
            backend.compile(variant)
        except Exception as error:
            if is_out_of_memory(error):  # a later try may have the memory
                raise
            if backend.name not in GLUON_BACKENDS:
                raise KernelUnavailable(
                    f"the {backend.name} kernel for this request's dtype, head size and options "
                    f"did not load on {self.device}, with {type(error).__name__}"
                ) from error
            self._fall_back(
                backend.name, f"the {backend.name} kernel did not compile: {type(error).__name__}"
            )
            return False
        return True

    def _fall_back(self, name: str, reason: str) -> None:
        """Switches that back end off. Call it while handling the error, which it logs."""
        self._off |= set(GLUON_BACKENDS[GLUON_BACKENDS.index(name) :])
        self.fallback = reason
        log.warning("%s; using the slower portable kernel", reason, exc_info=True)

    def _default_backends(self) -> list[Backend]:
        # Triton is imported only where it will run: it is slow to load, and exists for Linux alone.
        device = self.device
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            return [CpuBackend()]
        if device.type == "cpu":
            return [CpuBackend(), *gpu_backends(device, 0)]
        hopper = self._capability == HOPPER_CAPABILITY and self._trusts_hopper()
        return [*gpu_backends(device, self._capability, hopper), CpuBackend()]

    def _trusts_hopper(self) -> bool:
        from attnd_kernels.backends.hopper import self_test

        try:
            self_test.run_if_untried(self.device)
        except self_test.Failed as failure:
            self._fall_back(failure.backend, str(failure))
        return "hopper" not in self._off


def _refusal(backend: Backend, problem: Problem, inputs: Tensors) -> str | None:
    return backend.shortfall(problem) or backend.refusal(problem, inputs)


def is_out_of_memory(error: BaseException) -> bool:
    """Also by the message, since torch on the CPU, and Triton as it loads a kernel, raise RuntimeError."""
    phrases = "can't allocate memory", "out of memory"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)


def gpu_backends(device: torch.device, capability: int, hopper: bool = False) -> list["CompiledBackend[Any]"]:
    """The back ends that run Triton's kernels, fastest first."""
    from attnd_kernels.backends.decode.backend import DecodeBackend
    from attnd_kernels.backends.portable.backend import PortableBackend

    backends: list[CompiledBackend[Any]] = [
        PortableBackend(device, capability),
        DecodeBackend(device, capability),
    ]
    if hopper:
        from attnd_kernels.backends.hopper.backend import HopperBackend
        from attnd_kernels.backends.wide.backend import WideBackend

        backends[:0] = HopperBackend(device, capability), WideBackend(device, capability)
    return backends
