"""The supervisor's pool of offload processes. JSON's parser and writer hold the GIL, so threads won't do."""

import asyncio
import contextlib
import itertools
import pickle
from collections.abc import AsyncIterator, Callable

from attnd.errors import ServiceError
from attnd.ipc.arena import Arena
from attnd.ipc.process import ChildProcess
from attnd.ipc.work_queue import WorkQueue
from attnd.offload.client import Acquire, Call, Cancel, OffloadSession, Release, Request, Result
from attnd.settings import usable_cores

CALL_SECONDS = 300  # many times what the largest body takes
GRACE_SECONDS = 0.5  # for a cancelled call, before its process is killed. A new one takes about as long.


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
            child = await asyncio.shield(starting := asyncio.create_task(self.start()))
            child.send(pickled)
            try:
                outcome: bytes = await asyncio.wait_for(child.receive(), CALL_SECONDS)
            except asyncio.CancelledError:
                try:
                    await asyncio.wait_for(child.receive(), GRACE_SECONDS)
                except (EOFError, OSError):
                    await self.stop()
                raise
        except asyncio.CancelledError:
            await asyncio.wait([starting])  # or the next call would start a second process
            raise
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
        self._idle, self._numbers = list(self._all), itertools.count()
        self._waiting: WorkQueue[asyncio.Future[OffloadProcess]] = WorkQueue()

    async def start(self) -> None:
        """Starts the process that will be used first, so that no client waits for it."""
        await self._all[-1].start()

    async def stop(self) -> None:
        for process in self._all:
            await process.stop()

    @contextlib.asynccontextmanager
    async def acquire(self, size: int = 0) -> AsyncIterator[OffloadSession]:
        granted: asyncio.Future[OffloadProcess] = asyncio.get_running_loop().create_future()
        self._waiting.push(granted, size, next(self._numbers))
        self._grant()
        try:
            yield OffloadSession((await asyncio.shield(granted)).call_pickled)
        finally:
            if granted.done():
                self._idle.append(granted.result())
                self._grant()
            else:
                self._waiting.remove(granted)

    def _grant(self) -> None:
        if self._idle and self._waiting:
            self._waiting.pop().set_result(self._idle.pop())  # the last one used, whose memory is warm


class PoolProxy:
    """Acquires and calls processes on behalf of one worker's `OffloadClient`."""

    def __init__(self, pool: OffloadPool, send: Callable[[Result], None]) -> None:
        self._pool, self._send = pool, send
        self._sessions: dict[int, tuple[asyncio.Queue[Call | Release], asyncio.Task[None]]] = {}

    def receive(self, message: Request) -> None:
        if isinstance(message, Acquire):
            inbox: asyncio.Queue[Call | Release] = asyncio.Queue()
            task = asyncio.create_task(self._serve(message, inbox))
            self._sessions[message.session] = inbox, task
            task.add_done_callback(lambda _: self._end(message.session))
        elif message.session in self._sessions:
            inbox, task = self._sessions[message.session]
            if isinstance(message, Cancel):
                task.cancel()
            else:
                inbox.put_nowait(message)

    async def close(self) -> None:
        """Returns once no process is working for this worker."""
        for session in self._sessions:
            self.receive(Release(session))
        await asyncio.gather(*(task for _, task in self._sessions.values()), return_exceptions=True)

    async def _serve(self, asked: Acquire, inbox: asyncio.Queue[Call | Release]) -> None:
        async with self._pool.acquire(asked.size) as process:
            self._send(Result(asked.session, b""))
            while isinstance(message := await inbox.get(), Call):
                self._send(Result(asked.session, await process.call_pickled(message.pickled)))

    def _end(self, session: int) -> None:
        if self._sessions.pop(session)[1].cancelled():
            self._send(Result(session, b""))
