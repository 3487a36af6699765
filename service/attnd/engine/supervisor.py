"""The HTTP process's side of the engine: starts it, feeds it, and starts it again when it dies."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from attnd.engine import probe, tickets
from attnd.engine.arena import Arena, Block, Slot
from attnd.engine.board import BOARD_BYTES, Board
from attnd.engine.child import Child
from attnd.engine.commands import Command
from attnd.engine.messages import (
    LAUNCHED,
    TICKET_BYTES,
    AnyOrder,
    CacheCall,
    CacheOrder,
    CommandOrder,
    Done,
    Failed,
    Finished,
    MergeOrder,
    NeedsRoom,
    Order,
    Refs,
    Refused,
    Room,
    Status,
)
from attnd.engine.queue import Lease, Queue
from attnd.errors import ServiceError, StartupError
from attnd.metrics import Metrics
from attnd_kernels.spec.problem import Problem, TensorInfo

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3  # in a row


class Timing(NamedTuple):
    """Seconds. They add up to the time from `submit` to the result."""

    queue: float
    transfer: float
    kernel: float


MakeRoom = Callable[[dict[str, TensorInfo]], dict[str, Slot]]
T = TypeVar("T")


@dataclass(slots=True)
class Submission(Generic[T]):
    """An order that the engine has yet to answer. Await `result`."""

    result: asyncio.Future[T]
    arena: Arena
    ticket: int
    lease: Lease
    sent: float
    make_room: MakeRoom | None = None

    def abandon(self, error: Exception) -> None:
        """Fails `result` now, and the engine drops what it can of the work; unless a cache is changing."""
        if not self.result.done() and tickets.abandon(self.arena.memory, self.ticket):
            self.result.set_exception(error)


class Engine:
    """An order's slots must lie in its lease's blocks."""

    def __init__(self, device: str, queue: Queue, metrics: Metrics, cache_bytes: int | None = None) -> None:
        self.ready = False
        self.status: Status | None = None  # the latest, which may be from an engine that has died since
        self._device, self._queue, self._metrics, self._cache_bytes = device, queue, metrics, cache_bytes
        self._child: Child | None = None
        self._pending: dict[int, Submission[Any]] = {}
        self._compiles = 0  # of the current process
        block = queue.allocator.allocate(BOARD_BYTES)
        assert block is not None
        self._board = Board(queue.arena, block.offset)
        metrics.cache_bytes.set_function(lambda: self._board.cache_bytes)

    def require_ready(self) -> Status:
        if not self.ready or self.status is None:
            raise ServiceError("unavailable", "the engine is starting and ran nothing: try again shortly")
        return self.status

    def submit(
        self,
        lease: Lease,
        problem: Problem,
        inputs: dict[str, Slot],
        outputs: dict[str, Slot],
        refs: Refs | None = None,
    ) -> Submission[Timing]:
        self.require_ready()
        return self._submit(lease, problem, inputs, outputs, refs)

    def submit_cached(
        self,
        lease: Lease,
        call: CacheCall,
        inputs: dict[str, Slot],
        outputs: dict[str, Slot],
        refs: Refs,
        make_room: MakeRoom,
    ) -> Submission[Timing]:
        """`make_room` replaces `outputs` if they turn out to have other shapes, or raises ServiceError."""
        self.require_ready()
        submission = self._send(lease, CacheOrder(self._ticket(), call, inputs, outputs, refs))
        submission.make_room = make_room
        return submission

    def submit_merge(
        self, lease: Lease, inputs: dict[str, Slot], outputs: dict[str, Slot], refs: Refs
    ) -> Submission[Timing]:
        self.require_ready()
        return self._send(lease, MergeOrder(self._ticket(), inputs, outputs, refs))

    def ask(self, lease: Lease, command: Command) -> Submission[Any]:
        """The result is a `Description`, or None. A lease may ask many times."""
        self.require_ready()
        return self._send(lease, CommandOrder(self._ticket(), command))

    async def supervise(self) -> NoReturn:
        """Runs until cancelled, or raises StartupError."""
        failed_starts = 0
        while True:
            failed_starts = 0 if await self._run_one_process() else failed_starts + 1
            if failed_starts == MAX_FAILED_STARTS:
                raise StartupError(f"the engine failed to start {failed_starts} times in a row: see the log")
            await asyncio.sleep(failed_starts / 2)
            self._metrics.engine_restarts.inc()

    async def _run_one_process(self) -> bool:
        """Returns, once the engine has died, whether it had become ready."""
        arguments = self._device, str(self._board.offset), json.dumps(self._cache_bytes)
        self._child = child = await Child.start("attnd.engine.main", self._queue.arena, *arguments)
        self._compiles = 0
        probing = None
        try:
            while True:
                match await child.receive():
                    case Finished() as batch:
                        self._finish(batch)
                    case Failed(ticket, outcome) | Done(ticket, outcome):
                        self._settle(self._pending.pop(ticket), outcome)
                    case NeedsRoom() as needs:
                        child.send(self._make_room(needs))
                    case Status() as status:
                        self._note(status)
                        if status.warm and probing is None:
                            probing = asyncio.create_task(self._probe(child, status))
                    case Refused(reason):
                        raise StartupError(reason)
        except EOFError:
            was_ready = self.ready
        finally:
            self.ready = False
            if probing is not None:
                probing.cancel()
            exit_status = await child.stop()
            self._board.post_cache_bytes(0)
            self._fail_pending()
        log.error("the engine died with status %d", exit_status)
        return was_ready

    async def _probe(self, child: Child, status: Status) -> None:
        """Real requests show that the whole path works, and load what torch loads on first use."""
        try:
            for dtype in probe.DTYPES:
                lease = Lease(self._queue, bounded=False)  # stalled uploads must not fail a restart
                try:
                    problem, inputs, outputs = probe.build(self._queue.arena, lease, dtype)
                    await self._submit(lease, problem, inputs, outputs).result
                    probe.verify(self._queue.arena, outputs)
                finally:
                    lease.release()
        except Exception:
            log.exception("the engine failed its first request")
            child.process.kill()
        else:
            self.ready = True
            log.info("ready on %s (%s), back end %s", status.device, status.device_name, status.backend)

    def _submit(
        self,
        lease: Lease,
        problem: Problem,
        inputs: dict[str, Slot],
        outputs: dict[str, Slot],
        refs: Refs | None = None,
    ) -> Submission[Timing]:
        lease.charge(sum(field.nbytes for field in problem.ranges))
        order = Order(self._ticket(), problem, inputs, outputs, problem.work, refs)
        return self._send(lease, order)

    def _ticket(self) -> int:
        """Not counted against the queue's bytes, so that a request can always undo what it began."""
        block = self._queue.allocator.allocate(TICKET_BYTES)
        if block is None:
            raise ServiceError("overloaded", "the queue's memory is full: try again shortly")
        self._queue.arena.view(block)[:] = bytes(TICKET_BYTES)
        return block.offset

    def _send(self, lease: Lease, order: AnyOrder) -> Submission[Any]:
        assert self._child is not None
        sent = time.perf_counter()
        self._child.send(order)
        lease.hold()
        result = asyncio.get_running_loop().create_future()
        self._pending[order.ticket] = Submission(result, self._queue.arena, order.ticket, lease, sent)
        return self._pending[order.ticket]

    def _finish(self, batch: Finished) -> None:
        now = time.perf_counter()
        for ticket, transfer in batch.transfer_seconds.items():
            submission = self._pending.pop(ticket)
            queued = max(now - submission.sent - transfer - batch.kernel_seconds, 0)
            self._settle(submission, Timing(queued, transfer, batch.kernel_seconds))
        if self.ready and batch.backend:  # the probe is not traffic
            self._metrics.count_batch(batch.backend, len(batch.transfer_seconds), batch.flops)

    def _make_room(self, needs: NeedsRoom) -> Room:
        make_room = self._pending[needs.ticket].make_room
        assert make_room is not None
        try:
            return Room(needs.ticket, make_room(needs.outputs))
        except ServiceError as error:
            return Room(needs.ticket, error)

    def _note(self, status: Status) -> None:
        self.status = status
        self._device = status.device  # a restart must not turn `auto` from a lost GPU to the CPU
        self._metrics.describe_build(status.device, status.backend)
        self._metrics.kernel_compiles.inc(status.compiles - self._compiles)
        self._compiles = status.compiles
        self._metrics.cache_capacity.set(status.cache_bytes)

    def _fail_pending(self) -> None:
        for ticket, submission in self._pending.items():
            if self._queue.arena.memory[ticket + LAUNCHED]:
                error = ServiceError("engine_fault", "the engine died while it was running this request")
            else:
                error = ServiceError(
                    "unavailable", "the engine died before this request ran: try again shortly"
                )
            self._settle(submission, error)
        self._pending.clear()

    def _settle(self, submission: Submission[Any], outcome: object) -> None:
        self._queue.allocator.free(Block(submission.ticket, TICKET_BYTES))
        submission.lease.release()
        if submission.result.done():
            return
        if isinstance(outcome, ServiceError):
            submission.result.set_exception(outcome)
        else:
            submission.result.set_result(outcome)
