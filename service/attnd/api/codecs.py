"""Borrows a codec process from the supervisor, for work that would freeze the event loop."""

import asyncio
import contextlib
import itertools
import pickle
from collections.abc import AsyncIterator, Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from attnd.api.messages import Borrow, Call, Outcome, Return
from attnd.engine.arena import Arena

P = ParamSpec("P")
T = TypeVar("T")


class Codecs:
    def __init__(self, send: Callable[[Borrow | Call | Return], None]) -> None:
        self._send, self._loans = send, itertools.count()
        self._waiting: dict[int, asyncio.Future[bytes]] = {}

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator["Codec"]:
        loan = next(self._loans)
        try:
            await self.ask(Borrow(loan))
            yield Codec(self, loan)
        finally:
            self._send(Return(loan))

    async def ask(self, message: Borrow | Call) -> Any:
        answered = self._waiting[message.loan] = asyncio.get_running_loop().create_future()
        self._send(message)
        return unpack(await answered)

    def receive(self, outcome: Outcome) -> None:
        if not (answered := self._waiting.pop(outcome.loan)).done():
            answered.set_result(outcome.pickled)


class Codec(NamedTuple):
    codecs: Codecs
    loan: int

    async def call(
        self, function: Callable[Concatenate[Arena, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        outcome: T = await self.codecs.ask(Call(self.loan, pickle.dumps((function, args, kwargs))))
        return outcome


def unpack(pickled: bytes) -> Any:
    if isinstance(outcome := pickle.loads(pickled), Exception):
        raise outcome
    return outcome
