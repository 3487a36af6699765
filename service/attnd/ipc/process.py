"""Child processes that share the arena, exchange pickled messages and never outlive their parent."""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from attnd.ipc.arena import Arena
from attnd.ipc.channel import Channel, FrameReader, frame
from attnd.logs import configure_logging

_PR_SET_PDEATHSIG = 1


class ChildProcess:
    """The parent's handle on a child. Messages use one socket, and sockets are handed over on another."""

    def __init__(
        self, module: str, arena: Arena, arguments: Sequence[str], variables: dict[str, str]
    ) -> None:
        self._link, theirs = socket.socketpair()
        self._handoff, self._their_handoff = socket.socketpair()
        self._handoff.setblocking(False)
        self._messages: asyncio.Queue[Any] = asyncio.Queue()
        self._channel = Channel(self._messages.put_nowait, lambda: self._messages.put_nowait(EOFError))
        with theirs:
            descriptors = theirs.fileno(), self._their_handoff.fileno(), arena.fd
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors), *arguments],
                pass_fds=descriptors,
                stdin=subprocess.PIPE,  # never written: its end tells the child that the parent is gone
                env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # Ctrl-C is for the parent, which first finishes the admitted requests
            )

    @classmethod
    async def start(
        cls, module: str, arena: Arena, *arguments: str, computes: bool = False
    ) -> "ChildProcess":
        """Runs `module`, which must make a `ParentLink` first. Only one that `computes` gets BLAS threads."""
        child = cls(module, arena, arguments, {} if computes else {"OPENBLAS_NUM_THREADS": "1"})
        await child._channel.open(child._link)
        return child

    def send(self, message: object) -> None:
        """If the child has died the message is lost, and `receive` says so."""
        self._channel.send(message)

    def send_socket(self, tag: int, given: socket.socket) -> bool:
        """Hands the child a copy of a socket. Returns False if it has left too many waiting."""
        try:
            return socket.send_fds(self._handoff, [bytes([tag])], [given.fileno()]) == 1
        except OSError:
            return False

    def take_back_sockets(self) -> list[tuple[int, socket.socket]]:
        """The sockets that a dead child was handed and never received, with their tags."""
        self._their_handoff.setblocking(False)
        waiting = []
        with contextlib.suppress(OSError):
            while True:
                waiting.append(_receive_socket(self._their_handoff))
        return waiting

    async def receive(self) -> Any:
        """The next message. Raises EOFError once the child has died."""
        if (message := await self._messages.get()) is EOFError:
            raise EOFError
        return message

    async def stop(self) -> int:
        """Returns the exit status, once the child can no longer touch the arena."""
        self.process.kill()
        assert self.process.stdin is not None
        for end in self._channel.transport, self._handoff, self._their_handoff, self.process.stdin:
            end.close()
        return await asyncio.to_thread(self.process.wait)


class ParentLink:
    """The child's handle on its parent."""

    def __init__(self) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        if sys.platform == "linux":  # that thread needs the GIL, which a hung call may never give up
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        # systemd signals every process of a service, and the parent needs these to finish its requests.
        for number in signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda *_: None)
        configure_logging()
        socket_fd, handoff_fd, arena_fd, *self.arguments = sys.argv[1:]
        self.socket = socket.socket(fileno=int(socket_fd))
        self.socket.set_inheritable(False)  # a compiler that held it open would hide this process's death
        self.handoff = socket.socket(fileno=int(handoff_fd))
        self.handoff.set_inheritable(False)
        self.arena = Arena(int(arena_fd))
        os.set_inheritable(self.arena.fd, False)
        self._reader, self._sending = FrameReader(), threading.Lock()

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
            return self._reader.read(self.socket)
        except EOFError:
            os._exit(0)

    def receive_socket(self) -> tuple[int, socket.socket]:
        """A socket from `ChildProcess.send_socket`, with its tag. Call it when `handoff` is readable."""
        try:
            return _receive_socket(self.handoff)
        except EOFError:
            os._exit(0)


def _receive_socket(handoff: socket.socket) -> tuple[int, socket.socket]:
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
