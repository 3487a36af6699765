"""One simulated client (a "caller" in the flags), and its HTTP connection."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import cast

import httptools

from attnd.bench.result import NO_RESPONSE, Recorder
from attnd.bench.target import Part, Target
from attnd.bench.workloads import Script

RECONNECT_SECONDS = 0.1
JOINED_BYTES = 32 << 10  # up to this size, joining a request's parts costs less than a vectored write


class Connection(asyncio.Protocol):
    """Calls `on_response` with each status, then `on_free` when it can send; `on_lost` if it closes.

    Written by hand, since a library's CPU time for each request would limit the load before the server did.
    """

    def __init__(
        self, on_response: Callable[[int], None], on_free: Callable[[], None], on_lost: Callable[[], None]
    ) -> None:
        self._on_response, self._on_free, self._on_lost = on_response, on_free, on_lost
        self._parser = httptools.HttpResponseParser(self)
        self._keep = self._writing = self._responded = False
        self.body: list[bytes] = []  # of the last response, if it is sampled or is an error
        self.timing = b""  # the last response's Server-Timing header

    def send(self, parts: Sequence[Part], keep: bool) -> None:
        self._keep, self.body, self.timing = keep, [], b""
        self._transport.writelines(parts)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # With these limits, `resume_writing` is called exactly when the whole request has been sent.
        self._transport.set_write_buffer_limits(high=1, low=0)

    def connection_lost(self, _: Exception | None) -> None:
        self._on_lost()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        self._report_free()

    def pause_writing(self) -> None:
        self._writing = True

    def resume_writing(self) -> None:
        self._writing = False
        self._report_free()

    def _report_free(self) -> None:
        # An error response can arrive while the request's body is still being sent.
        if self._responded and not self._writing and not self._transport.is_closing():
            self._responded = False
            self._on_free()

    # The parser's callbacks.

    def on_header(self, name: bytes, value: bytes) -> None:
        if name == b"server-timing" or name == b"Server-Timing":
            self.timing = value

    def on_body(self, piece: bytes) -> None:
        if self._keep or self._parser.get_status_code() >= 300:
            self.body.append(piece)

    def on_message_complete(self) -> None:
        self._on_response(self._parser.get_status_code())
        self._responded = True
        if not self._parser.should_keep_alive():
            self.close()


class LoadClient:
    """Calls `on_ready` whenever it can send its next request.

    It advances in its script only after a 2xx, so that a decode step's position stays right.
    """

    def __init__(self, target: Target, script: Script, on_ready: Callable[["LoadClient"], None]) -> None:
        self._target, self._script, self._on_ready = target, script, on_ready
        self._parts = [(target.head(request), *request.body) for request in script]
        self._small = [request.size <= JOINED_BYTES for request in script]
        self._index = 0
        self._sampled = self._closed = False
        self._reconnecting: asyncio.Task[None] | None = None
        self.ready = False
        self.waiting = False  # for a response
        self.due = self._sent = 0.0  # when its latest request was scheduled, and when it was sent

    async def connect(self) -> None:
        host, port = self._target.address
        opening = asyncio.get_running_loop().create_connection(
            lambda: Connection(self._on_response, self._on_free, self._on_lost),
            host,
            port,
            ssl=self._target.secure or None,
        )
        _, self._connection = await asyncio.wait_for(opening, self._target.timeout)
        self.ready = True

    def send(self, recorder: Recorder, due: float | None = None) -> None:
        request, parts = self._script[self._index], self._parts[self._index]
        if self._small[self._index]:
            parts = (b"".join(parts),)
        self._recorder, self.ready, self.waiting = recorder, False, True
        self._sent = now = monotonic()
        self.due = now if due is None else due
        self._sampled = request.check is not None and recorder.wants_sample(now)
        self._connection.send(parts, self._sampled)

    @property
    def upkeep_is_next(self) -> bool:
        return self._script[self._index].upkeep

    def close(self) -> None:
        self._closed = True
        self._on_response(NO_RESPONSE)
        self._connection.close()
        if self._reconnecting:
            self._reconnecting.cancel()

    def _on_response(self, status: int) -> None:
        ended = monotonic()
        if not self.waiting:
            return
        self.waiting = False
        request, recorder, connection = self._script[self._index], self._recorder, self._connection
        good = 200 <= status < 300
        if not (good and request.upkeep):
            recorder.note(self.due, self._sent, ended, status, connection.timing)
        if self._sampled and request.check:
            recorder.sample(request.check, connection.body if good else None, self._sent)
        if good:
            self._index = (self._index + 1) % len(self._script)
        elif status != NO_RESPONSE:
            recorder.note_error(status, connection.body)

    def _on_free(self) -> None:
        self.ready = True
        self._on_ready(self)

    def _on_lost(self) -> None:
        self.ready = False
        self._on_response(NO_RESPONSE)
        if not self._closed:
            self._reconnecting = asyncio.create_task(self._reconnect())

    async def _reconnect(self) -> None:
        while True:
            try:
                await self.connect()
                return self._on_ready(self)
            except OSError:
                await asyncio.sleep(RECONNECT_SECONDS)
