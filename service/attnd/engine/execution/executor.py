"""The general path: copy a request in, launch it whole or in slices, and copy its outputs out."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import NamedTuple

import torch

from attnd.device import bind_thread
from attnd.engine import heartbeat
from attnd.engine.client_memory.binding import RegionBinding
from attnd.engine.client_memory.registry import RegionRegistry
from attnd.engine.cost_model import COST_MODELS
from attnd.engine.execution.batch_runner import BatchRunner
from attnd.engine.execution.sparse_cost import Cost, converted_in_pieces, sparse_cost
from attnd.engine.execution.templates import BoundRequest, Replay
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.kv_cache.resident_tensors import ResidentTensor
from attnd.engine.task import (
    PAUSE,
    Computed,
    Enqueue,
    Launch,
    LaunchTimes,
    TaskCoroutine,
    WaitUntil,
    cancelled,
    commit_or_raise,
)
from attnd.engine.transfers import Transfers
from attnd.errors import ServiceError
from attnd.ipc.arena import Arena
from attnd.ipc.request_flags import CANCELLED, LAUNCHED
from attnd.ipc.shared_state import SharedState
from attnd.settings import usable_cores
from attnd.wire.tensors import byte_size
from attnd_kernels.appends import Append
from attnd_kernels.backends.base import Job
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.mask_tensors import normalise
from attnd_kernels.merging import merge
from attnd_kernels.pages import Paged
from attnd_kernels.spec.problem import Problem

log = logging.getLogger(__name__)

COMPILE_SECONDS = 600
CPU_JOBS = 4  # of one tenant, that are under way at once: each keeps a copy of some keys between its slices
PIECE_APPENDS, PIECE_TOKENS = 256, 32768  # the most that is appended between two pauses

Tensors = dict[str, torch.Tensor]
Residents = dict[str, ResidentTensor]
# Turns a request's k and v into appends, and gives its page tables. A compaction makes the result stale.
ToPages = Callable[[Tensors], tuple[Paged, list[Append]]]


class Inputs(NamedTuple):
    """A request's tensors on the device."""

    sent: Tensors
    resident: Residents
    seconds: float  # that `sent` took to reach the device
    binding: RegionBinding | None = None  # the client's memory, to which some outputs may go


class Executor:
    """`on_compiled` is called, on any thread, after each compile."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        arena: Arena,
        runner: BatchRunner,
        pool: PoolManager,
        on_compiled: Callable[[], None],
    ) -> None:
        self._dispatcher, self._memory, self._runner, self._pool = dispatcher, arena.memory, runner, pool
        self._device, self._on_compiled = dispatcher.device, on_compiled
        self.costs = COST_MODELS[self._device.type]
        self.transfers = Transfers(arena, self._device, self.costs.piece_bytes)
        self.regions = RegionRegistry(self._device, self.transfers, SharedState(arena).max_regions)
        # Side threads: for float64, which only the CPU runs, and for kernels that are not compiled yet.
        self._host_short, self._host_long, self._compilers = (
            ThreadPoolExecutor(threads, name, bind_thread, (self._device,))
            for name, threads in (("host", 1), ("host-long", 1), ("compile", min(usable_cores(), 4)))
        )
        self._compiles: dict[Hashable, Future[None]] = {}
        self._cpu_jobs: defaultdict[int, list[float]] = defaultdict(list)  # by tenant: their estimates

    def attend(self, request: BoundRequest, problem: Problem) -> TaskCoroutine[Computed]:
        """Attention over the keys that came with the request."""
        with (
            self.pin_residents(request) as resident,
            self.regions.bind(request.tenant, request.template.regions) as binding,
        ):
            replay = request.prepared.replay
            if replay and binding and self._can_replay(replay, binding):
                yield Enqueue(replay.seconds)
                commit_or_raise(self._memory, request.message.flags)
                seconds, _ = yield Launch(replay.job, [], replay.seconds, None)
                return Computed(0, seconds, replay.job.backend, problem.flops, "replay")
            inputs = yield from self.load(request, resident, self._dispatcher.device_for(problem), binding)
            # With few rows, the time goes to reading the keys and not to the flops.
            key_bytes = problem.total_keys * token_bytes(problem) if problem.rows <= 128 else 0
            computed = yield from self.run(request, problem, key_bytes, inputs)
            yield from self.make_resident(inputs, request)
            return computed

    def merge(self, request: BoundRequest) -> TaskCoroutine[Computed]:
        with self.pin_residents(request) as resident:
            inputs = yield from self.load(request, resident, self._device, None)
            yield Enqueue(sum(ref.size for ref in request.inputs.values()) / self.costs.read_bytes)
            tensors = self.tensors(inputs, self._device)
            out, lse = tensors["out"], tensors["lse"]
            parts, rows, size = len(out), math.prod(lse.shape[1:]), out.shape[-1]
            merged = {"out": out.new_empty((rows, size)), "lse": lse.new_empty(rows)}

            def merge_rows(piece: slice) -> None:
                found = self.tensors(inputs, self._device)  # the pool may have moved during a pause
                outs, lses = found["out"].view(parts, rows, size), found["lse"].view(parts, rows)
                merged["out"][piece], merged["lse"][piece] = merge(outs[:, piece], lses[:, piece])

            step = max(self.costs.piece_bytes // (max(parts, 1) * max(size, 1) * out.itemsize), 1)
            seconds = 0.0
            for first in range(0, rows, step):
                if first:
                    yield PAUSE
                self._mark_launched(request.message.flags)
                seconds += self._runner.timed(partial(merge_rows, slice(first, first + step))).kernel_seconds
            began = perf_counter()
            yield from self.transfers.store(request.outputs, merged)
            yield from self.make_resident(inputs, request)
            return Computed(inputs.seconds + perf_counter() - began, seconds, "", 0)

    @contextlib.contextmanager
    def pin_residents(self, request: BoundRequest) -> Iterator[Residents]:
        """The resident tensors that stand in for inputs which were not sent. None is evicted inside."""
        wanted = {name: ref for name, ref in request.template.refs.items() if name not in request.inputs}
        residents = self._pool.residents.pin(request.tenant, wanted.values())
        try:
            yield dict(zip(wanted, residents, strict=True))
        finally:
            self._pool.residents.unpin(residents)

    def load(
        self, request: BoundRequest, resident: Residents, device: torch.device, binding: RegionBinding | None
    ) -> TaskCoroutine[Inputs]:
        began = perf_counter()
        sent = yield from self.transfers.load(request.inputs, device)
        if binding:
            sent |= yield from binding.load(device)
        return Inputs(sent, resident, perf_counter() - began, binding)

    def make_resident(self, inputs: Inputs, request: BoundRequest) -> TaskCoroutine[None]:
        """Makes resident each tensor that was sent beside its ref, if it fits."""
        for name, tensor_id in request.template.refs.items():
            if name in inputs.sent:
                self.transfers.await_loads()
                with contextlib.suppress(ServiceError):
                    yield from self._pool.make_resident(request.tenant, {tensor_id: inputs.sent[name]})

    def matches_last_append(
        self, inputs: Inputs, to_appends: Callable[[Tensors], list[Append]]
    ) -> TaskCoroutine[bool]:
        """Whether the pages already hold the very bits of those appends."""
        yield from self._pool.wait_for_compaction(0)
        appends = to_appends(self.tensors(inputs, self._device))
        with self._pool.immovable([append.table for append in appends], inputs.resident.values(), 0):
            tokens = self.costs.piece_bytes // appends[0].tokens.pages.token_bytes if appends else 0
            for index, piece in enumerate(_pieces(appends, max(tokens, 1))):
                if index:
                    yield PAUSE
                if not all(append.is_in_place() for append in piece):
                    return False
        return True

    def run(
        self,
        request: BoundRequest,
        problem: Problem,
        key_bytes: int,
        inputs: Inputs,
        to_pages: ToPages | None = None,
        new_tokens: int = 0,
    ) -> TaskCoroutine[Computed]:
        """Runs a short job in a batch and a long one in slices, and copies out its outputs."""
        flags, outputs, binding = request.message.flags, request.outputs, inputs.binding
        device = self._dispatcher.device_for(problem)
        costs, is_cpu = COST_MODELS[device.type], device.type == "cpu"
        if problem.sparse:
            inputs, (flops, estimate) = yield from self._read_sparse_masks(request, problem, inputs)
        else:
            flops, estimate = problem.flops, costs.job_seconds(problem, key_bytes, problem.work)
        size = sum(tensor.nbytes for tensor in inputs.sent.values()) + sum(s.size for s in outputs.values())
        size += sum(ref.size for ref in binding.tensors.outputs.values()) if binding else 0
        is_long = estimate > costs.slice_seconds or (is_cpu and size > 2 * costs.piece_bytes)
        is_long = is_long or new_tokens > self._piece_tokens(problem)
        is_unbatched = is_long or device != self._device
        has_batched_copy = not (is_unbatched or is_cpu) and self.transfers.can_start_storing(outputs)

        times: LaunchTimes | None = None
        slot: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if is_long and is_cpu:
            slot = yield from self._acquire_cpu_slot(request.tenant, estimate)
        with slot:
            while times is None:
                job, appends = yield from self._prepare(
                    flags, problem, inputs, to_pages, estimate, is_unbatched
                )
                if is_unbatched:
                    slices = max(math.ceil(estimate / costs.slice_seconds), 1) if is_long else 0
                    tables = job.paged.tables if job.paged else ()
                    with self._pool.immovable(tables, inputs.resident.values(), estimate):
                        times = yield from self._run_unbatched(flags, job, appends, slices)
                    break
                seconds = estimate + min(size, costs.piece_bytes) / costs.copy_bytes
                if binding and not to_pages:
                    self._write_in_place(request, binding, job, seconds)
                copy_out = (
                    partial(self.transfers.start_storing, outputs, job.outputs) if has_batched_copy else None
                )
                times = yield Launch(job, appends, seconds, copy_out)
        seconds, copy_seconds = times
        began = perf_counter() - copy_seconds
        if not has_batched_copy:
            yield from self.transfers.store(outputs, job.outputs)
        if binding:
            commit_or_raise(self._memory, flags)
            yield from binding.store(job.outputs)
        return Computed(inputs.seconds + perf_counter() - began, seconds, job.backend, flops)

    def _read_sparse_masks(
        self, request: BoundRequest, problem: Problem, inputs: Inputs
    ) -> TaskCoroutine[tuple[Inputs, Cost]]:
        """Gives the inputs with those masks in the dtypes that back ends read, and the request's cost."""
        assert problem.sparse
        device, message = self._dispatcher.device_for(problem), request.message
        if inputs.resident:
            yield from self._pool.wait_for_compaction(0)
        with self._pool.immovable([], inputs.resident.values(), 0):
            found, costs, copies = self.tensors(inputs, device), COST_MODELS[device.type], {}
            for name in problem.sparse.tensors:
                tensor = yield from converted_in_pieces(name, found[name], costs.piece_bytes // 8)
                if tensor is not found[name]:
                    copies[name] = tensor
            resident = {name: held for name, held in inputs.resident.items() if name not in copies}
            inputs = inputs._replace(sent=inputs.sent | copies, resident=resident)
            tensors = self.tensors(inputs, device, problem)
            check = partial(self._raise_if_cancelled, message.flags)
            cost = yield from sparse_cost(
                problem, tensors, costs, token_bytes(problem), message.max_work, check
            )
        return inputs, cost

    def _prepare(
        self,
        flags: int,
        problem: Problem,
        inputs: Inputs,
        to_pages: ToPages | None,
        seconds: float,
        is_unbatched: bool,
    ) -> TaskCoroutine[tuple[Job, list[Append]]]:
        """Waits for a turn, and makes the job. It holds addresses in the pool, so launch or pin it now."""
        while True:
            yield Enqueue(seconds)
            if is_unbatched and (inputs.resident or to_pages):
                yield from self._pool.wait_for_compaction(seconds)
            self._raise_if_cancelled(flags)
            tensors = self.tensors(inputs, self._dispatcher.device_for(problem), problem)
            paged, appends = to_pages(tensors) if to_pages else (None, [])
            job = self._dispatcher.prepare(problem, tensors, None, paged)
            if self._dispatcher.is_compiled(job):
                return job, appends
            yield self._compile(job)  # then it is made again, since its back end may have been switched off

    def _write_in_place(
        self, request: BoundRequest, binding: RegionBinding, job: Job, seconds: float
    ) -> None:
        """Points the outputs at the client's memory if it can, and keeps a job that can then be replayed."""
        if binding.write_in_place(job):
            commit_or_raise(self._memory, request.message.flags)
        is_reusable = request.template.is_reusable and not job.problem.sparse  # whose cost may change
        if is_reusable and binding.is_all_in_place() and job.is_repeatable():
            request.prepared.replay = Replay(job, seconds, binding.memories)

    def _acquire_cpu_slot(self, tenant: int, seconds: float) -> TaskCoroutine[contextlib.ExitStack]:
        """Waits until few of the tenant's long jobs are under way, unless this one is much shorter."""
        under_way = self._cpu_jobs[tenant]

        def may_start() -> bool:
            return len(under_way) < CPU_JOBS or 2 * seconds <= min(under_way)

        if not may_start():
            yield WaitUntil(may_start)
        under_way.append(seconds)
        (ending := contextlib.ExitStack()).callback(under_way.remove, seconds)
        return ending

    def _can_replay(self, replay: Replay, binding: RegionBinding) -> bool:
        """Not if a region has been registered anew, or its back end has since been switched off."""
        job = replay.job
        backend = self._dispatcher.backend_for(job.problem, job.inputs)
        return replay.memories == binding.memories and job.backend == backend

    def _run_unbatched(
        self, flags: int, job: Job, appends: Sequence[Append], slices: int
    ) -> TaskCoroutine[LaunchTimes]:
        """Appends in pieces, then launches the job by itself: in `slices`, or whole if that is 0."""
        for piece in _pieces(appends, self._piece_tokens(job.problem)):
            self._dispatcher.append(piece)
            yield PAUSE
        on_host = self._dispatcher.device_for(job.problem) != self._device
        launches = self._dispatcher.run_in_slices(job, max(slices, 1)) if slices or not on_host else None
        seconds, more = 0.0, True

        def launch_next() -> None:
            nonlocal more
            if launches:
                more = next(launches, False) is None
            else:
                self._dispatcher.run([job])
                more = False

        def run_on_host() -> float:
            began = perf_counter()
            while more and perf_counter() - began < COST_MODELS["cpu"].slice_seconds:
                with heartbeat.watched():
                    launch_next()
            return perf_counter() - began

        while True:
            self._mark_launched(flags)
            if on_host:  # a slice at a time, so that long float64 jobs take turns on their thread
                seconds += yield (self._host_long if slices else self._host_short).submit(run_on_host)
            else:
                seconds += self._runner.timed(launch_next).kernel_seconds
            if not more:
                return LaunchTimes(seconds, 0)
            yield PAUSE

    def _piece_tokens(self, problem: Problem) -> int:
        """The most tokens appended between two pauses. The cap is for the host's time on small pages."""
        tokens = int(self.costs.slice_seconds * self.costs.read_bytes / 4) // token_bytes(problem)
        return min(max(tokens, 1), PIECE_TOKENS)

    def tensors(self, inputs: Inputs, device: torch.device, problem: Problem | None = None) -> Tensors:
        """All of a request's tensors. The resident ones are views, which a compaction makes stale.

        With `problem`, its masks are checked, and have the dtypes that back ends read.
        """
        tensors = dict(inputs.sent)
        for name, resident in inputs.resident.items():
            tensors[name] = self._pool.residents.tensor(resident).to(device)
        if problem:
            normalise(problem, tensors)
        return tensors

    def _compile(self, job: Job) -> Future[None]:
        def compile_and_report() -> None:
            try:
                with heartbeat.watched(COMPILE_SECONDS):
                    self._dispatcher.compile(job)
            finally:
                self._on_compiled()

        variant = job.backend, job.variant
        if variant not in self._compiles or self._compiles[variant].done():
            log.info("compiling the %s kernel for %s", *variant)
            self._compiles[variant] = self._compilers.submit(compile_and_report)
        return self._compiles[variant]

    def _mark_launched(self, flags: int) -> None:
        self._raise_if_cancelled(flags)
        self._memory[flags + LAUNCHED] = 1

    def _raise_if_cancelled(self, flags: int) -> None:
        if self._memory[flags + CANCELLED]:
            raise cancelled()


def token_bytes(problem: Problem) -> int:
    """The bytes of one token's keys and values, with no padding."""
    return byte_size((problem.kv_heads, problem.head_dim + problem.v_head_dim), problem.dtype)


def _pieces(appends: Sequence[Append], tokens: int) -> Iterator[list[Append]]:
    """The appends in groups of at most that many tokens."""
    piece: list[Append] = []
    room = tokens
    for append in appends:
        done = 0
        while done < append.length:
            count = min(append.length - done, room)
            piece.append(append.part(done, count))
            done, room = done + count, room - count
            if not room or len(piece) == PIECE_APPENDS:
                yield piece
                piece, room = [], tokens
    if piece:
        yield piece
