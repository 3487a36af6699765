"""One process's link to the engine: sends orders, and settles them as the answers come."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from attnd.engine import tickets
from attnd.engine.arena import Arena, Block, Slot
from attnd.engine.board import READY, now
from attnd.engine.commands import Command
from attnd.engine.flat import flatten
from attnd.engine.frames import Channel
from attnd.engine.messages import (
    LAUNCHED,
    TICKET_BYTES,
    AnyOrder,
    CacheCall,
    CacheOrder,
    CommandOrder,
    MergeOrder,
    NeedsRoom,
    Order,
    Refs,
    Room,
    Shared,
    SharedOrder,
    Status,
)
from attnd.engine.queue import Lease, Queue
from attnd.errors import ServiceError
from attnd.logs import request_id
from attnd_kernels.spec.problem import Problem, TensorInfo

MakeRoom = Callable[[dict[str, TensorInfo]], dict[str, Slot]]
T = TypeVar("T")


class Timing(NamedTuple):
    """Seconds. They add up to the time from `submit` to the result."""

    queue: float
    transfer: float
    kernel: float


@dataclass(slots=True)
class Submission(Generic[T]):
    """An order that the engine has yet to answer. Await `result`."""

    result: asyncio.Future[T]
    arena: Arena
    ticket: int
    lease: Lease
    sent: int
    make_room: MakeRoom | None = None
    owns_ticket: bool = True  # or else it lies in one of the lease's blocks

    def abandon(self, error: Exception) -> None:
        """Fails `result` now, and the engine drops what it can of the work; unless a cache is changing."""
        if not self.result.done() and tickets.abandon(self.arena.memory, self.ticket):
            self.result.set_exception(error)


class EngineClient:
    """An order's slots must lie in its lease's blocks."""

    def __init__(self, queue: Queue) -> None:
        self.status: Status | None = None  # the latest, which may be from an engine that has died since
        self._queue = queue
        self._link: Channel | None = None
        self._pending: dict[int, Submission[Any]] = {}
        self._unlinked = asyncio.Event()
        self._unlinked.set()

    async def connect(self, link: socket.socket) -> None:
        """To a new engine. The last one has died."""
        await self._unlinked.wait()
        self._unlinked.clear()
        self._loop = asyncio.get_running_loop()
        _, self._link = await self._loop.create_unix_connection(
            lambda: Channel(self._on_message, self._on_lost), sock=link
        )

    @property
    def ready(self) -> bool:
        return bool(self._link and self._queue.board.server[READY])

    def require_ready(self) -> Status:
        if not (self.status and self.ready):
            raise ServiceError("unavailable", "the engine is starting and ran nothing: try again shortly")
        return self.status

    def submit(
        self,
        lease: Lease,
        problem: Problem,
        inputs: dict[str, Slot],
        outputs: dict[str, Slot],
        refs: Refs | None = None,
        shared: Shared | None = None,
    ) -> Submission[Timing]:
        self.require_ready()
        if shared and shared.key:
            return self._post(lease, ticket := self._ticket(), SharedOrder(ticket, shared.key))
        return self._send(lease, Order(self._ticket(), problem, inputs, outputs, problem.work, refs, shared))

    def submit_cached(
        self,
        lease: Lease,
        call: CacheCall,
        inputs: dict[str, Slot],
        outputs: dict[str, Slot],
        refs: Refs,
        make_room: MakeRoom,
        shared: Shared | None = None,
    ) -> Submission[Timing]:
        """`make_room` replaces `outputs` if they turn out to have other shapes, or raises ServiceError."""
        self.require_ready()
        submission = self._send(lease, CacheOrder(self._ticket(), call, inputs, outputs, refs, shared))
        submission.make_room = make_room
        return submission

    def submit_flat(self, lease: Lease, ticket: int, step: tuple[Any, ...]) -> Submission[Timing]:
        """A step as `flatten` would make it. It must append, so that its outputs' shapes are certain."""
        self.require_ready()
        tickets.issue(self._queue.arena.memory, ticket, request_id.get())
        submission = self._post(lease, ticket, step)
        submission.owns_ticket = False
        return submission

    def submit_merge(
        self, lease: Lease, inputs: dict[str, Slot], outputs: dict[str, Slot], refs: Refs
    ) -> Submission[Timing]:
        self.require_ready()
        return self._send(lease, MergeOrder(self._ticket(), inputs, outputs, refs))

    def ask(self, lease: Lease, command: Command) -> Submission[Any]:
        """The result is an `Outcome`. A lease may ask many times."""
        self.require_ready()
        return self._send(lease, CommandOrder(self._ticket(), command))

    def _ticket(self) -> int:
        """Not counted against the queue's bytes, so that a request can always undo what it began."""
        block = self._queue.allocator.allocate(TICKET_BYTES)
        if block is None:
            raise ServiceError("overloaded", "the queue's memory is full: try again shortly")
        tickets.issue(self._queue.arena.memory, block.offset, request_id.get())
        return block.offset

    def _send(self, lease: Lease, order: AnyOrder) -> Submission[Any]:
        return self._post(lease, order.ticket, flatten(order) if type(order) is CacheOrder else order)

    def _post(self, lease: Lease, ticket: int, message: object) -> Submission[Any]:
        assert self._link is not None
        submission = Submission(self._loop.create_future(), self._queue.arena, ticket, lease, now())
        self._link.post((submission.sent, message), may_wait=bool(self._pending))
        lease.hold()
        self._pending[ticket] = submission
        return submission

    def _on_message(self, message: Any) -> None:
        if type(message) is tuple:
            ended, (transfers, kernel) = now(), message
            for ticket, transfer in transfers.items():
                queued = (ended - self._pending[ticket].sent) / 1e9 - transfer - kernel
                self._settle(ticket, Timing(max(queued, 0), transfer, kernel))
        elif isinstance(message, NeedsRoom):
            assert self._link is not None
            self._link.post((0, self._make_room(message)), may_wait=False)
        else:
            self._settle(*message)

    def _make_room(self, needs: NeedsRoom) -> Room:
        make_room = self._pending[needs.ticket].make_room
        assert make_room is not None
        try:
            return Room(needs.ticket, make_room(needs.outputs))
        except ServiceError as error:
            return Room(needs.ticket, error)

    def _on_lost(self) -> None:
        self._link = None
        for ticket in list(self._pending):
            if self._queue.arena.memory[ticket + LAUNCHED]:
                error = ServiceError("engine_fault", "the engine died while it was running this request")
            else:
                error = ServiceError(
                    "unavailable", "the engine died before this request ran: try again shortly"
                )
            self._settle(ticket, error)
        self._unlinked.set()

    def _settle(self, ticket: int, outcome: object) -> None:
        submission = self._pending.pop(ticket)
        if submission.owns_ticket:
            self._queue.allocator.free(Block(ticket, TICKET_BYTES))
        submission.lease.release()
        if submission.result.done():
            return
        if isinstance(outcome, ServiceError):
            submission.result.set_exception(outcome)
        else:
            submission.result.set_result(outcome)
