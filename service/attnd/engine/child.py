"""Child processes that share the arena, exchange small pickled messages and never outlive their parent."""

import asyncio
import contextlib
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

from attnd.engine.arena import Arena
from attnd.engine.frames import LENGTH_BYTES, frame, take_messages
from attnd.logs import configure_logging

_PR_SET_PDEATHSIG = 1


class Child:
    """The parent's handle on a child."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        handoff: socket.socket,
        their_handoff: socket.socket,
    ) -> None:
        self.process, self._reader, self._writer = process, reader, writer
        self._handoff, self._their_handoff = handoff, their_handoff
        handoff.setblocking(False)

    @classmethod
    async def start(cls, module: str, arena: Arena, *arguments: str) -> "Child":
        """Runs `module`, which must call `Parent()` first."""
        ours, theirs = socket.socketpair()
        handoff, their_handoff = socket.socketpair()
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if module.startswith("attnd.api"):
            # NumPy would start a thread for each core, and they multiply nothing.
            variables["OPENBLAS_NUM_THREADS"] = "1"
        with theirs:
            descriptors = theirs.fileno(), their_handoff.fileno(), arena.fd
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors), *arguments],
                pass_fds=descriptors,
                stdin=subprocess.PIPE,  # never written: its end tells the child that the parent is gone
                env=os.environ | variables,
                process_group=0,  # Ctrl-C is for the parent, which first finishes the admitted requests
            )
        return cls(process, reader, writer, handoff, their_handoff)

    def send(self, message: object) -> None:
        """If the child has died the message is lost, and `receive` says so."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def hand(self, tag: int, given: socket.socket) -> bool:
        """Gives the child a copy of a socket; unless it has left too many untaken."""
        try:
            return socket.send_fds(self._handoff, [bytes([tag])], [given.fileno()]) == 1
        except OSError:
            return False

    def take_back(self) -> list[tuple[int, socket.socket]]:
        """The sockets that a dead child had been handed and had not taken, with their tags."""
        self._their_handoff.setblocking(False)
        untaken = []
        with contextlib.suppress(OSError):
            while True:
                untaken.append(_take_socket(self._their_handoff))
        return untaken

    async def receive(self) -> Any:
        """The next message. Raises EOFError once the child has died."""
        try:
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES), "little")
            return pickle.loads(await self._reader.readexactly(length))
        except ConnectionError as error:
            raise EOFError from error

    async def stop(self) -> int:
        """Returns the exit status, once the child can no longer touch the arena."""
        self.process.kill()
        self._writer.close()
        self._handoff.close()
        self._their_handoff.close()
        assert self.process.stdin is not None
        self.process.stdin.close()
        return await asyncio.to_thread(self.process.wait)


class Parent:
    """The child's handle on its parent."""

    def __init__(self) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        if sys.platform == "linux":  # that thread needs the GIL, which a hung call may never give up
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        # systemd signals every process of a service, and the parent needs these to finish its requests.
        signal.signal(signal.SIGTERM, lambda *_: None)
        configure_logging()
        socket_fd, handoff_fd, arena_fd, *self.arguments = sys.argv[1:]
        self.socket = socket.socket(fileno=int(socket_fd))
        self.socket.set_inheritable(False)  # a compiler that held it open would hide this process's death
        self.handoff = socket.socket(fileno=int(handoff_fd))
        self.handoff.set_inheritable(False)
        self.arena = Arena(int(arena_fd))
        os.set_inheritable(self.arena.fd, False)
        self._chunk = memoryview(bytearray(1 << 20))
        self._received = bytearray()
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Safe from any thread."""
        data = frame(message)
        try:
            with self._sending:
                self.socket.sendall(data)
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
        self._received += self._chunk[:count]
        return take_messages(self._received)

    def take_socket(self) -> tuple[int, socket.socket]:
        """One that `Child.hand` sent, with its tag. Call it when `handoff` is readable."""
        try:
            return _take_socket(self.handoff)
        except EOFError:
            os._exit(0)


def _take_socket(handoff: socket.socket) -> tuple[int, socket.socket]:
    tag, descriptors, _, _ = socket.recv_fds(handoff, 1, 1)
    if not tag:
        raise EOFError
    if not descriptors:
        raise OSError("this process has too many open files")
    os.set_inheritable(descriptors[0], False)
    return tag[0], socket.socket(fileno=descriptors[0])


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
