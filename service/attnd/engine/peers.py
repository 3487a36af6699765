"""The engine's end of its link to an HTTP worker, or to the supervisor."""

import socket
from typing import Any

from attnd.engine.frames import frame, take_messages


class Peer:
    """It never blocks: a worker that stands still must not stop the engine."""

    _chunk = memoryview(bytearray(1 << 20))

    def __init__(self, seat: int, link: socket.socket) -> None:
        link.setblocking(False)
        self.seat, self.socket, self.is_gone = seat, link, False
        self.unsent, self._received = bytearray(), bytearray()

    def send(self, message: object) -> None:
        if not self.is_gone:
            self.unsent += frame(message)
            self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` will find that too
            self.unsent.clear()

    def receive(self) -> list[Any]:
        try:
            count = self.socket.recv_into(self._chunk)
        except BlockingIOError:
            return []
        except ConnectionError:
            count = 0
        self.is_gone = not count
        self._received += self._chunk[:count]
        return take_messages(self._received)
