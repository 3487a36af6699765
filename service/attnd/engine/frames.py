"""Small pickled messages on a stream between two of our processes."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any, cast

LENGTH_BYTES = 8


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

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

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
