"""uvicorn's HTTP/1.1, mended where a request would not reach the middleware whole, or would never end."""

import asyncio
import contextlib
import fcntl
import sys
import termios
from collections.abc import Callable, Sized
from typing import Any, cast

import httptools
from fastapi import Response
from starlette.types import Scope
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from attnd.api.http.connection import SCOPE_KEY, Connection
from attnd.api.http.slow_clients import StallPolicy, StallTracker
from attnd.errors import ServiceError, too_large, unreadable

MAX_HEAD_BYTES = 1 << 20
READ_BYTES = 256 << 10  # at a time: the loop reads up to 32 times before it looks at other sockets
_DISCARDED = memoryview(bytearray(READ_BYTES))

Refuse = Callable[[ServiceError, Scope | None], Response]  # the response to a request that never completed


class PipelineFlowControl(FlowControl):
    """Stops reading from a client that pipelines: uvicorn would read thousands more after each response."""

    def __init__(self, transport: asyncio.Transport, waiting: Sized) -> None:
        super().__init__(transport)
        self._waiting = waiting

    def resume_reading(self) -> None:
        if self.read_paused and len(self._waiting) <= 1:
            super().resume_reading()


class CorkedTransport:
    """Stands in for a response's transport, so that its head and a small body leave in one system call.

    uvicorn writes them apart, and each write costs a worker about a tenth of a decode step.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._is_corked, self._head = False, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def cork(self) -> None:
        """Holds the next write back until the one after, which must follow at once."""
        self._is_corked = True

    def write(self, data: bytes) -> None:
        if self._is_corked:
            self._is_corked, self._head = False, data
        else:
            self._transport.write(self._head + data if self._head else data)
            self._head = b""


class DirectBodyReader(asyncio.BufferedProtocol):
    """Reads a large body from the socket straight into the arena. The HTTP parser would copy it five times.

    It stands in for the transport's protocol until `room` is full. `count` is told the size of each read.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        room: memoryview,
        count: Callable[[int], None],
        finish: Callable[[], None],
    ) -> None:
        self._transport, self._room, self._count, self._finish = transport, room, count, finish
        self._left = len(room)
        self._http = cast(asyncio.Protocol, transport.get_protocol())
        self._switch_to(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room[:READ_BYTES] if self._room else _DISCARDED[: self._left]

    def buffer_updated(self, nbytes: int) -> None:
        self._room, self._left = self._room[nbytes:], self._left - nbytes
        self._count(nbytes)
        if not self._left:
            self._switch_to(self._http)
            self._finish()

    def discard_rest(self) -> None:
        self._room = self._room[:0]

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def _switch_to(self, protocol: asyncio.BaseProtocol) -> None:
        self._transport.pause_reading()  # the way of reading is chosen when reading starts
        self._transport.set_protocol(protocol)
        self._transport.resume_reading()


class HttpProtocol(HttpToolsProtocol):
    """Declines an offer to upgrade, answers broken HTTP in the error format, and cuts off stalled clients.

    Java's HttpClient and `curl --http2` offer HTTP/2 beside their body. The parser takes every offer as
    accepted and skips the body, so such a request is parsed again without the offer.
    """

    def __init__(
        self, config: Config, state: ServerState, refuse: Refuse, on_closed: Callable[[], None]
    ) -> None:
        super().__init__(config, state, {})
        self._response_for, self._on_closed, self._stall = refuse, on_closed, StallTracker()
        self._is_receiving = True  # a request has begun, or the first is yet to
        self._unparsed = 0  # bytes since the last that were part of a body
        self._received = self._moved = 0  # bytes received; and received plus sent, at the last sweep
        self._serving: RequestResponseCycle | None = None  # uvicorn's `cycle` is the last of a pipeline

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = PipelineFlowControl(transport, self.pipeline)
        self._corked = CorkedTransport(transport)
        self._connection = Connection(self.flow.resume_reading, self._read_rest_into, self._corked.cork)

    def connection_lost(self, exc: Exception | None) -> None:
        self.cycle = self._serving or self.cycle
        super().connection_lost(exc)
        self._connection.lose()
        self._on_closed()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._received += len(data)
        self._unparsed += len(data)
        while True:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse_as_invalid("this server is no proxy")
                data = self._head_without_offer() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserCallbackError:
                return self._refuse_as_invalid("invalid url")
            except httptools.HttpParserError as error:
                return self._refuse_as_invalid(str(error).lower()[:80])
        if self._unparsed > MAX_HEAD_BYTES:
            self._refuse(too_large(f"the request's line and headers have over {MAX_HEAD_BYTES} bytes"))
        return None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        # uvicorn cannot split a URL past 64 KiB. The middleware can say what to do about one.
        self.url, _, query = self.url.partition(b"?")
        super().on_headers_complete()
        self.cycle.transport = cast(asyncio.Transport, self._corked)
        if not self.pipeline:
            self._serving = self.cycle
        self.scope["query_string"] = query
        self.scope[SCOPE_KEY] = self._connection  # type: ignore[literal-required]

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._is_receiving, self._unparsed = False, 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._serving = self.pipeline[-1][0] if self.pipeline else None
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()  # uvicorn also starts a keep-alive timer, which we leave to `sweep`

    def sweep(self, policy: StallPolicy) -> None:
        """Cuts the client off if it has stalled. Call it every SWEEP_SECONDS."""
        connection, serving, unsent = self._connection, self._serving, self._count_unsent()
        before, self._moved = self._moved, self._received + connection.written - unsent
        awaits_client = (serving.more_body if serving else self._is_receiving) and not self.flow.read_paused
        if not (unsent or awaits_client):
            self._stall.clear()
            if not (serving or self.timeout_keep_alive_task):  # it is idle
                self.timeout_keep_alive_task = self.loop.call_later(
                    self.timeout_keep_alive, self.timeout_keep_alive_handler
                )
            return
        held = connection.lease.bytes if connection.lease else 0
        policy = policy._replace(is_under_pressure=policy.is_under_pressure and bool(held))
        if self._stall.is_too_slow(max(self._moved - before, 0), held, policy):
            if serving and not serving.response_started and not unsent:
                self._refuse(unreadable("the body stalled, or came too slowly: send it again"))
            else:
                self.transport.abort()

    def _count_unsent(self) -> int:
        """Counts the kernel's send buffer too, which drains for megabytes before it takes more."""
        if unsent := self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError):
                number = self.transport.get_extra_info("socket").fileno()
                unsent += int.from_bytes(fcntl.ioctl(number, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return unsent

    def _read_rest_into(self, scope: Scope, room: memoryview) -> bool:
        cycle = self.cycle
        if cycle.scope is not scope or cycle.body or not cycle.more_body or self.transport.is_closing():
            return False

        def count(size: int) -> None:
            self._received += size

        def finish() -> None:
            self.on_message_complete()
            self.parser = httptools.HttpRequestParser(self)  # the old one still waits for the body

        self._connection.discard_rest = DirectBodyReader(self.transport, room, count, finish).discard_rest
        self.flow.read_paused = False
        return True

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (self.parser.get_method(), self.url, version, headers)

    def _refuse_as_invalid(self, cause: str) -> None:
        advice = "send plain HTTP/1.1, with the URL percent-encoded"
        self._refuse(unreadable(f"the request is not valid HTTP ({cause}): {advice}"))

    def _refuse(self, error: ServiceError) -> None:
        if self._serving and self._serving.response_started:
            return self.transport.abort()  # the refusal would pass for part of that response
        scope = cast(Scope, self._serving.scope) if self._serving and self._serving.more_body else None
        response = self._response_for(error, scope)
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        status = STATUS_LINE[response.status_code]
        self.transport.write(b"%b%bconnection: close\r\n\r\n%b" % (status, headers, bytes(response.body)))
        return self.transport.close()
