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


class Call(NamedTuple):
    session: int
    pickled: bytes  # a function and its arguments, which the supervisor passes on unread


class Result(NamedTuple):
    session: int
    pickled: bytes  # what the function returned or raised


class Release(NamedTuple):
    session: int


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
    def __init__(self, send: Callable[[Acquire | Call | Release], None]) -> None:
        self._send, self._sessions = send, itertools.count()
        self._waiting: dict[int, asyncio.Future[bytes]] = {}

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[OffloadSession]:
        session = next(self._sessions)
        try:
            await self._ask(Acquire(session))
            yield OffloadSession(lambda pickled: self._ask(Call(session, pickled)))
        finally:
            self._send(Release(session))

    def receive(self, result: Result) -> None:
        if not (future := self._waiting.pop(result.session)).done():
            future.set_result(result.pickled)

    async def _ask(self, message: Acquire | Call) -> bytes:
        self._waiting[message.session] = asyncio.get_running_loop().create_future()
        self._send(message)
        return await self._waiting[message.session]
