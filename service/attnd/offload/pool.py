"""The supervisor's pool of offload processes. JSON's parser and writer hold the GIL, so threads won't do."""

import asyncio
import contextlib
import pickle
from collections.abc import AsyncIterator, Callable

from attnd.errors import ServiceError
from attnd.ipc.arena import Arena
from attnd.ipc.process import ChildProcess
from attnd.offload.client import Acquire, Call, OffloadSession, Release, Result
from attnd.settings import usable_cores

CALL_SECONDS = 300  # many times what the largest body takes


class OffloadProcess:
    """One process, started when it is first needed and again after it dies."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._child: ChildProcess | None = None

    async def start(self) -> ChildProcess:
        if self._child is not None and self._child.process.poll() is not None:
            await self.stop()
        if self._child is None:
            self._child = await ChildProcess.start("attnd.offload.main", self._arena)
        return self._child

    async def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            await child.stop()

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


class OffloadPool:
    def __init__(self, arena: Arena) -> None:
        # At least two, so that one huge body does not hold up all the others.
        self._all = [OffloadProcess(arena) for _ in range(min(max(usable_cores() // 2, 2), 8))]
        self._idle: asyncio.LifoQueue[OffloadProcess] = asyncio.LifoQueue()
        for process in self._all:
            self._idle.put_nowait(process)

    async def start(self) -> None:
        """Starts the process that will be used first, so that no client waits for it."""
        await self._all[-1].start()

    async def stop(self) -> None:
        for process in self._all:
            await process.stop()

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[OffloadSession]:
        process = await self._idle.get()
        try:
            yield OffloadSession(process.call_pickled)
        finally:
            self._idle.put_nowait(process)


class PoolProxy:
    """Acquires and calls processes on behalf of one worker's `OffloadClient`."""

    def __init__(self, pool: OffloadPool, send: Callable[[Result], None]) -> None:
        self._pool, self._send = pool, send
        self._sessions: dict[int, tuple[asyncio.Queue[Call | Release], asyncio.Task[None]]] = {}

    def receive(self, message: Acquire | Call | Release) -> None:
        if isinstance(message, Acquire):
            self._sessions[message.session] = (
                asyncio.Queue(),
                asyncio.create_task(self._serve(message.session)),
            )
        else:
            self._sessions[message.session][0].put_nowait(message)

    async def close(self) -> None:
        """Returns once no process is working for this worker."""
        for session in self._sessions:
            self.receive(Release(session))
        await asyncio.gather(*(task for _, task in self._sessions.values()))

    async def _serve(self, session: int) -> None:
        async with self._pool.acquire() as process:
            self._send(Result(session, b""))
            while isinstance(message := await self._sessions[session][0].get(), Call):
                self._send(Result(session, await process.call_pickled(message.pickled)))
        del self._sessions[session]
