"""Child processes that share the arena, exchange small pickled messages and never outlive their parent."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import threading
from typing import Any

from attnd.engine.arena import Arena
from attnd.logs import configure_logging

_LENGTH_BYTES = 8


class Child:
    """The parent's handle on a child."""

    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process, self._reader, self._writer = process, reader, writer

    @classmethod
    async def start(cls, module: str, arena: Arena, *arguments: str) -> "Child":
        """Runs `module`, which must call `Parent()` first."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(arena.fd), *arguments],
                pass_fds=(theirs.fileno(), arena.fd),
                stdin=subprocess.PIPE,  # never written: its end tells the child that the parent is gone
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # Ctrl-C is for the parent, which first finishes the admitted requests
            )
        return cls(process, reader, writer)

    def send(self, message: object) -> None:
        """If the child has died the message is lost, and `receive` says so."""
        if not self._writer.is_closing():
            self._writer.write(_frame(message))

    async def receive(self) -> Any:
        """The next message. Raises EOFError once the child has died."""
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES), "little")
            return pickle.loads(await self._reader.readexactly(length))
        except ConnectionError as error:
            raise EOFError from error

    async def stop(self) -> int:
        """Returns the exit status, once the child can no longer touch the arena."""
        self.process.kill()
        self._writer.close()
        assert self.process.stdin is not None
        self.process.stdin.close()
        return await asyncio.to_thread(self.process.wait)


class Parent:
    """The child's handle on its parent."""

    def __init__(self) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        configure_logging()
        socket_fd, arena_fd, *self.arguments = sys.argv[1:]
        self.socket = socket.socket(fileno=int(socket_fd))
        self.socket.set_inheritable(False)  # a compiler that held it open would hide this process's death
        self.arena = Arena(int(arena_fd))
        os.set_inheritable(self.arena.fd, False)
        self._chunk = memoryview(bytearray(1 << 20))
        self._received = bytearray()
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Safe from any thread."""
        frame = _frame(message)
        try:
            with self._sending:
                self.socket.sendall(frame)
        except ConnectionError:
            os._exit(0)

    def receive(self) -> list[Any]:
        """Waits for bytes, and returns the messages that they complete: perhaps none."""
        try:
            count = self.socket.recv_into(self._chunk)
        except ConnectionError:
            count = 0
        if count == 0:
            os._exit(0)
        data = self._received
        data += self._chunk[:count]
        messages = []
        while len(data) >= (end := _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")):
            messages.append(pickle.loads(data[_LENGTH_BYTES:end]))
            del data[:end]
        return messages


def _frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
