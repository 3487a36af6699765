"""A pool of keep-alive connections to one URL, and the retry policy."""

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
from attnd.client.connection import Address, Connection, Part
from attnd.client.errors import (
    AttndError,
    ConnectionFailed,
    EngineFault,
    InvalidRequest,
    NameTaken,
    Overloaded,
    Unavailable,
)
from attnd.client.io_drivers import Blocking, IoCall, Sleep
from attnd.client.response import HttpResponse
from attnd.client.streams import Sink, Source

IDLE_SECONDS = 30.0  # below the idle timeouts of the server, proxies and NAT gateways
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.1, 5.0
RESTART_BACKOFF_SECONDS = 0.5  # short, so that a call goes on soon after its server is back
MAX_RETRY_AFTER_SECONDS = 60.0  # a longer Retry-After raises at once

_NAME, _VALUE = re.compile(r"[A-Za-z0-9_.-]+"), re.compile(r"[\t -~]*")
_BODY_HEADERS = "content-length", "transfer-encoding", "content-type"
_OWN_HEADERS = *_BODY_HEADERS, "accept", "x-attnd-replica", "x-request-id"
_jitter = random.SystemRandom()  # its own generator, so that a user's seeded `random` is not disturbed


class HttpRequest(NamedTuple):
    """Every request must be idempotent, since the transport may send it twice."""

    method: str
    path: str
    body: Sequence[Part] | Source = ()
    replica: str | None = None
    headers: str = ""  # complete lines, each ending in CRLF
    sink: Sink | None = None
    waits_for_restart: bool = False  # it is for a cache that the server keeps across one


class Transport:
    """Lock-free, so that threads, finalizers and forked processes may all use it."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        timeout: float | None,
        retries: int,
        tls: ssl.SSLContext | None,
        restart_seconds: float = 0,
    ) -> None:
        self._address, host, self._prefix = _split(url, tls)
        self._timeout, self._retries, self._restart_seconds = timeout, retries, restart_seconds
        lines = {"host": host, "user-agent": f"attnd/{__version__}"}
        for name, value in headers.items():
            if name.lower() in _OWN_HEADERS:
                raise InvalidRequest(f"headers has {name}, but the client sets that itself: drop it")
            lines[name.lower()] = value
        self._headers = "".join(_line(name, value) for name, value in lines.items())
        self._idle: deque[Connection] = deque()  # most recently used last
        weakref.finalize(self, _close_all, self._idle)
        _transports.add(self)

    def close(self) -> None:
        _close_all(self._idle)

    def call(self, request: HttpRequest, retries: int | None = None) -> IoCall[HttpResponse]:
        """Sends a request, with retries and backoff. An error response is raised as its exception."""
        retries = self._retries if retries is None else retries
        request_id, tries, may_have_run = os.urandom(8).hex(), 0, False
        gives_up_at: float | None = None
        while True:
            try:
                response = yield from self._attempt(request, request_id)
                if response.status < 300:
                    return response
                may_have_run |= response.was_resent
                raise response.error()
            except AttndError as error:
                error.request_id = error.request_id or request_id
                may_have_run |= isinstance(error, ConnectionFailed | EngineFault)
                if isinstance(error, NameTaken):
                    error.may_be_ours = may_have_run
                is_waiting = False
                if request.waits_for_restart and is_outage(error):
                    gives_up_at = gives_up_at or time.monotonic() + self._restart_seconds
                    is_waiting = time.monotonic() < gives_up_at
                if not ((is_waiting or (tries < retries and _is_retryable(error))) and _rewind(request)):
                    raise
                most = RESTART_BACKOFF_SECONDS if is_waiting else MAX_BACKOFF_SECONDS
                backoff = min(FIRST_BACKOFF_SECONDS * 2 ** min(tries, 16), most)
                seconds = (error.retry_after or 0) + backoff * _jitter.uniform(0.5, 1)
            tries += 1
            yield Sleep(seconds)

    def _attempt(self, request: HttpRequest, request_id: str) -> IoCall[HttpResponse]:
        if kept := self._take_idle():
            try:
                return (yield from self._exchange(kept, request, request_id))
            except ConnectionFailed:
                # The server may have closed the idle connection as we reused it. That uses up no retry.
                if kept.response.has_begun or not _rewind(request):
                    raise
        connection = Connection(self._address, self._timeout)
        try:
            yield from connection.open()
        except BaseException:
            connection.close()
            raise
        response = yield from self._exchange(connection, request, request_id)
        response.was_resent = kept is not None
        return response

    def _take_idle(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - connection.idle_since < IDLE_SECONDS and connection.is_reusable():
                return connection
            connection.close()

    def _exchange(
        self, connection: Connection, request: HttpRequest, request_id: str
    ) -> IoCall[HttpResponse]:
        method, path, body, replica, headers, sink, _ = request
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
            response = yield from connection.receive(sink.write if sink else None)
        except BaseException:  # also on cancellation: the server then drops the request if it has not begun
            connection.close()
            raise
        if response.keeps_alive:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.close()
        return response


def _stream(connection: Connection, head: bytes, source: Source) -> IoCall[None]:
    parts, chunk = [head], None
    while (yield from connection.send(parts)) and chunk != b"" and not connection.has_responded():
        chunk = yield Blocking(source.read)
        parts = [b"%x\r\n" % len(chunk), chunk, b"\r\n"] if source.size is None else [chunk]


def is_outage(error: BaseException | None) -> bool:
    """Whether a server that is restarting may be the cause. attnd's proxy gives a 500 if one breaks off."""
    if isinstance(error, EngineFault):
        return error.replica == "proxy"
    return isinstance(error, ConnectionFailed | Unavailable) and _is_retryable(error)


def _is_retryable(error: AttndError) -> bool:
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        return False
    is_soon = (error.retry_after or 0) <= MAX_RETRY_AFTER_SECONDS
    return is_soon and isinstance(error, ConnectionFailed | Overloaded | Unavailable)


def _rewind(request: HttpRequest) -> bool:
    return all(end.rewind() for end in (request.body, request.sink) if isinstance(end, Source | Sink))


@lru_cache(64)
def _pin(replica: str) -> str:
    return _line("x-attnd-replica", replica)


def _line(name: str, value: str) -> str:
    if not (_NAME.fullmatch(name) and isinstance(value, str) and _VALUE.fullmatch(value)):
        raise InvalidRequest(f"the header {name!r} must have a plain name, and one line of ASCII text")
    return f"{name}: {value}\r\n"


def _split(url: str, tls: ssl.SSLContext | None) -> tuple[Address, str, str]:
    """Parses a URL into the address, the Host header and the path prefix."""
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
    address = Address(parts.hostname, port or (443 if tls else 80), tls)
    return address, host, quote(parts.path.rstrip("/"), "/%")


def _close_all(idle: deque[Connection]) -> None:
    while True:
        try:
            idle.pop().close()
        except IndexError:
            return


def _close_after_fork() -> None:
    """A forked child drops the parent's connections. Closing its copy of a socket sends nothing."""
    for transport in _transports:
        transport.close()


_transports: weakref.WeakSet[Transport] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_after_fork)
