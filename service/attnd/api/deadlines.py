"""Abandons a request whose client leaves or whose `timeout_ms` passes: in its upload, or while `offloaded`.

The option may stand in a body that has yet to be parsed. So while a request waits for that, its text is
searched for the option. The parse has the last word on whether the value is valid.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from time import perf_counter
from typing import NamedTuple, TypeVar

from starlette.requests import ClientDisconnect

from attnd.api.http.connection import Connection
from attnd.api.state import AppState
from attnd.errors import timed_out
from attnd.ipc.admission import Lease
from attnd.ipc.arena import Arena, Block
from attnd.offload.client import OffloadSession

T = TypeVar("T")

_NUMBER = rb"([0-9]{1,20}(?:\.[0-9]{1,20})?(?:[eE][+-]?[0-9]{1,2})?)(?![0-9.eE%])"
_IN_QUERY = re.compile(rb"(?:^|&)timeout_ms=" + _NUMBER)
_NAME = b'"timeout_ms"'
_IN_JSON = re.compile(_NAME + rb'\s*:\s*"?' + _NUMBER)
_SEARCH_BYTES = 512 << 10  # between two passes of the event loop


class Deadline(NamedTuple):
    connection: Connection
    began: float  # when the request's headers came, by `perf_counter`
    timeout_ms: float | None = None

    @contextlib.asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Cancels what is awaited inside, and raises ClientDisconnect or a 504."""
        connection, began, timeout_ms = self
        if connection.lost:
            raise ClientDisconnect
        timeout = asyncio.timeout(timeout_ms and began + timeout_ms / 1000 - perf_counter())
        try:
            async with timeout:
                connection.on_lost = lambda: None if timeout.expired() else timeout.reschedule(0)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise timed_out(timeout_ms) if timeout_ms and not connection.lost else ClientDisconnect from None
        finally:
            connection.on_lost = None


def timeout_in_query(query: bytes) -> float | None:
    return (float(found[1]) or None) if (found := _IN_QUERY.search(query)) else None


async def timeout_in_json(arena: Arena, text: Block) -> float | None:
    end = text.offset + text.size
    for start in range(text.offset, end, _SEARCH_BYTES):
        if (at := arena.memory.find(_NAME, start, min(start + _SEARCH_BYTES + len(_NAME), end))) >= 0:
            found = _IN_JSON.match(arena.memory[at : min(at + 256, end)])
            return (float(found[1]) or None) if found else None
        await asyncio.sleep(0)
    return None


async def offloaded(
    state: AppState,
    lease: Lease,
    deadline: Deadline,
    size: int,
    work: Callable[[OffloadSession], Awaitable[T]],
) -> T:
    """Runs `work` once an offload process is free. `size` is about the bytes that it reads or writes."""

    async def run() -> T:
        async with state.offload.acquire(size) as session:
            return await work(session)

    def end(task: asyncio.Task[T]) -> None:
        lease.release()
        _ = task.cancelled() or task.exception()  # which nobody may be waiting for

    # The request may end first, but its blocks must stay until the process has let go of them.
    lease.hold()
    (task := asyncio.create_task(run())).add_done_callback(end)
    deadline.connection.resume_reading()
    try:
        async with deadline.enforced():
            return await asyncio.shield(task)
    finally:
        task.cancel()
