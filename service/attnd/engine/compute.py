"""Takes one request through the device: copy in, launch whole or in slices, copy out."""

import contextlib
import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import NamedTuple

import torch

from attnd.engine import pulse
from attnd.engine.arena import Arena, Slot
from attnd.engine.devices import bind_thread
from attnd.engine.loans import Loan, Repeat
from attnd.engine.messages import ABANDONED, LAUNCHED, MergeOrder, Order, Refs
from attnd.engine.pace import PACES
from attnd.engine.regions import Regions
from attnd.engine.residents import Resident
from attnd.engine.runner import Runner
from attnd.engine.store import Store
from attnd.engine.tasks import PAUSE, Computed, Launch, Steps, commit, dropped
from attnd.engine.transfers import Transfers
from attnd.errors import ServiceError
from attnd_kernels.appends import Append
from attnd_kernels.backends.base import Job
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.functional import as_bool
from attnd_kernels.merging import merge
from attnd_kernels.pages import Paged
from attnd_kernels.spec.problem import Problem

log = logging.getLogger(__name__)

COMPILE_SECONDS = 600
CPU_BLOCKS = 256  # about a tenth of a second
PIECE_APPENDS, PIECE_TOKENS = 1024, 32768

Tensors = dict[str, torch.Tensor]
# Takes k and v out of a request's tensors. What it returns holds addresses in the pool.
ToPages = Callable[[Tensors], tuple[Paged, list[Append]]]


class Inputs(NamedTuple):
    """A request's tensors, with the resident ones held."""

    sent: Tensors
    resident: dict[str, Resident]
    seconds: float  # that the first took to reach the device
    loan: Loan | None = None  # of the caller's memory, to which some outputs may go


class Compute:
    """`compiled` is called, on any thread, after each compile."""

    def __init__(
        self, dispatcher: Dispatcher, arena: Arena, runner: Runner, store: Store, compiled: Callable[[], None]
    ) -> None:
        self._dispatcher, self._memory, self._runner, self._store = dispatcher, arena.memory, runner, store
        self._device, self._compiled = dispatcher.device, compiled
        self.pace = PACES[self._device.type]
        self.transfers = Transfers(arena, self._device, self.pace.piece_bytes)
        self.regions = Regions(self._device, self.transfers)
        # Beside the loop: what only the CPU can run, and kernels that are not compiled yet.
        self._host = ThreadPoolExecutor(1, "host", bind_thread, (self._device,))
        self._compilers = ThreadPoolExecutor(4, "compile", bind_thread, (self._device,))
        self._compiles: dict[Hashable, Future[None]] = {}

    def attend(self, order: Order) -> Steps[Computed]:
        problem = order.problem
        with self.holding(order.inputs, order.refs) as resident, self.regions.borrow(order.shared) as loan:
            known = loan.recall() if loan else None
            if known and known.job.backend == self._dispatcher.backend_for(problem, known.job.inputs):
                return (yield from self._repeat(order.ticket, known))
            inputs = yield from self.load(order.inputs, resident, self._dispatcher.device_for(problem), loan)
            key_bytes = int(problem.ranges.sk.sum()) * token_bytes(problem) if problem.rows <= 128 else 0
            computed = yield from self.run(
                order.ticket, problem, order.work, key_bytes, inputs, order.outputs
            )
            yield from self.keep(inputs, order.refs)
            return computed

    def merge(self, order: MergeOrder) -> Steps[Computed]:
        with self.holding(order.inputs, order.refs) as resident:
            inputs = yield from self.load(order.inputs, resident, self._device)
            tensors = self.tensors(inputs, self._device)
            out, lse = tensors["out"], tensors["lse"]
            parts, rows, size = len(out), math.prod(lse.shape[1:]), out.shape[-1]
            merged = {"out": out.new_empty((rows, size)), "lse": lse.new_empty(rows)}

            def merge_rows(piece: slice) -> None:
                found = self.tensors(inputs, self._device)  # the pool may have moved during a pause
                stacked = (
                    found["out"].view(parts, rows, size)[:, piece],
                    found["lse"].view(parts, rows)[:, piece],
                )
                merged["out"][piece], merged["lse"][piece] = merge(*stacked)

            step = max(self.pace.piece_bytes // (max(parts, 1) * max(size, 1) * out.itemsize), 1)
            seconds = 0.0
            for first in range(0, rows, step):
                if first:
                    yield PAUSE
                self._launching(order.ticket)
                seconds += self._runner.timed(partial(merge_rows, slice(first, first + step))).kernel_seconds
            began = perf_counter()
            yield from self.transfers.store(
                order.outputs, {n: t.view(order.outputs[n].shape) for n, t in merged.items()}
            )
            yield from self.keep(inputs, order.refs)
            return Computed(inputs.seconds + perf_counter() - began, seconds, "", 0)

    @contextlib.contextmanager
    def holding(self, sent: Mapping[str, Slot], refs: Refs | None) -> Iterator[dict[str, Resident]]:
        """The resident tensors that stand in for what was not sent."""
        wanted = {name: tensor_id for name, tensor_id in (refs or {}).items() if name not in sent}
        residents = self._store.residents.use(wanted.values())
        try:
            yield dict(zip(wanted, residents, strict=True))
        finally:
            self._store.residents.finish(residents)

    def load(
        self,
        slots: Mapping[str, Slot],
        resident: dict[str, Resident],
        device: torch.device,
        loan: Loan | None = None,
    ) -> Steps[Inputs]:
        began = perf_counter()
        sent = yield from self.transfers.load(slots, device)
        if loan:
            sent |= yield from loan.load(device)
        return Inputs(sent, resident, perf_counter() - began, loan)

    def keep(self, inputs: Inputs, refs: Refs | None) -> Steps[None]:
        """The tensors that came beside their refs, each if it fits."""
        for name, tensor_id in (refs or {}).items():
            if name in inputs.sent:
                self.transfers.await_loads()
                with contextlib.suppress(ServiceError):
                    yield from self._store.keep({tensor_id: inputs.sent[name]})

    def holds(self, inputs: Inputs, to_appends: Callable[[Tensors], list[Append]]) -> Steps[bool]:
        """Whether the pages have the very bits of those appends already."""
        yield from self._store.await_stillness()
        with self._store.held_still():
            appends = to_appends(self.tensors(inputs, self._device))
            tokens = self.pace.piece_bytes // appends[0].tokens.pages.token_bytes if appends else 0
            for index, piece in enumerate(_pieces(appends, max(tokens, 1))):
                if index:
                    yield PAUSE
                if not all(append.is_in_place() for append in piece):
                    return False
        return True

    def run(
        self,
        ticket: int,
        problem: Problem,
        work: int,
        key_bytes: int,
        inputs: Inputs,
        outputs: Mapping[str, Slot],
        to_pages: ToPages | None = None,
        new_tokens: int = 0,
    ) -> Steps[Computed]:
        device = self._dispatcher.device_for(problem)
        pace = PACES[device.type]
        seconds = pace.seconds(work, key_bytes, problem.dtype)
        size = sum(tensor.nbytes for tensor in inputs.sent.values()) + sum(s.size for s in outputs.values())
        size += sum(slot.size for slot in inputs.loan.shared.outputs.values()) if inputs.loan else 0
        is_long = seconds > pace.slice_seconds or (
            device.type == "cpu" and (size > 2 * pace.piece_bytes or _has_many_parts(problem))
        )
        is_long = is_long or new_tokens > self._piece_tokens(problem)
        is_apart = is_long or device != self._device
        reads_pool = bool(inputs.resident or to_pages)
        if is_long:
            yield PAUSE
        while True:  # afresh after a compile, so that it follows a fallback to another back end
            if is_apart and reads_pool:
                yield from self._store.await_stillness()
            self._require_waiting(ticket)
            tensors = self.tensors(inputs, device)
            paged, appends = to_pages(tensors) if to_pages else (None, [])
            job = self._dispatcher.prepare(problem, tensors, None, paged)
            if self._dispatcher.is_compiled(job):
                break
            yield self._compile(job)

        is_stored, copy_seconds = False, 0.0
        if is_apart:
            with self._store.held_still() if reads_pool else contextlib.nullcontext():
                slices = max(math.ceil(seconds / pace.slice_seconds), 1) if is_long else 0
                seconds = yield from self._run_apart(ticket, job, appends, slices, device != self._device)
        else:
            is_stored = self.transfers.can_start_storing(outputs) and device.type == "cuda"
            then = partial(self.transfers.start_storing, outputs, job.outputs) if is_stored else None
            seconds += min(size, pace.piece_bytes) / pace.copy_bytes
            if inputs.loan and not to_pages and inputs.loan.lend_outputs(job, seconds):
                commit(self._memory, ticket)
            seconds, copy_seconds = yield Launch(job, appends, seconds, then)
        began = perf_counter() - copy_seconds
        if not is_stored:
            yield from self.transfers.store(outputs, job.outputs)
        if inputs.loan:
            commit(self._memory, ticket)
            yield from inputs.loan.store(job.outputs)
        return Computed(inputs.seconds + perf_counter() - began, seconds, job.backend, problem.flops)

    def _repeat(self, ticket: int, known: Repeat) -> Steps[Computed]:
        commit(self._memory, ticket)
        seconds, _ = yield Launch(known.job, [], known.seconds, None)
        return Computed(0, seconds, known.job.backend, known.job.problem.flops)

    def _run_apart(
        self, ticket: int, job: Job, appends: Sequence[Append], slices: int, on_host: bool
    ) -> Steps[float]:
        """In no batch. With no `slices` it runs whole."""
        for piece in _pieces(appends, self._piece_tokens(job.problem)):
            self._dispatcher.append(piece)
            yield PAUSE
        if on_host:
            seconds: float = yield self._host.submit(self._run_on_host, ticket, job, slices)
            return seconds
        launches, seconds, more = self._dispatcher.run_in_slices(job, max(slices, 1)), 0.0, True

        def launch_next() -> None:
            nonlocal more
            more = next(launches, False) is None

        while True:
            self._launching(ticket)
            seconds += self._runner.timed(launch_next).kernel_seconds
            if not more:
                return seconds
            yield PAUSE

    def _piece_tokens(self, problem: Problem) -> int:
        """The most that are appended without a pause. Small pages take the host's time, not the device's."""
        tokens = int(self.pace.slice_seconds * self.pace.read_bytes / 4) // token_bytes(problem)
        return min(max(tokens, 1), PIECE_TOKENS)

    def _run_on_host(self, ticket: int, job: Job, slices: int) -> float:
        self._launching(ticket)
        began = perf_counter()
        if slices:
            launches = self._dispatcher.run_in_slices(job, slices)
            while True:
                with pulse.watched():
                    if next(launches, True):
                        break
                self._require_waiting(ticket)
        else:
            with pulse.watched():
                self._dispatcher.run([job])
        return perf_counter() - began

    def tensors(self, inputs: Inputs, device: torch.device) -> Tensors:
        """Resident ones are where they lie until the pool is next compacted."""
        tensors = dict(inputs.sent)
        for name, resident in inputs.resident.items():
            tensors[name] = self._store.residents.tensor(resident).to(device)
        if "mask_values" in tensors:  # integers if it is resident as such, or came beside such a ref
            tensors["mask_values"] = as_bool(tensors["mask_values"])
        return tensors

    def _compile(self, job: Job) -> Future[None]:
        def compile_and_report() -> None:
            try:
                with pulse.watched(COMPILE_SECONDS):
                    self._dispatcher.compile(job)
            finally:
                self._compiled()

        variant = job.backend, job.variant
        if variant not in self._compiles or self._compiles[variant].done():
            log.info("compiling the %s kernel for %s", *variant)
            self._compiles[variant] = self._compilers.submit(compile_and_report)
        return self._compiles[variant]

    def _launching(self, ticket: int) -> None:
        self._require_waiting(ticket)
        self._memory[ticket + LAUNCHED] = 1

    def _require_waiting(self, ticket: int) -> None:
        if self._memory[ticket + ABANDONED]:
            raise dropped()


def token_bytes(problem: Problem) -> int:
    """Of one token's keys and values."""
    return (
        problem.kv_heads
        * (problem.head_dim + problem.v_head_dim)
        * int(getattr(torch, problem.dtype).itemsize)
    )


def _has_many_parts(problem: Problem) -> bool:
    """A CPU takes time for each sequence, head and block of rows, however few pairs they hold."""
    blocks = problem.batch * -(-problem.rows // 64)
    return blocks > CPU_BLOCKS or blocks * problem.heads > 256 * CPU_BLOCKS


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
