"""A worker's connection to the engine: it sends requests, and resolves their futures as the replies come."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from attnd.errors import ServiceError
from attnd.ipc import request_flags
from attnd.ipc.admission import AdmissionController, Lease
from attnd.ipc.arena import Arena, TensorRef
from attnd.ipc.channel import Channel
from attnd.ipc.commands import Command
from attnd.ipc.control import Status
from attnd.ipc.messages import InvokeTemplate, OutputsResized, Reply, ResizeOutputs, RunCommand
from attnd.ipc.request_flags import FLAGS_BYTES, LAUNCHED
from attnd.ipc.shared_state import READY, now
from attnd.logs import request_id
from attnd_kernels.spec.problem import TensorInfo

OnResize = Callable[[dict[str, TensorInfo]], dict[str, TensorRef]]
T = TypeVar("T")

_SLAB_BYTES = 64 * FLAGS_BYTES


class Timing(NamedTuple):
    """Seconds. They add up to the time from sending a request to its result."""

    queue: float
    transfer: float
    kernel: float


@dataclass(slots=True)
class Submission(Generic[T]):
    """A request that is with the engine. Await `result`."""

    result: asyncio.Future[T]
    arena: Arena
    flags: int
    lease: Lease
    sent_at: int
    on_resize: OnResize | None

    def cancel(self, error: Exception) -> None:
        """Fails `result` now and tells the engine to drop the work, unless it is already committing."""
        if not self.result.done() and request_flags.try_cancel(self.arena.memory, self.flags):
            self.result.set_exception(error)


class EngineClient:
    """A request's tensors must lie in the blocks of its lease."""

    def __init__(self, admission: AdmissionController) -> None:
        self.status: Status | None = None  # the latest, which may be from an engine that has died since
        self._admission, self._arena = admission, admission.arena
        self._link: Channel | None = None
        self._pending: dict[int, Submission[Any]] = {}  # by the offset of their flags
        self._free_flags: list[int] = []
        self._disconnected = asyncio.Event()
        self._disconnected.set()

    async def connect(self, link: socket.socket) -> None:
        """Connects to a new engine, once the requests of the last one have been failed."""
        await self._disconnected.wait()
        self._disconnected.clear()
        self._loop, channel = asyncio.get_running_loop(), Channel(self._on_message, self._on_lost)
        await channel.open(link)
        self._link = channel

    @property
    def ready(self) -> bool:
        return bool(self._link and self._admission.shared.server[READY])

    def require_ready(self) -> Status:
        if not (self.status and self.ready):
            raise ServiceError("unavailable", "the engine is starting and ran nothing: try again shortly")
        return self.status

    def new_flags(self) -> int:
        """For a request that is sent at once. They are not charged, so a lease can always send a clean-up."""
        if not self._free_flags:
            if (slab := self._admission.allocator.allocate(_SLAB_BYTES)) is None:
                raise ServiceError("overloaded", "the queue's memory is full: try again shortly")
            self._free_flags += range(slab.offset, slab.offset + slab.size, FLAGS_BYTES)
        flags = self._free_flags.pop()
        request_flags.reset(self._arena.memory, flags, request_id.get())
        return flags

    def invoke(
        self, lease: Lease, request: InvokeTemplate, on_resize: OnResize | None = None
    ) -> Submission[Timing]:
        """Call `require_ready` first. `on_resize` makes room for outputs of other shapes, or raises."""
        return self._send(lease, request.flags, tuple(request), on_resize)

    def ask(self, lease: Lease, command: Command) -> Submission[Any]:
        """The result is a `commands.Outcome`. One lease may send many commands."""
        self.require_ready()
        flags = self.new_flags()
        return self._send(lease, flags, RunCommand(flags, command), None)

    def _send(self, lease: Lease, flags: int, message: object, on_resize: OnResize | None) -> Submission[Any]:
        assert self._link is not None
        submission = Submission(self._loop.create_future(), self._arena, flags, lease, now(), on_resize)
        self._link.send_batched((submission.sent_at, lease.tenant.id, message), may_wait=bool(self._pending))
        lease.hold()
        self._pending[flags] = submission
        return submission

    def _on_message(self, message: Reply | tuple[Any, ...]) -> None:
        if type(message) is tuple:  # a `BatchFinished`
            ended, (transfer_seconds, kernel) = now(), message
            for flags, transfer in transfer_seconds.items():
                queued = (ended - self._pending[flags].sent_at) / 1e9 - transfer - kernel
                self._resolve(flags, Timing(max(queued, 0), transfer, kernel))
        elif isinstance(message, ResizeOutputs):
            on_resize = self._pending[message.flags].on_resize
            assert self._link and on_resize
            try:
                reply = OutputsResized(message.flags, on_resize(message.outputs))
            except ServiceError as error:
                reply = OutputsResized(message.flags, error)
            self._link.send_batched((0, 0, reply), may_wait=False)
        else:
            self._resolve(*message)

    def _on_lost(self) -> None:
        self._link = None
        for flags in list(self._pending):
            error = ServiceError("unavailable", "the engine died before this request ran: try again shortly")
            if self._arena.memory[flags + LAUNCHED]:
                error = ServiceError("engine_fault", "the engine died while it was running this request")
            self._resolve(flags, error)
        self._disconnected.set()

    def _resolve(self, flags: int, outcome: object) -> None:
        submission = self._pending.pop(flags)
        self._free_flags.append(flags)
        submission.lease.release()
        if submission.result.done():
            return
        if isinstance(outcome, ServiceError):
            submission.result.set_exception(outcome)
        else:
            submission.result.set_result(outcome)
