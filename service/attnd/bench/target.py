"""The server under load, and the calls to it that are not timed."""

import contextlib
import http.client
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import orjson

Part = bytes | memoryview
Check = Callable[[bytes], str | None]  # says what is wrong with an answer's body, if anything is


class BenchError(Exception):
    """The load cannot run. `status` is the server's, if it answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Request:
    body: tuple[Part, ...] = ()  # in parts, so that requests can share their tensors
    headers: Mapping[str, str] = field(default_factory=dict)
    check: Check | None = None
    path: str = "/v1/attention"
    method: str = "POST"
    upkeep: bool = False  # is sent during the load, but counts only if it fails

    @property
    def size(self) -> int:
        return sum(map(len, self.body))


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 60  # seconds

    @property
    def secure(self) -> bool:
        return urlsplit(self.url).scheme == "https"

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or (443 if self.secure else 80)

    def head(self, request: Request) -> bytes:
        """All that precedes the request's body on the wire."""
        parts = urlsplit(self.url)
        headers = {"host": parts.netloc, "content-length": request.size, **request.headers}
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key}"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"{request.method} {parts.path.rstrip('/')}{request.path} HTTP/1.1\r\n{lines}\r\n".encode()

    def call(self, request: Request) -> bytes:
        """The body of a good answer, on a connection of its own. Anything else is a BenchError."""
        kind = http.client.HTTPSConnection if self.secure else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(*self.address, timeout=self.timeout)) as connection:
                connection.connect()
                with contextlib.suppress(ConnectionError):  # a refusal may come before the body is through
                    for part in self.head(request), *request.body:
                        connection.send(part)
                with http.client.HTTPResponse(connection.sock) as answer:
                    answer.begin()
                    body = answer.read()
        except (OSError, http.client.HTTPException) as error:
            raise BenchError(f"no answer from {self.url}: {error}") from None
        if not 200 <= answer.status < 300:
            advice = " (pass --api-key, or set ATTND_API_KEY)" if answer.status == 401 else ""
            came = f"{request.method} {request.path} got {answer.status}: {error_text(body)}{advice}"
            raise BenchError(came, answer.status)
        return body


def error_text(body: bytes) -> str:
    """The sentence of an error answer, fit for a terminal."""
    try:
        text = str(orjson.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        text = body[:200].decode(errors="replace")
    return "".join(letter if letter.isprintable() else " " for letter in text[:400]).strip()
