"""Processes for large JSON, whose parser and writer hold the GIL. The supervisor lends them to workers."""

import asyncio
import contextlib
import pickle
from collections.abc import AsyncIterator, Callable
from typing import Concatenate

from attnd.api.codecs import P, T, unpack
from attnd.api.messages import Borrow, Call, Outcome, Return
from attnd.engine.arena import Arena
from attnd.engine.child import Child
from attnd.errors import ServiceError
from attnd.settings import usable_cores

CALL_SECONDS = 300  # many times what the largest body takes


class Codec:
    """One process, started when it is first needed and again after it dies."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._child: Child | None = None

    async def start(self) -> Child:
        if self._child is not None and self._child.process.poll() is not None:
            await self.stop()
        if self._child is None:
            self._child = await Child.start("attnd.api.codec_process", self._arena)
        return self._child

    async def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            await child.stop()

    async def call(
        self, function: Callable[Concatenate[Arena, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        outcome: T = unpack(await self.call_pickled(pickle.dumps((function, args, kwargs))))
        return outcome

    async def call_pickled(self, pickled: bytes) -> bytes:
        try:
            child = await self.start()
            child.send(pickled)
            outcome: bytes = await asyncio.wait_for(child.receive(), CALL_SECONDS)
        except (EOFError, OSError):  # a timeout too
            await self.stop()
            advice = "try again, or use safetensors"
            return pickle.dumps(
                ServiceError("overloaded", f"the process that reads and writes JSON died: {advice}")
            )
        return outcome


class CodecPool:
    def __init__(self, arena: Arena) -> None:
        # At least two, so that one huge body does not hold up all the others.
        self._all = [Codec(arena) for _ in range(min(max(usable_cores() // 2, 2), 8))]
        self._idle: asyncio.LifoQueue[Codec] = asyncio.LifoQueue()
        for codec in self._all:
            self._idle.put_nowait(codec)

    async def start(self) -> None:
        """Starts the first process to be used, so that no caller waits for it."""
        await self._all[-1].start()

    async def stop(self) -> None:
        for codec in self._all:
            await codec.stop()

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[Codec]:
        codec = await self._idle.get()
        try:
            yield codec
        finally:
            self._idle.put_nowait(codec)


class Lender:
    """One worker's loans."""

    def __init__(self, pool: CodecPool, send: Callable[[Outcome], None]) -> None:
        self._pool, self._send = pool, send
        self._loans: dict[int, tuple[asyncio.Queue[Call | Return], asyncio.Task[None]]] = {}

    def receive(self, message: Borrow | Call | Return) -> None:
        if isinstance(message, Borrow):
            self._loans[message.loan] = asyncio.Queue(), asyncio.create_task(self._lend(message.loan))
        else:
            self._loans[message.loan][0].put_nowait(message)

    async def close(self) -> None:
        """Returns once no codec works for this worker."""
        for loan in self._loans:
            self.receive(Return(loan))
        await asyncio.gather(*(task for _, task in self._loans.values()))

    async def _lend(self, loan: int) -> None:
        async with self._pool.acquire() as codec:
            self._send(Outcome(loan, pickle.dumps(None)))
            while isinstance(message := await self._loans[loan][0].get(), Call):
                self._send(Outcome(loan, await codec.call_pickled(message.pickled)))
        del self._loans[loan]
