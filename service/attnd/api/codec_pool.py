"""Processes for large JSON, whose parser and writer hold the GIL and would freeze the event loop."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from typing import Concatenate, ParamSpec, TypeVar

from attnd.engine.arena import Arena
from attnd.engine.child import Child
from attnd.errors import ServiceError

P = ParamSpec("P")
T = TypeVar("T")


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
        child = await self.start()
        child.send((function, args, kwargs))
        try:
            outcome: T | Exception = await child.receive()
        except EOFError:
            await self.stop()
            raise ServiceError(
                "overloaded", "the process that reads and writes JSON died: try again, or use safetensors"
            ) from None
        except asyncio.CancelledError:
            await self.stop()  # it would write to blocks that are about to be freed
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class CodecPool:
    def __init__(self, arena: Arena) -> None:
        # At least two, so that one huge body does not hold up all the others.
        self._all = [Codec(arena) for _ in range(min(max((os.cpu_count() or 1) // 2, 2), 4))]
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
