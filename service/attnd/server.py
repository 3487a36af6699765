"""Runs the HTTP server and the engine together, and ends them together."""

import asyncio
import contextlib
import gc
import logging
import re
import signal
import socket

import uvicorn
import uvloop

from attnd.api.app import create_app
from attnd.api.codec_pool import CodecPool
from attnd.api.protocol import Protocol
from attnd.api.service import Service
from attnd.engine.arena import Arena
from attnd.engine.queue import Queue
from attnd.engine.supervisor import Engine
from attnd.errors import StartupError
from attnd.logs import configure_logging
from attnd.metrics import Metrics
from attnd.settings import Settings

log = logging.getLogger(__name__)

DRAIN_SECONDS = 30
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close first


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C, or raises StartupError."""
    configure_logging()
    with _listen(settings.host, settings.port) as listener:
        uvloop.run(_serve(settings, listener))


async def _serve(settings: Settings, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    arena = _create_arena(settings)
    queue = Queue(arena, settings.max_queue_requests, settings.max_queue_bytes)
    metrics = Metrics(queue)
    engine, codecs = Engine(settings.device, queue, metrics, settings.cache_bytes), CodecPool(arena)
    replica = settings.replica or _default_replica(port)
    server = uvicorn.Server(
        uvicorn.Config(
            create_app(Service(settings, replica, queue, engine, codecs, metrics)),
            http=Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises the signal again once it has drained. The default handler would end the process then.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)

    supervising = asyncio.create_task(engine.supervise())
    supervising.add_done_callback(stop)
    log.info("listening on http://%s:%d as %s", f"[{host}]" if ":" in host else host, port, replica)
    try:
        await codecs.start()
        gc.freeze()  # a full collection of the imported modules would stall every request
        await server.serve([listener])
    finally:
        supervising.cancel()
        await codecs.stop()
        with contextlib.suppress(asyncio.CancelledError):
            await supervising


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on --host {host} --port {port}: {error}") from None


def _create_arena(settings: Settings) -> Arena:
    # Address space, not memory: the queue twice over for the gaps between blocks, and a lone request's
    # body, decoded tensors, outputs and answer.
    size = 2 * settings.max_queue_bytes + 8 * settings.max_body_bytes
    size += (settings.max_queue_requests + 64) << 16  # blocks are whole pages
    try:
        return Arena.create(size)
    except OSError as error:
        raise StartupError(
            f"cannot map {size} bytes of shared memory ({error}): lower --max-queue-bytes or --max-body-bytes"
        ) from None


def _default_replica(port: int) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])
    return f"{name}-{port}"
