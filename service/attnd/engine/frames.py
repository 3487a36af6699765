"""Small pickled messages on a stream between two of our processes."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any, cast

LENGTH_BYTES = 8
POSTED_AT_ONCE = 8  # with more, the reader would idle while they gather


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES, "little") + data


def take_messages(received: bytearray) -> list[Any]:
    """Removes the whole ones."""
    messages, start = [], 0
    while len(received) >= (
        end := (data := start + LENGTH_BYTES) + int.from_bytes(received[start:data], "little")
    ):
        messages.append(pickle.loads(received[data:end]))
        start = end
    del received[:start]
    return messages


class Channel(asyncio.Protocol):
    """The end of such a stream on an event loop."""

    def __init__(self, on_message: Callable[[Any], None], on_lost: Callable[[], None]) -> None:
        self._on_message, self._on_lost = on_message, on_lost
        self._received = bytearray()
        self._posted: list[object] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()

    def data_received(self, data: bytes) -> None:
        self._received += data
        for message in take_messages(self._received):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()

    def send(self, message: object) -> None:
        """If the other process has died the message is lost, and `on_lost` follows."""
        if not self._transport.is_closing():
            self._transport.write(frame(message))

    def post(self, item: object, may_wait: bool) -> None:
        """Sends it in a list. Those of one turn of the loop that may wait share a pickle and a write."""
        self._posted.append(item)
        if not may_wait or len(self._posted) == POSTED_AT_ONCE:
            self._flush()
        elif len(self._posted) == 1:
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if self._posted:
            posted, self._posted = self._posted, []
            self.send(posted)
