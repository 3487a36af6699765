"""Pickled messages on a socket between two of our processes, each after its length."""

import asyncio
import contextlib
import pickle
import socket
from collections.abc import Callable
from typing import Any

_LENGTH_BYTES = 8
MAX_BATCHED = 8  # messages in one write; with more, the engine would idle while they gather


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


class FrameReader:
    _scratch = memoryview(bytearray(1 << 20))  # shared, since each process reads its sockets on one thread

    def __init__(self) -> None:
        self._received = bytearray()

    @property
    def has_partial_message(self) -> bool:
        return bool(self._received)

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """Returns the messages that these bytes complete: perhaps none."""
        messages: list[Any] = []
        received, start = self._received, 0
        received += data
        while True:
            body = start + _LENGTH_BYTES
            if len(received) < (end := body + int.from_bytes(received[start:body], "little")):
                del received[:start]
                return messages
            messages.append(pickle.loads(received[body:end]))
            start = end

    def read(self, source: socket.socket) -> list[Any]:
        """Reads the socket once. Raises EOFError if the other process has gone."""
        with contextlib.suppress(ConnectionError):
            if count := source.recv_into(self._scratch):
                return self.feed(self._scratch[:count])
        raise EOFError


class Channel(asyncio.Protocol):
    """One end of such a socket, on an event loop."""

    def __init__(self, on_message: Callable[[Any], None], on_lost: Callable[[], None]) -> None:
        self._on_message, self._on_lost, self._reader = on_message, on_lost, FrameReader()
        self._batch: list[object] = []

    async def open(self, link: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self.transport, _ = await self._loop.create_unix_connection(lambda: self, sock=link)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()

    def send(self, message: object) -> None:
        """If the other process has died the message is lost, and `on_lost` follows."""
        if not self.transport.is_closing():
            self.transport.write(frame(message))

    def send_batched(self, message: object, may_wait: bool) -> None:
        """Sends it in a list. Messages that may wait for the event loop's next pass share one write."""
        self._batch.append(message)
        if not may_wait or len(self._batch) == MAX_BATCHED:
            self._flush()
        elif len(self._batch) == 1:
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if self._batch:
            batch, self._batch = self._batch, []
            self.send(batch)


class WorkerConnection:
    """The engine's end of its socket to a worker. It never blocks, so a hung worker cannot stop it."""

    def __init__(self, slot: int, link: socket.socket) -> None:
        link.setblocking(False)
        self.slot, self.socket, self.is_gone = slot, link, False
        self.unsent, self._reader = bytearray(), FrameReader()

    def send(self, message: object) -> None:
        if not self.is_gone:
            self.unsent += frame(message)
            self.flush()

    @property
    def is_midway(self) -> bool:
        """Whether a message has only partly crossed the socket, either way."""
        return not self.is_gone and (bool(self.unsent) or self._reader.has_partial_message)

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` will find that too
            self.unsent.clear()

    def receive(self) -> list[Any]:
        try:
            return self._reader.read(self.socket)
        except EOFError:
            self.is_gone = True
        except BlockingIOError:
            pass
        return []
