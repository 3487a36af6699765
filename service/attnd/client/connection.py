"""HTTP/1.1 on one non-blocking socket. Tensors go out from, and come into, the memory where they stay."""

import errno
import os
import select
import socket
import ssl
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import httptools
import numpy as np

from attnd.client.answer import Answer
from attnd.client.errors import AttndError, BadAnswer, ConnectionFailed, TimedOut
from attnd.client.waits import READ, WRITE, Blocking, Ready, Steps

Part = bytes | memoryview

CONNECT_SECONDS = 10.0  # for each of a name's addresses, at most
PIECE_BYTES = 1 << 20  # of a stream; also what TLS encrypts, or decrypts, between two waits
_FIRST_BYTES = 64 << 10  # pass through the parser, and so are copied
_RECORD_BYTES = 16 << 10  # of TLS


class Address(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Connection:
    """After any exception, or an answer that does not keep it alive, it must be closed."""

    def __init__(self, address: Address, timeout: float | None) -> None:
        self._address, self._timeout = address, timeout
        self._socket: socket.socket | None = None
        self._fd = -1
        self._incoming = select.poll()
        self.answer = Answer()
        self.idle_since = 0.0

    def open(self) -> Steps[None]:
        host, port, tls = self._address
        try:
            found = yield Blocking(partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM))
            for left, (family, _, _, _, target) in zip(range(len(found), 0, -1), found, strict=True):
                try:
                    yield from self._connect(family, target)
                    break
                except OSError:
                    self.close()
                    if left == 1:
                        raise
            self._incoming.register(self._fd, READ)
            if tls:
                yield from self._shake_hands(tls)
        except AttndError:
            raise
        except OSError as error:
            raise ConnectionFailed(f"could not connect to {self._address}: {error}") from error

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def is_quiet(self) -> bool:
        """An idle connection that has something to read has been closed, or has had a proxy's 408."""
        return not self._incoming.poll(0)

    def begin(self) -> None:
        self._parser = _Parser(self.answer)
        self._has_sent_all = True

    def send(self, parts: Sequence[Part]) -> Steps[bool]:
        """Returns False if it stopped short, since the server has answered or will read no more."""
        left = list(parts)
        while True:
            try:
                sent = self._write(left)
            except OSError:  # a refusal may still be there to read
                break
            if sent == sum(map(len, left)):
                return True
            while sent >= len(left[0]):
                sent -= len(left.pop(0))
            left[0] = memoryview(left[0])[sent:]
            if (yield from self._wait(READ | WRITE)) != WRITE and self.has_answered():
                break
        self._has_sent_all = False
        return False

    def has_answered(self) -> bool:
        """Takes in what has come, without waiting. TLS's own messages are no answer."""
        self._feed(_FIRST_BYTES)
        self._has_sent_all = self._has_sent_all and not self.answer.has_head
        return self.answer.has_head

    def receive(self, sink: Callable[[bytes], object] | None = None) -> Steps[Answer]:
        """`sink` takes the body of a 200, a piece at a time."""
        answer = self.answer
        while not answer.has_head:
            yield from self._readable()
            self._feed(_FIRST_BYTES)
        if answer.status != 200:
            sink = None
        if not (answer.is_whole or sink) and (length := answer.header(b"content-length")):
            yield from self._receive_in_place(int(length))
        else:
            while True:
                while sink and answer.pieces:
                    yield Blocking(partial(sink, answer.pieces.pop(0)))
                if answer.is_whole:
                    break
                yield from self._readable()
                self._feed(PIECE_BYTES)
            answer.body = memoryview(bytearray().join(answer.pieces))
        answer.keeps_alive &= self._has_sent_all
        answer.pieces.clear()
        self.answer = Answer()  # or an idle connection would hold the body
        self._parser.end()
        return answer

    def _receive_in_place(self, size: int) -> Steps[None]:
        body, first = np.empty(size, np.uint8).data, b"".join(self.answer.pieces)
        body[: len(first)], at = first, len(first)
        if at < size:  # a small body is right behind its headers, and a wait costs more than a try
            at += self._read_into(body[at:])
        while at < size:
            yield from self._readable()
            at += self._read_into(body[at:])
        self.answer.body = body

    def _connect(self, family: int, target: tuple[str, int]) -> Steps[None]:
        self._socket = plain = socket.socket(family, socket.SOCK_STREAM)
        self._fd = plain.fileno()
        plain.setblocking(False)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if (number := plain.connect_ex(target)) == errno.EINPROGRESS:
            seconds = min(self._timeout or CONNECT_SECONDS, CONNECT_SECONDS)
            if not (yield Ready(self._fd, WRITE, seconds)):
                raise TimedOut(f"could not connect to {self._address} in {seconds:g} s")
            number = plain.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if number:
            raise OSError(number, os.strerror(number))

    def _shake_hands(self, tls: ssl.SSLContext) -> Steps[None]:
        assert self._socket
        self._socket = secure = tls.wrap_socket(
            self._socket, server_hostname=self._address.host, do_handshake_on_connect=False
        )
        while True:
            try:
                return secure.do_handshake()
            except ssl.SSLWantReadError:
                events = READ
            except ssl.SSLWantWriteError:
                events = WRITE
            yield from self._wait(events)

    def _wait(self, events: int) -> Steps[int]:
        happened: int = yield Ready(self._fd, events, self._timeout)
        if not happened:
            raise TimedOut(f"{self._address} was silent for {self._timeout:g} s, the client's timeout")
        return happened

    def _readable(self) -> Steps[None]:
        if not (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
            yield from self._wait(READ)

    def _write(self, parts: list[Part]) -> int:
        assert self._socket
        sent = 0
        try:
            if not self._address.tls:
                return self._socket.sendmsg(parts)
            # A write that has to wait is repeated with the same bytes, as TLS requires.
            if sum(map(len, parts)) <= _RECORD_BYTES:
                return self._socket.send(b"".join(parts))
            for part in parts:
                sent += (count := self._socket.send(memoryview(part)[:PIECE_BYTES]))
                if count < len(part):
                    break
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        return sent

    def _read_into(self, room: memoryview) -> int:
        assert self._socket
        try:
            if count := self._socket.recv_into(room):
                return count
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return 0
        except OSError as error:
            raise self._lost(error) from error
        raise self._lost()

    def _feed(self, size: int) -> None:
        assert self._socket
        try:
            data = self._socket.recv(size)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return
        except OSError as error:
            raise self._lost(error) from error
        answer = self.answer
        if data:
            answer.has_begun = True
            self._parser.feed(data, self._address)
        elif answer.has_head and not any(map(answer.header, (b"content-length", b"transfer-encoding"))):
            answer.is_whole = True  # such a body ends with the connection
        else:
            raise self._lost()

    def _lost(self, cause: OSError | None = None) -> ConnectionFailed:
        when = "in the middle of its answer" if self.answer.has_begun else "before it answered"
        return ConnectionFailed(
            f"{self._address} closed the connection {when}" + (f": {cause}" if cause else "")
        )


class _Parser:
    def __init__(self, answer: Answer) -> None:
        self.answer = answer
        self.on_header, self.on_body = answer.headers.__setitem__, answer.pieces.append
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes, address: Address) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BadAnswer(f"{address} answered {data[:40]!r}, which is not HTTP: check the URL") from None

    def end(self) -> None:
        """It and httptools refer to each other, so the body would stay until cycles are collected."""
        del self._parser, self.answer

    def on_headers_complete(self) -> None:
        answer = self.answer
        answer.status, answer.keeps_alive = self._parser.get_status_code(), self._parser.should_keep_alive()
        answer.has_head = answer.status >= 200  # a 1xx is followed by the answer itself

    def on_message_complete(self) -> None:
        self.answer.is_whole = self.answer.has_head
