"""Kept-alive connections to one URL, and retries."""

import os
import random
import re
import ssl
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from attnd import __version__
from attnd.client.answer import Answer
from attnd.client.connection import Address, Connection, Part
from attnd.client.errors import AttndError, ConnectionFailed, InvalidRequest, Overloaded, Unavailable
from attnd.client.streams import Sink, Source
from attnd.client.waits import Blocking, Sleep, Steps

IDLE_SECONDS = 30.0  # less than the server, proxies and address translators keep a connection
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.1, 5.0
MAX_RETRY_AFTER_SECONDS = 60.0  # past it, the caller is told at once

_NAME, _VALUE = re.compile(r"[A-Za-z0-9_.-]+"), re.compile(r"[\t -~]*")
_OWN_HEADERS = (
    "content-length",
    "transfer-encoding",
    "content-type",
    "accept",
    "x-attnd-replica",
    "x-request-id",
)
_jitter = random.SystemRandom()  # the caller's seeded numbers are left alone


class Request(NamedTuple):
    """Any of them may be sent twice."""

    method: str
    path: str
    body: Sequence[Part] | Source = ()
    replica: str | None = None
    headers: str = ""  # whole lines
    sink: Sink | None = None


class Transport:
    """It takes no lock, so threads, finalizers and forked processes may all use it."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        timeout: float | None,
        retries: int,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._address, host, self._prefix = _split(url, tls)
        self._timeout, self._retries = timeout, retries
        lines = {"host": host, "user-agent": f"attnd/{__version__}"}
        for name, value in headers.items():
            if name.lower() in _OWN_HEADERS:
                raise InvalidRequest(f"headers has {name}, but the client sets that itself: drop it")
            lines[name.lower()] = value
        self._headers = "".join(_line(name, value) for name, value in lines.items())
        self._idle: deque[Connection] = deque()  # the latest last
        weakref.finalize(self, _close_all, self._idle)
        _transports.add(self)

    def close(self) -> None:
        _close_all(self._idle)

    def call(self, request: Request, retries: int | None = None) -> Steps[Answer]:
        """Raises the exception of an answer that is not a success."""
        retries = self._retries if retries is None else retries
        request_id, tries = os.urandom(8).hex(), 0
        while True:
            try:
                answer = yield from self._attempt(request, request_id)
                if answer.status < 300:
                    return answer
                raise answer.error()
            except AttndError as error:
                error.request_id = error.request_id or request_id
                if tries >= retries or not _may_pass(error) or not _rewind(request):
                    raise
                backoff = min(FIRST_BACKOFF_SECONDS * 2 ** min(tries, 16), MAX_BACKOFF_SECONDS)
                seconds = (error.retry_after or 0) + backoff * _jitter.uniform(0.5, 1)
            tries += 1
            yield Sleep(seconds)

    def _attempt(self, request: Request, request_id: str) -> Steps[Answer]:
        if kept := self._take():
            try:
                return (yield from self._exchange(kept, request, request_id))
            except ConnectionFailed:
                # The server may have closed it just as the request left, which is nobody's failure.
                if kept.answer.has_begun or not _rewind(request):
                    raise
        connection = Connection(self._address, self._timeout)
        try:
            yield from connection.open()
        except BaseException:
            connection.close()
            raise
        return (yield from self._exchange(connection, request, request_id))

    def _take(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - connection.idle_since < IDLE_SECONDS and connection.is_quiet():
                return connection
            connection.close()

    def _exchange(self, connection: Connection, request: Request, request_id: str) -> Steps[Answer]:
        method, path, body, replica, headers, sink = request
        try:
            if replica:
                headers += _pin(replica) if isinstance(replica, str) else _line("x-attnd-replica", replica)
            size = body.size if isinstance(body, Source) else sum(map(len, body))
            framing = "transfer-encoding: chunked" if size is None else f"content-length: {size}"
            head = (
                f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}{headers}"
                f"x-request-id: {request_id}\r\n{framing}\r\n\r\n"
            ).encode()
            connection.begin()
            if isinstance(body, Source):
                yield from _stream(connection, head, body)
            else:
                yield from connection.send([head, *body])
            answer = yield from connection.receive(sink.write if sink else None)
        except BaseException:  # a cancelled task too. The server then drops what it has not begun.
            connection.close()
            raise
        if answer.keeps_alive:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.close()
        return answer


def _stream(connection: Connection, head: bytes, source: Source) -> Steps[None]:
    parts, piece = [head], None
    while (yield from connection.send(parts)) and piece != b"" and not connection.has_answered():
        piece = yield Blocking(source.read)
        parts = [b"%x\r\n" % len(piece), piece, b"\r\n"] if source.size is None else [piece]


def _may_pass(error: AttndError) -> bool:
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        return False
    is_soon = (error.retry_after or 0) <= MAX_RETRY_AFTER_SECONDS
    return is_soon and isinstance(error, ConnectionFailed | Overloaded | Unavailable)


def _rewind(request: Request) -> bool:
    return all(end.rewind() for end in (request.body, request.sink) if isinstance(end, Source | Sink))


@lru_cache(64)
def _pin(replica: str) -> str:
    return _line("x-attnd-replica", replica)


def _line(name: str, value: str) -> str:
    if not (_NAME.fullmatch(name) and isinstance(value, str) and _VALUE.fullmatch(value)):
        raise InvalidRequest(f"the header {name!r} must have a plain name, and one line of ASCII text")
    return f"{name}: {value}\r\n"


def _split(url: str, tls: ssl.SSLContext | None) -> tuple[Address, str, str]:
    """The address, the Host header, and what precedes every path."""
    try:
        parts = urlsplit(url)
        port, host = parts.port, parts.netloc.encode("idna").decode()
    except ValueError as error:
        raise InvalidRequest(f"url is not valid: {error}") from None
    if "@" in host:
        raise InvalidRequest("url holds a user or a password, but must not: use api_key or headers")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise InvalidRequest(
            f"url is {url!r}, but must be like 'http://localhost:8000' or 'https://host/path'"
        )
    if parts.scheme == "https":
        tls = tls or ssl.create_default_context()
    elif tls:
        raise InvalidRequest(f"ssl_context came, but url is {url!r}: use https")
    return (
        Address(parts.hostname, port or (443 if tls else 80), tls),
        host,
        quote(parts.path.rstrip("/"), "/%"),
    )


def _close_all(idle: deque[Connection]) -> None:
    while True:
        try:
            idle.pop().close()
        except IndexError:
            return


def _leave_to_parent() -> None:
    """Closing a copy of a socket sends nothing."""
    for transport in _transports:
        transport.close()


_transports: weakref.WeakSet[Transport] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
