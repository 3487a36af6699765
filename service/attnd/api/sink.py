"""Reads a large body from the socket straight into the arena. Through the parser, it is copied five times."""

import asyncio
from collections.abc import Callable
from typing import cast

READ_BYTES = 256 << 10  # at a time: the loop reads up to 32 times before it looks at other sockets


class Sink(asyncio.BufferedProtocol):
    """Stands in for the transport's protocol until `room` is full. `count` is told of each read."""

    def __init__(
        self,
        transport: asyncio.Transport,
        room: memoryview,
        count: Callable[[int], None],
        finish: Callable[[], None],
    ) -> None:
        self._transport, self._room, self._count, self._finish = transport, room, count, finish
        self._usual = cast(asyncio.Protocol, transport.get_protocol())
        self._switch_to(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room[:READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._room = self._room[nbytes:]
        self._count(nbytes)
        if not self._room:
            self._switch_to(self._usual)
            self._finish()

    def connection_lost(self, exc: Exception | None) -> None:
        self._usual.connection_lost(exc)

    def pause_writing(self) -> None:
        self._usual.pause_writing()

    def resume_writing(self) -> None:
        self._usual.resume_writing()

    def _switch_to(self, protocol: asyncio.BaseProtocol) -> None:
        self._transport.pause_reading()  # the way of reading is chosen when reading starts
        self._transport.set_protocol(protocol)
        self._transport.resume_reading()
