"""An HTTP worker: serves the connections that the supervisor hands it."""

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
from attnd.api.codecs import Codecs
from attnd.api.messages import CONNECTION, Finish, Outcome, Started, Welcome
from attnd.api.protocol import Protocol
from attnd.api.service import Service
from attnd.api.stalls import SWEEP_SECONDS
from attnd.engine.board import now
from attnd.engine.child import Parent
from attnd.engine.client import EngineClient
from attnd.engine.frames import Channel
from attnd.engine.messages import Status
from attnd.engine.queue import Queue
from attnd.metrics import Metrics
from attnd.settings import spin_seconds_for

KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close first
SOCKETS_AT_ONCE = 64  # with one for each turn of a busy loop, new callers would wait behind all the others


class Worker:
    def __init__(self, parent: Parent) -> None:
        self._parent, self._state = parent, ServerState()
        self._tasks: set[asyncio.Task[None]] = set()
        self._welcomed, self._is_finishing = asyncio.Event(), False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._channel = Channel(self._on_message, lambda: os._exit(0))
        await loop.create_unix_connection(lambda: self._channel, sock=self._parent.socket)
        await self._welcomed.wait()
        self._config = uvicorn.Config(
            app.create_app(self._service),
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

        queue, connections = self._service.queue, cast(set[Protocol], self._state.connections)
        while connections or not self._is_finishing:
            queue.board.beats[queue.seat] = now()
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            patience = self._service.patience()
            for connection in list(connections):
                connection.sweep(patience)
                if self._is_finishing:
                    connection.shutdown()
            await asyncio.sleep(SWEEP_SECONDS)

    def _on_message(self, message: Welcome | Status | Outcome | Finish) -> None:
        match message:
            case Welcome(settings, seat, status):
                queue = Queue(self._parent.arena, settings.max_queue_requests, settings.max_queue_bytes, seat)
                engine, self._codecs = EngineClient(queue), Codecs(self._channel.send)
                metrics = Metrics(queue)
                self._service = Service(settings, str(settings.replica), queue, engine, self._codecs, metrics)
                self._welcomed.set()
                if status:
                    self._on_message(status)
            case Status():
                self._service.engine.status = message
                self._service.metrics.describe_build(message.device, message.backend, message.fallback)
                self._service.spinner.seconds = spin_seconds_for(
                    self._service.settings.spin_seconds, message.device
                )
            case Outcome():
                self._codecs.receive(message)
            case Finish():
                self._is_finishing = True

    def _on_socket(self) -> None:
        for _ in range(SOCKETS_AT_ONCE):
            try:
                kind, handed = self._parent.take_socket()
            except BlockingIOError:
                return
            except OSError:  # no file descriptor is left, and the connection is closed
                self._count_closed()
                return
            self._spawn(self._serve(handed) if kind == CONNECTION else self._service.engine.connect(handed))

    async def _serve(self, connection: socket.socket) -> None:
        protocol = Protocol(self._config, self._state, self._count_closed)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection)
        except OSError:
            connection.close()
            self._count_closed()

    def _count_closed(self) -> None:
        queue = self._service.queue
        queue.board.closed[queue.seat] += 1

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def main() -> None:
    parent = Parent()

    async def run() -> None:
        try:
            await Worker(parent).run()
        except Exception:  # here, since the supervisor kills a worker as soon as its loop has closed
            logging.getLogger("attnd.api.worker").exception("the worker failed")
            os._exit(1)
        os._exit(0)

    uvloop.run(run())


if __name__ == "__main__":
    main()
