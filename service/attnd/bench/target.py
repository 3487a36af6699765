"""The server under load, and the calls to it that are not timed."""

import contextlib
import http.client
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import orjson

Part = bytes | memoryview
Check = Callable[[bytes], str | None]  # says what is wrong with a response's body, or returns None


class BenchError(Exception):
    """The load cannot run. `status` is the HTTP status, if the server responded."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class BenchRequest:
    body: tuple[Part, ...] = ()  # in parts, so that requests can share their tensors
    headers: Mapping[str, str] = field(default_factory=dict)
    check: Check | None = None
    path: str = "/v1/attention"
    method: str = "POST"
    upkeep: bool = False  # housekeeping, such as a truncation: recorded only if it fails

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

    def head(self, request: BenchRequest) -> bytes:
        """The request line and the headers."""
        parts = urlsplit(self.url)
        headers = {"host": parts.netloc, "content-length": request.size, **request.headers}
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key}"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"{request.method} {parts.path.rstrip('/')}{request.path} HTTP/1.1\r\n{lines}\r\n".encode()

    def call(self, request: BenchRequest) -> bytes:
        """Sends a request on a new connection, and returns the body of a 2xx. Else raises BenchError."""
        kind = http.client.HTTPSConnection if self.secure else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(*self.address, timeout=self.timeout)) as connection:
                connection.connect()
                with contextlib.suppress(ConnectionError):  # an error may come before the body is sent
                    for part in self.head(request), *request.body:
                        connection.send(part)
                with http.client.HTTPResponse(connection.sock) as response:
                    response.begin()
                    body = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise BenchError(f"no answer from {self.url}: {error}") from None
        if not 200 <= response.status < 300:
            advice = " (pass --api-key, or set ATTND_API_KEY)" if response.status == 401 else ""
            message = f"{request.method} {request.path} got {response.status}: {error_text(body)}{advice}"
            raise BenchError(message, response.status)
        return body


def error_text(body: bytes) -> str:
    """The message of an error response, with control characters removed for the terminal."""
    try:
        text = str(orjson.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        text = body[:200].decode(errors="replace")
    return "".join(letter if letter.isprintable() else " " for letter in text[:400]).strip()
