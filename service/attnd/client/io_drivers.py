"""An `IoCall` is a generator that yields the I/O it waits for. `run` blocks on it; `run_async` awaits it.

So the sync and async clients share one implementation of every call.
"""

import asyncio
import select
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from attnd.client.errors import AttndError

R = TypeVar("R")

READ, WRITE = select.POLLIN, select.POLLOUT
CANCELLATIONS = asyncio.CancelledError, KeyboardInterrupt
GRACE_SECONDS = 2.0  # the longest that a cancelled call's clean-up waits for a silent server


class Ready(NamedTuple):
    """Waits for poll events on `fd`. The driver sends back those that happened, or 0 on a timeout."""

    fd: int
    events: int
    seconds: float | None


class Sleep(NamedTuple):
    seconds: float


class Blocking(NamedTuple):
    """A blocking function, which the async driver runs in a thread. The driver sends back its result."""

    function: Callable[[], Any]


IoCall = Generator[Ready | Sleep | Blocking, Any, R]


def run(call: IoCall[R]) -> R:
    try:
        wait = next(call)
        while True:
            result: Any = None
            try:
                if isinstance(wait, Ready):
                    poll = select.poll()
                    poll.register(wait.fd, wait.events)
                    happened = poll.poll(wait.seconds and wait.seconds * 1000)
                    result = happened[0][1] if happened else 0
                elif isinstance(wait, Sleep):
                    time.sleep(wait.seconds)
                else:
                    result = wait.function()
            except BaseException as error:
                wait = call.throw(error)
            else:
                wait = call.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def run_async(call: IoCall[R]) -> R:
    try:
        wait = next(call)
        while True:
            result: Any = None
            try:
                if isinstance(wait, Ready):
                    result = await _ready(*wait)
                elif isinstance(wait, Sleep):
                    await asyncio.sleep(wait.seconds)
                else:
                    result = await asyncio.to_thread(wait.function)
            except BaseException as error:
                wait = call.throw(error)
            else:
                wait = call.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def undone_if_cancelled(call: IoCall[R], undo: Callable[[R], IoCall[None]]) -> IoCall[R]:
    """For a call that creates something on the server, whose id only the response has.

    If it is cancelled after its request has gone out, it still reads the response and passes that to `undo`.
    """
    try:
        wait = next(call)
        while True:
            try:
                result = yield wait
            except BaseException as error:
                if isinstance(error, CANCELLATIONS) and isinstance(wait, Ready) and wait.events == READ:
                    if (created := (yield from clean_up(call, error, wait))) is not None:
                        yield from clean_up(undo(created), error)
                    raise
                wait = call.throw(error)
            else:
                wait = call.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def clean_up(call: IoCall[R], cancellation: BaseException, pending: Ready | None = None) -> IoCall[R | None]:
    """Runs `call` during a cancellation, with short waits and no retry. `pending` is its current wait."""
    try:
        wait = pending or next(call)
        while not isinstance(wait, Sleep):
            wait = call.send(
                (yield wait._replace(seconds=GRACE_SECONDS) if isinstance(wait, Ready) else wait)
            )
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except (AttndError, OSError):
        pass
    finally:
        call.close()
    cancellation.add_note("The clean-up failed, so a cache may stay on the server for its ttl_seconds.")
    return None


async def _ready(fd: int, events: int, seconds: float | None) -> int:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[int] = loop.create_future()

    def wake(event: int) -> None:
        if not future.done():
            future.set_result(event)

    timer = loop.call_later(seconds, wake, 0) if seconds else None
    try:
        if events & READ:
            loop.add_reader(fd, wake, READ)
        if events & WRITE:
            loop.add_writer(fd, wake, WRITE)
        return await future
    finally:
        if timer:
            timer.cancel()
        if events & READ:
            loop.remove_reader(fd)
        if events & WRITE:
            loop.remove_writer(fd)
