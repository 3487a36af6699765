"""An HTTP worker's entry point: it serves the connections that the supervisor hands it."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import Coroutine
from email.utils import formatdate
from typing import Any, cast

import uvicorn
import uvloop
from uvicorn.server import ServerState

from attnd.api import app
from attnd.api.http.protocol import HttpProtocol
from attnd.api.http.slow_clients import SWEEP_SECONDS
from attnd.api.state import AppState
from attnd.ipc.admission import AdmissionController
from attnd.ipc.channel import Channel
from attnd.ipc.control import CONNECTION, Shutdown, Started, Status, WorkerConfig
from attnd.ipc.engine_client import EngineClient
from attnd.ipc.process import ParentLink
from attnd.ipc.shared_state import now
from attnd.metrics import Metrics
from attnd.offload.client import OffloadClient, Result
from attnd.settings import spin_seconds_for
from attnd.tenants import Tenants

KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close first
SOCKETS_AT_ONCE = 64  # for each pass of the event loop: with one, new clients would wait behind a busy loop


class Worker:
    def __init__(self, parent: ParentLink) -> None:
        self._parent, self._uvicorn = parent, ServerState()
        self._tasks: set[asyncio.Task[None]] = set()
        self._configured, self._is_shutting_down = asyncio.Event(), False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._channel = Channel(self._on_message, lambda: os._exit(0))
        await self._channel.open(self._parent.socket)
        await self._configured.wait()
        self._app = app.create_app(self._state)
        self._config = uvicorn.Config(
            self._app,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._config.load()
        gc.freeze()  # a full collection of the imported modules would stall every request
        self._parent.handoff.setblocking(False)
        loop.add_reader(self._parent.handoff, self._on_socket)
        self._channel.send(Started())

        admission, connections = self._state.admission, cast(set[HttpProtocol], self._uvicorn.connections)
        while connections or not self._is_shutting_down:
            admission.shared.heartbeats[admission.slot] = now()
            self._uvicorn.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            policy = self._state.stall_policy()
            for connection in list(connections):
                connection.sweep(policy)
                if self._is_shutting_down:
                    connection.shutdown()
            await asyncio.sleep(SWEEP_SECONDS)

    def _on_message(self, message: WorkerConfig | Status | Tenants | Result | Shutdown) -> None:
        match message:
            case WorkerConfig(settings, slot, status, tenants):
                limits = settings.max_queue_requests, settings.max_queue_bytes
                admission = AdmissionController(self._parent.arena, *limits, slot)
                engine, self._offload = EngineClient(admission), OffloadClient(self._channel.send)
                replica, metrics = str(settings.replica), Metrics(admission)
                self._state = AppState(settings, replica, admission, engine, self._offload, metrics, tenants)
                self._configured.set()
                if status:
                    self._on_message(status)
            case Status(device):
                self._state.engine.status = message
                self._state.metrics.describe_build(device, message.backend, message.fallback)
                self._state.poller.seconds = spin_seconds_for(self._state.settings.spin_seconds, device)
            case Tenants():
                self._state.set_tenants(message)
            case Result():
                self._offload.receive(message)
            case Shutdown():
                self._is_shutting_down = True

    def _on_socket(self) -> None:
        for _ in range(SOCKETS_AT_ONCE):
            try:
                kind, handed = self._parent.receive_socket()
            except BlockingIOError:
                return
            except OSError:  # no file descriptor is left, and the connection is closed
                self._count_closed()
                return
            self._spawn(self._serve(handed) if kind == CONNECTION else self._state.engine.connect(handed))

    async def _serve(self, connection: socket.socket) -> None:
        protocol = HttpProtocol(self._config, self._uvicorn, self._app.refuse_unparsed, self._count_closed)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection)
        except OSError:
            connection.close()
            self._count_closed()

    def _count_closed(self) -> None:
        admission = self._state.admission
        admission.shared.closed[admission.slot] += 1

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def main() -> None:
    parent = ParentLink()

    async def run() -> None:
        try:
            await Worker(parent).run()
        except Exception:  # here, since the supervisor kills a worker as soon as its loop has closed
            logging.getLogger("attnd.api").exception("the worker failed")
            os._exit(1)
        os._exit(0)

    uvloop.run(run())


if __name__ == "__main__":
    main()
