"""The HTTP process's side of the engine: starts it, feeds it, and starts it again when it dies."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from attnd.engine import probe
from attnd.engine.arena import Arena, Slot
from attnd.engine.child import Child
from attnd.engine.messages import ABANDONED, LAUNCHED, TICKET_BYTES, Failed, Finished, Order, Refused, Status
from attnd.engine.queue import Lease, Queue
from attnd.errors import ServiceError, StartupError
from attnd.metrics import Metrics
from attnd_kernels.spec.problem import Problem

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3  # in a row


class Timing(NamedTuple):
    """Seconds. They add up to the time from `submit` to the result."""

    queue: float
    transfer: float
    kernel: float


@dataclass(slots=True)
class Submission:
    """An order that the engine has yet to answer. Await `result`."""

    result: asyncio.Future[Timing]
    arena: Arena
    ticket: int
    lease: Lease
    flops: int
    sent: float

    def abandon(self, error: Exception) -> None:
        """Fails `result` now. The engine drops the work unless it is launched already."""
        if not self.result.done():
            self.arena.memory[self.ticket + ABANDONED] = 1
            self.result.set_exception(error)


class Engine:
    def __init__(self, device: str, queue: Queue, metrics: Metrics) -> None:
        self.ready = False
        self.status: Status | None = None  # the latest, which may be from an engine that has died since
        self._device, self._queue, self._metrics = device, queue, metrics
        self._child: Child | None = None
        self._pending: dict[int, Submission] = {}
        self._compiles = 0  # of the current process

    def require_ready(self) -> Status:
        if not self.ready or self.status is None:
            raise ServiceError("unavailable", "the engine is starting and ran nothing: try again shortly")
        return self.status

    def submit(
        self, lease: Lease, problem: Problem, inputs: dict[str, Slot], outputs: dict[str, Slot]
    ) -> Submission:
        """The slots must lie in the lease's blocks."""
        self.require_ready()
        return self._submit(lease, problem, inputs, outputs)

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
        self._child = child = await Child.start("attnd.engine.main", self._queue.arena, self._device)
        self._compiles = 0
        probing = None
        try:
            while True:
                match await child.receive():
                    case Finished() as batch:
                        self._finish(batch)
                    case Failed(ticket, error):
                        self._settle(self._pending.pop(ticket), error)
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
        self, lease: Lease, problem: Problem, inputs: dict[str, Slot], outputs: dict[str, Slot]
    ) -> Submission:
        assert self._child is not None
        arena = self._queue.arena
        lease.charge(sum(field.nbytes for field in problem.ranges))
        ticket = lease.take(TICKET_BYTES)
        arena.view(ticket)[:] = bytes(TICKET_BYTES)
        sent = time.perf_counter()
        self._child.send(Order(ticket.offset, problem, inputs, outputs, problem.work))
        lease.hold()
        result = asyncio.get_running_loop().create_future()
        self._pending[ticket.offset] = Submission(result, arena, ticket.offset, lease, problem.flops, sent)
        return self._pending[ticket.offset]

    def _finish(self, batch: Finished) -> None:
        now, flops = time.perf_counter(), 0
        for ticket, transfer in batch.transfer_seconds.items():
            submission = self._pending.pop(ticket)
            flops += submission.flops
            queued = max(now - submission.sent - transfer - batch.kernel_seconds, 0)
            self._settle(submission, Timing(queued, transfer, batch.kernel_seconds))
        if self.ready:  # the probe is not traffic
            self._metrics.count_batch(batch.backend, len(batch.transfer_seconds), flops)

    def _note(self, status: Status) -> None:
        self.status = status
        self._device = status.device  # a restart must not turn `auto` from a lost GPU to the CPU
        self._metrics.describe_build(status.device, status.backend)
        self._metrics.kernel_compiles.inc(status.compiles - self._compiles)
        self._compiles = status.compiles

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

    @staticmethod
    def _settle(submission: Submission, outcome: Timing | ServiceError) -> None:
        submission.lease.release()
        if submission.result.done():
            return
        if isinstance(outcome, Timing):
            submission.result.set_result(outcome)
        else:
            submission.result.set_exception(outcome)
