"""The supervisor: the first process, which starts the others and ends them together."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import re
import resource
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import uvloop

from attnd.errors import StartupError
from attnd.ipc.admission import AdmissionController
from attnd.ipc.allocator import ChunkHeap, create_arena
from attnd.ipc.shared_state import CACHES, DRAINING, RETIRING, STATE_FAILING, SharedState
from attnd.logs import configure_logging
from attnd.metrics import Metrics
from attnd.offload.pool import OffloadPool
from attnd.settings import Settings, usable_cores
from attnd.supervisor.engine_manager import EngineManager
from attnd.supervisor.state_folder import claimed
from attnd.supervisor.workers import WorkerManager

log = logging.getLogger(__name__)

RELEASE_SECONDS = 1


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C, or raises StartupError."""
    configure_logging(settings.log_level)
    with contextlib.suppress(ValueError, OSError):  # the usual 1024 is fewer than --max-queue-requests
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with _listen(settings.host, settings.port) as listener, contextlib.ExitStack() as stack:
        default = _default_replica(listener.getsockname()[1])
        if settings.state_dir is not None:
            default = stack.enter_context(claimed(Path(settings.state_dir), settings.replica, default))
        uvloop.run(_serve(replace(settings, replica=settings.replica or default), listener))


async def _serve(settings: Settings, listener: socket.socket) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    host, port = listener.getsockname()[:2]
    count = settings.workers or min(max(usable_cores() // 2, 1), 8)
    settings = replace(settings, workers=count)
    admission = _create_admission(settings)
    metrics, heap, offload = Metrics(admission), ChunkHeap(admission.arena), OffloadPool(admission.arena)
    engine = EngineManager(settings.device, admission, metrics, settings)
    workers = WorkerManager(settings, admission, metrics, engine, offload)
    if settings.tenants is not None:
        metrics.count_reload("refused", 0)  # so that an alert sees the first one as an increase
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, workers.reload_tenants)
    address = f"[{host}]" if ":" in host else host
    log.info("listening on http://%s:%d as %s with --workers %d", address, port, settings.replica, count)
    if not (engine.tenants.needs_key or ipaddress.ip_address(host).is_loopback):
        log.warning("anyone who can reach %s can use this server: set --api-key or --api-key-file", address)

    loops = [
        _release_idle_pages(heap),
        _drain(signals, settings, admission.shared, workers, engine),
        engine.supervise(),
    ]
    loops += [workers.accept_connections(listener), *(workers.supervise_one() for _ in range(count))]
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        await offload.start()
        gc.freeze()
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await offload.stop()


async def _drain(
    signals: asyncio.Queue[int],
    settings: Settings,
    shared: SharedState,
    workers: WorkerManager,
    engine: EngineManager,
) -> None:
    """After a signal, waits for the admitted requests. Stalls and hangs time out, so it needs no deadline."""
    await signals.get()
    began = time.monotonic()
    engine.start_saving()

    def waits_for_caches() -> bool:
        will_survive = settings.state_dir is not None and not shared.server[STATE_FAILING]
        return shared.server[CACHES] > 0 and (settings.drain_for == "all" or not will_survive)

    def is_retiring() -> bool:
        seconds = time.monotonic() - began
        has_caches = waits_for_caches() and seconds < settings.drain_cache_seconds
        return has_caches or seconds < settings.drain_notice_seconds

    async def wait_while(condition: Callable[[], int]) -> None:
        while condition():
            if not signals.empty():
                raise StartupError("a second signal ended the server before its requests")
            await asyncio.sleep(0.01)

    if is_retiring():
        shared.server[RETIRING] = True
        log.info("retiring: %d caches are left, and a second signal ends them", shared.server[CACHES])
        await wait_while(is_retiring)
    shared.server[DRAINING] = True
    if shared.server[CACHES] and settings.state_dir is None:
        log.warning("%d caches are left, and will be lost", shared.server[CACHES])
    log.info("draining: %d requests are left, and a second signal ends them", shared.total(shared.requests))
    await wait_while(lambda: shared.total(shared.requests))
    saved = engine.finish_saving()
    workers.shut_down()
    await wait_while(workers.count_serving)  # a response's last bytes are sent after its lease has ended
    await wait_while(lambda: not saved.done())
    if (unsaved := saved.result()) != 0:
        cause = "the engine died" if unsaved is None else f"{unsaved} could not be written"
        raise StartupError(f"not every cache is whole in --state-dir, since {cause}: see the log")
    if settings.state_dir is not None:
        log.info("every cache is saved in --state-dir")


async def _release_idle_pages(heap: ChunkHeap) -> None:
    while True:
        await asyncio.sleep(RELEASE_SECONDS)
        for _ in heap.release_idle_pages():
            await asyncio.sleep(0)


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on --host {host} --port {port}: {error}") from None


def _create_admission(settings: Settings) -> AdmissionController:
    # Address space, not memory: the queue twice over for the gaps between blocks; a lone request's body,
    # parsed tensors, outputs and response; whole pages for small blocks; and what the workers keep spare.
    size = 2 * settings.max_queue_bytes + 8 * settings.max_body_bytes
    size += (settings.max_queue_requests << 16) + (1 << 30)
    try:
        return AdmissionController(create_arena(size), settings.max_queue_requests, settings.max_queue_bytes)
    except OSError as error:
        raise StartupError(
            f"cannot map {size} bytes of shared memory ({error}): lower --max-queue-bytes or --max-body-bytes"
        ) from None


def _default_replica(port: int) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])
    return f"{name}-{port}"
