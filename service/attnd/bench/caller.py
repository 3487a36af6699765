"""A caller: one script, sent over one connection, one request at a time."""

import asyncio
from collections.abc import Callable
from time import monotonic

from attnd.bench.connection import Connection
from attnd.bench.recorder import NO_ANSWER, Recorder
from attnd.bench.target import Target
from attnd.bench.workloads import Script

RECONNECT_SECONDS = 0.1
JOINED_BYTES = 32 << 10  # up to here, joining a request's parts costs less than writing them apart


class Caller:
    """Calls `on_ready` whenever it could send.

    It moves on in its script only after a good answer, so that a decode step's position stays right.
    """

    def __init__(self, target: Target, script: Script, on_ready: Callable[["Caller"], None]) -> None:
        self._target, self._script, self._on_ready = target, script, on_ready
        self._parts = [(target.head(request), *request.body) for request in script]
        self._small = [request.size <= JOINED_BYTES for request in script]
        self._place = 0
        self._sampled = self._closed = False
        self._reconnecting: asyncio.Task[None] | None = None
        self.ready = False
        self.waiting = False  # for an answer
        self.due = self._sent = 0.0  # of its latest request

    async def connect(self) -> None:
        host, port = self._target.address
        opening = asyncio.get_running_loop().create_connection(
            lambda: Connection(self._on_answer, self._on_free, self._on_lost),
            host,
            port,
            ssl=self._target.secure or None,
        )
        _, self._connection = await asyncio.wait_for(opening, self._target.timeout)
        self.ready = True

    def send(self, recorder: Recorder, due: float | None = None) -> None:
        request, parts = self._script[self._place], self._parts[self._place]
        if self._small[self._place]:
            parts = (b"".join(parts),)
        self._recorder, self.ready, self.waiting = recorder, False, True
        self._sent = now = monotonic()
        self.due = now if due is None else due
        self._sampled = request.check is not None and recorder.wants_sample(now)
        self._connection.send(parts, self._sampled)

    @property
    def upkeep_is_next(self) -> bool:
        return self._script[self._place].upkeep

    def close(self) -> None:
        self._closed = True
        self._on_answer(NO_ANSWER)
        self._connection.close()
        if self._reconnecting:
            self._reconnecting.cancel()

    def _on_answer(self, status: int) -> None:
        ended = monotonic()
        if not self.waiting:
            return
        self.waiting = False
        request, recorder, connection = self._script[self._place], self._recorder, self._connection
        good = 200 <= status < 300
        if not (good and request.upkeep):
            recorder.note(self.due, self._sent, ended, status, connection.timing)
        if self._sampled and request.check:
            recorder.sample(request.check, connection.body if good else None, self._sent)
        if good:
            self._place = (self._place + 1) % len(self._script)
        elif status != NO_ANSWER:
            recorder.note_error(status, connection.body)

    def _on_free(self) -> None:
        self.ready = True
        self._on_ready(self)

    def _on_lost(self) -> None:
        self.ready = False
        self._on_answer(NO_ANSWER)
        if not self._closed:
            self._reconnecting = asyncio.create_task(self._reconnect())

    async def _reconnect(self) -> None:
        while True:
            try:
                await self.connect()
                return self._on_ready(self)
            except OSError:
                await asyncio.sleep(RECONNECT_SECONDS)
