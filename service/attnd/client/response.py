"""An HTTP response: the state of its parsing, and then its status, headers and body."""

import email.utils
import time
from typing import Any

import orjson

from attnd.client.errors import (
    BY_CODE,
    BY_STATUS,
    AttndError,
    BadAnswer,
    CacheNotFound,
    CacheRecovered,
    NameTaken,
)


class HttpResponse:
    def __init__(self) -> None:
        self.status = 0  # 0 until the headers have arrived
        self.headers: dict[bytes, bytes] = {}  # as received, not lowercased: most are never read
        self.chunks: list[bytes] = []  # body chunks, as the parser yields them
        self.body = memoryview(b"")  # set once complete; writable, as tensors will view it
        self.has_begun = self.has_headers = self.is_complete = self.keeps_alive = False
        self.was_resent = False  # the request went out before, on a connection that then broke

    def header(self, name: bytes) -> str | None:
        return next(
            (text.decode("latin-1") for key, text in self.headers.items() if key.lower() == name), None
        )

    def json(self) -> dict[str, Any]:
        if (fields := self._object()) is None:
            raise self.unexpected("a JSON object")
        return fields

    def unexpected(self, wanted: str) -> AttndError:
        message = f"the answer is {self._excerpt()}, but must be {wanted}: is this the URL of attnd?"
        return self._stamp(BadAnswer(message))

    def error(self) -> AttndError:
        """The exception for a response with an error status, from attnd or from a proxy."""
        fields = self._object() or {}
        code, message = fields.get("code"), fields.get("error")
        if isinstance(code, str) and isinstance(message, str):
            error = BY_CODE.get(code, AttndError)(message)  # type: ignore[call-overload]
            if isinstance(error, CacheNotFound) and fields.get("recovered"):
                error = CacheRecovered(message)
                error.recovered = fields["recovered"]
            error.code, error.ids, error.lengths = code, fields.get("ids"), fields.get("lengths")
            if isinstance(error, NameTaken):
                error.id = fields["id"]
        else:
            came = f"{self.status} with {self._excerpt()}"
            if location := self.header(b"location"):
                came = f"{self.status}, a redirect to {location}"
            error = BY_STATUS.get(self.status, BadAnswer)(f"a proxy or another server answered {came}")
        error.retry_after = _seconds(self.header(b"retry-after"))
        return self._stamp(error)

    def _stamp(self, error: AttndError) -> AttndError:
        error.status = self.status
        error.request_id, error.replica = self.header(b"x-request-id"), self.header(b"x-attnd-replica")
        return error

    def _object(self) -> dict[str, Any] | None:
        try:
            fields = orjson.loads(self.body)
        except orjson.JSONDecodeError:
            return None
        return fields if isinstance(fields, dict) else None

    def _excerpt(self) -> str:
        return repr(" ".join(bytes(self.body[:160]).decode(errors="replace").split()))


def _seconds(retry_after: str | None) -> float | None:
    """Parses Retry-After, which holds either a number of seconds or an HTTP date."""
    if retry_after is None:
        return None
    if retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    try:
        return max(email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    except ValueError:
        return None
