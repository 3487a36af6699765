"""A worker's use of the offload processes, through the supervisor, which keeps one pool for all workers."""

import asyncio
import contextlib
import itertools
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from attnd.ipc.arena import Arena

P = ParamSpec("P")
T = TypeVar("T")


class Acquire(NamedTuple):
    """Asks for a process. An empty `Result` says that the session has one."""

    session: int
    size: int  # bytes to be read or written, by which it waits


class Call(NamedTuple):
    session: int
    pickled: bytes  # a function and its arguments, which the supervisor passes on unread


class Result(NamedTuple):
    session: int
    pickled: bytes  # what the function returned or raised


class Release(NamedTuple):
    session: int


class Cancel(NamedTuple):
    """Gives up the wait or the call. Any `Result` after it says that no process works for the session."""

    session: int


Request = Acquire | Call | Release | Cancel


class OffloadSession(NamedTuple):
    """The use of one process."""

    call_pickled: Callable[[bytes], Awaitable[bytes]]

    async def call(
        self, function: Callable[Concatenate[Arena, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        outcome: T = pickle.loads(await self.call_pickled(pickle.dumps((function, args, kwargs))))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class OffloadClient:
    def __init__(self, send: Callable[[Request], None]) -> None:
        self._send, self._sessions = send, itertools.count()
        self._waiting: dict[int, asyncio.Future[bytes]] = {}

    @contextlib.asynccontextmanager
    async def acquire(self, size: int = 0) -> AsyncIterator[OffloadSession]:
        """If it is cancelled, it still ends only once the process has let go of the arena."""
        session = next(self._sessions)
        try:
            await self._ask(Acquire(session, size))
            yield OffloadSession(lambda pickled: self._ask(Call(session, pickled)))
        except asyncio.CancelledError:
            await self._ask(Cancel(session))
            raise
        finally:
            self._send(Release(session))

    def receive(self, result: Result) -> None:
        if (future := self._waiting.pop(result.session, None)) and not future.done():
            future.set_result(result.pickled)

    async def _ask(self, message: Acquire | Call | Cancel) -> bytes:
        self._waiting[message.session] = asyncio.get_running_loop().create_future()
        self._send(message)
        return await self._waiting[message.session]
