"""HTTP/1.1 on one non-blocking socket, with tensors sent from and received into their own memory.

Written by hand because a decode step is short: a call costs 435 µs of CPU here, and 1,446 µs with httpx.
"""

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

from attnd.client.errors import AttndError, BadAnswer, ConnectionFailed, TimedOut
from attnd.client.io_drivers import READ, WRITE, Blocking, IoCall, Ready
from attnd.client.response import HttpResponse

Part = bytes | memoryview

CONNECT_SECONDS = 10.0  # the longest wait for each address that a host name resolves to
PIECE_BYTES = 1 << 20  # chunk size of a streamed file, and the most that TLS handles between two waits
_FIRST_BYTES = 64 << 10  # the first read: it goes through the HTTP parser, so it is copied
_FRAMING_HEADERS = b"content-length", b"transfer-encoding"
_RECORD_BYTES = 16 << 10  # one TLS record


class Address(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Connection:
    """One socket. Its owner must close it after any exception, or a response without keep-alive."""

    def __init__(self, address: Address, timeout: float | None) -> None:
        self._address, self._timeout = address, timeout
        self._socket: socket.socket | None = None
        self._fd = -1
        self._incoming = select.poll()
        self.response = HttpResponse()
        self.idle_since = 0.0

    def open(self) -> IoCall[None]:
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
                yield from self._handshake(tls)
        except AttndError:
            raise
        except OSError as error:
            raise ConnectionFailed(f"could not connect to {self._address}: {error}") from error

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def is_reusable(self) -> bool:
        """Whether an idle connection is reusable. If it is readable, the peer closed it or sent a 408."""
        return not self._incoming.poll(0)

    def begin(self) -> None:
        self._parser = _Parser(self.response)
        self._has_sent_all = True

    def send(self, parts: Sequence[Part]) -> IoCall[bool]:
        """Returns False if it stopped early, because the server has responded or has stopped reading."""
        left = list(parts)
        while True:
            try:
                sent = self._write(left)
            except OSError:  # an error response may still be waiting to be read
                break
            if sent == sum(map(len, left)):
                return True
            while sent >= len(left[0]):
                sent -= len(left.pop(0))
            left[0] = memoryview(left[0])[sent:]
            if (yield from self._wait(READ | WRITE)) != WRITE and self.has_responded():
                break
        self._has_sent_all = False
        return False

    def has_responded(self) -> bool:
        """Parses what has arrived, without waiting. A readable socket may hold only TLS messages."""
        self._feed(_FIRST_BYTES)
        self._has_sent_all = self._has_sent_all and not self.response.has_headers
        return self.response.has_headers

    def receive(self, sink: Callable[[bytes], object] | None = None) -> IoCall[HttpResponse]:
        """If `sink` is given, the body of a 200 is streamed to it in chunks instead of being kept."""
        response = self.response
        while not response.has_headers:
            yield from self._readable()
            self._feed(_FIRST_BYTES)
        if response.status != 200:
            sink = None
        if not (response.is_complete or sink) and (length := response.header(b"content-length")):
            yield from self._receive_in_place(int(length))
        else:
            while True:
                while sink and response.chunks:
                    yield Blocking(partial(sink, response.chunks.pop(0)))
                if response.is_complete:
                    break
                yield from self._readable()
                self._feed(PIECE_BYTES)
            response.body = memoryview(bytearray().join(response.chunks))
        response.keeps_alive &= self._has_sent_all
        response.chunks.clear()
        self.response = HttpResponse()  # or an idle connection would keep the body alive
        self._parser.end()
        return response

    def _receive_in_place(self, size: int) -> IoCall[None]:
        body, first = np.empty(size, np.uint8).data, b"".join(self.response.chunks)
        body[: len(first)], at = first, len(first)
        if at < size:  # a small body follows its headers at once, so try a read before polling
            at += self._read_into(body[at:])
        while at < size:
            yield from self._readable()
            at += self._read_into(body[at:])
        self.response.body = body

    def _connect(self, family: int, target: tuple[str, int]) -> IoCall[None]:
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

    def _handshake(self, tls: ssl.SSLContext) -> IoCall[None]:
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

    def _wait(self, events: int) -> IoCall[int]:
        happened: int = yield Ready(self._fd, events, self._timeout)
        if not happened:
            raise TimedOut(f"{self._address} was silent for {self._timeout:g} s, the client's timeout")
        return happened

    def _readable(self) -> IoCall[None]:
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

    def _read_into(self, buffer: memoryview) -> int:
        assert self._socket
        try:
            if count := self._socket.recv_into(buffer):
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
        response = self.response
        if data:
            response.has_begun = True
            self._parser.feed(data, self._address)
        elif response.has_headers and not any(map(response.header, _FRAMING_HEADERS)):
            response.is_complete = True  # a body with no framing ends when the connection closes
        else:
            raise self._lost()

    def _lost(self, cause: OSError | None = None) -> ConnectionFailed:
        when = "in the middle of its answer" if self.response.has_begun else "before it answered"
        return ConnectionFailed(
            f"{self._address} closed the connection {when}" + (f": {cause}" if cause else "")
        )


class _Parser:
    def __init__(self, response: HttpResponse) -> None:
        self.response = response
        self.on_header, self.on_body = response.headers.__setitem__, response.chunks.append
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes, address: Address) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BadAnswer(f"{address} answered {data[:40]!r}, which is not HTTP: check the URL") from None

    def end(self) -> None:
        """Breaks the reference cycle with httptools, which would keep the body until the next GC pass."""
        del self._parser, self.response

    def on_headers_complete(self) -> None:
        response = self.response
        response.status = self._parser.get_status_code()
        response.keeps_alive = self._parser.should_keep_alive()
        response.has_headers = response.status >= 200  # a 1xx is followed by the final response

    def on_message_complete(self) -> None:
        self.response.is_complete = self.response.has_headers
