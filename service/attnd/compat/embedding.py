"""The parts that a program may put together in one process, with their released names and arguments."""

import pickle
import socket
from asyncio import Future
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from fastapi import APIRouter, Depends, Request

from attnd.api.routes import explain, health
from attnd.api.state import AppState, BusyPoller
from attnd.ipc import request_flags
from attnd.ipc.admission import AdmissionController, Lease
from attnd.ipc.arena import Arena, TensorRef
from attnd.ipc.engine_client import EngineClient, OnResize
from attnd.ipc.messages import InvokeTemplate, Refs, RegionTensors, Template
from attnd.ipc.shared_state import SUPERVISOR
from attnd.metrics import Metrics
from attnd.offload.client import OffloadClient
from attnd.offload.pool import OffloadPool
from attnd.settings import Settings
from attnd.supervisor.engine_manager import EngineManager
from attnd_kernels.spec.problem import Problem, TensorInfo

T = TypeVar("T")
Tensors = dict[str, TensorRef]


class Queue(AdmissionController):
    is_pressed = AdmissionController.is_under_pressure

    def __init__(self, arena: Arena, max_requests: int, max_bytes: int, seat: int = SUPERVISOR) -> None:
        super().__init__(arena, max_requests, max_bytes, seat)
        self.board, self.seat = self.shared, seat


@dataclass
class Service(AppState):
    settings: Settings
    replica: str
    queue: AdmissionController
    engine: EngineClient
    codecs: OffloadClient | OffloadPool
    metrics: Metrics
    spinner: BusyPoller = field(default_factory=BusyPoller)

    patience, require_staying = AppState.stall_policy, AppState.require_not_retiring

    def __post_init__(self) -> None:
        super().__init__(self.settings, self.replica, self.queue, self.engine, self.codecs, self.metrics)
        self.poller = self.spinner


@dataclass
class Submission(Generic[T]):
    result: Future[T]
    arena: Arena
    ticket: int
    lease: Lease
    sent: int
    make_room: OnResize | None = None
    owns_ticket: bool = True

    def abandon(self, error: Exception) -> None:
        if not self.result.done() and request_flags.try_cancel(self.arena.memory, self.ticket):
            self.result.set_exception(error)


class CacheCall(NamedTuple):
    problem: bytes  # a pickled `CachedProblem`
    caches: list[str]
    layer: int
    positions: list[int] | None
    max_work: int


class Engine(EngineManager):
    def __init__(
        self, device: str, queue: AdmissionController, metrics: Metrics, settings: Settings | None = None
    ) -> None:
        super().__init__(device, queue, metrics, settings)

    def link(self, seat: int) -> socket.socket | None:
        return self.open_link(seat)

    async def forgotten(self, seat: int) -> None:
        await self.wait_drained(seat)

    def submit(
        self,
        lease: Lease,
        problem: Problem,
        inputs: Tensors,
        outputs: Tensors,
        refs: Refs | None = None,
        shared: RegionTensors | None = None,
    ) -> Any:
        return self.invoke(lease, self._message(problem, inputs, outputs, refs or {}, shared))

    def submit_merge(self, lease: Lease, inputs: Tensors, outputs: Tensors, refs: Refs) -> Any:
        return self.invoke(lease, self._message(None, inputs, outputs, refs, None))

    def submit_cached(
        self,
        lease: Lease,
        call: CacheCall,
        inputs: Tensors,
        outputs: Tensors,
        refs: Refs,
        make_room: OnResize,
        shared: RegionTensors | None = None,
    ) -> Any:
        message = self._message(pickle.loads(call.problem), inputs, outputs, refs, shared, *call[1:])
        return self.invoke(lease, message, make_room)

    def _message(self, problem: Any, ins: Tensors, outs: Tensors, refs: Refs, shared: Any, *call: Any) -> Any:
        self.require_ready()
        inputs, outputs = ({n: TensorInfo(r.shape, r.dtype) for n, r in each.items()} for each in (ins, outs))
        template = Template(problem, inputs, outputs, refs, shared)
        offsets = [ref.offset for ref in (*ins.values(), *outs.values())]
        return InvokeTemplate(self.new_flags(), pickle.dumps(template), offsets, *call)

    def _send(self, *arguments: Any) -> Submission[Any]:  # type: ignore[override]
        sent = super()._send(*arguments)
        return Submission(sent.result, sent.arena, sent.flags, sent.lease, sent.sent_at, sent.on_resize)


def create_router(service: AppState) -> APIRouter:
    """The routes that ask nothing of the engine, for a program's own FastAPI app."""

    async def provide_state(request: Request) -> None:
        request.app.state.attnd = service

    router = APIRouter(dependencies=[Depends(provide_state)])
    router.include_router(explain.router)
    router.include_router(health.router)
    return router
