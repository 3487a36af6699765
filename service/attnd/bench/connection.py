"""One kept-alive HTTP connection, with as little work a request as Python allows."""

import asyncio
from collections.abc import Callable, Sequence
from typing import cast

import httptools

from attnd.bench.target import Part


class Connection(asyncio.Protocol):
    """Calls `on_answer` with each status, then `on_free` once it can send again; `on_lost` when it ends."""

    def __init__(
        self, on_answer: Callable[[int], None], on_free: Callable[[], None], on_lost: Callable[[], None]
    ) -> None:
        self._on_answer, self._on_free, self._on_lost = on_answer, on_free, on_lost
        self._parser = httptools.HttpResponseParser(self)
        self._keep = self._writing = self._answered = False
        self.body: list[bytes] = []  # of the last answer, if it was to be kept or is an error
        self.timing = b""  # its Server-Timing

    def send(self, parts: Sequence[Part], keep: bool) -> None:
        self._keep, self.body, self.timing = keep, [], b""
        self._transport.writelines(parts)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # uvloop then writes at once, and `resume_writing` means that all has gone.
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
        # A refusal can come while the body is still on its way.
        if self._answered and not self._writing and not self._transport.is_closing():
            self._answered = False
            self._on_free()

    # The parser's callbacks.

    def on_header(self, name: bytes, value: bytes) -> None:
        if name == b"server-timing" or name == b"Server-Timing":
            self.timing = value

    def on_body(self, piece: bytes) -> None:
        if self._keep or self._parser.get_status_code() >= 300:
            self.body.append(piece)

    def on_message_complete(self) -> None:
        self._on_answer(self._parser.get_status_code())
        self._answered = True
        if not self._parser.should_keep_alive():
            self.close()
