"""gzip and deflate, a piece at a time, so that neither holds up the event loop or outgrows a limit."""

import asyncio
import zlib
from collections.abc import Iterable, Mapping

from starlette.types import Message, Receive, Send

from attnd.api.http.body import body_message, content_length
from attnd.errors import shown, too_large, unreadable

_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_PIECE_BYTES = 128 << 10  # about a millisecond of inflating


def open_body(headers: Mapping[bytes, bytes], receive: Receive, limit: int) -> tuple[Receive, int | None]:
    """Where to read the body, inflated if it came compressed; and its size, if that is known."""
    size = content_length(headers, limit)
    if coding := request_coding(headers):
        return Inflating(receive, coding, limit), None
    return receive, size


def request_coding(headers: Mapping[bytes, bytes]) -> bytes | None:
    coding = headers.get(b"content-encoding", b"").strip().lower()
    if coding in (b"", b"identity"):
        return None
    if coding not in _WINDOW_BITS:
        raise unreadable(f"Content-Encoding is {shown(coding.decode('latin-1'))}, but may be gzip or deflate")
    return coding


def response_coding(headers: Mapping[bytes, bytes]) -> bytes | None:
    """Only a coding that is named alone: many clients list several unasked, and floats hardly shrink."""
    coding = headers.get(b"accept-encoding", b"").strip().lower()
    return coding if coding in _WINDOW_BITS else None


class Inflating:
    """Stands in for `receive`. Neither the body nor what it becomes may pass `limit`."""

    def __init__(self, receive: Receive, coding: bytes, limit: int) -> None:
        self._receive, self._coding, self._limit = receive, coding.decode(), limit
        self._stream = zlib.decompressobj(_WINDOW_BITS[coding])
        self._more, self._was_full, self._came, self._made = True, False, 0, 0

    async def __call__(self) -> Message:
        stream, chunk = self._stream, self._stream.unconsumed_tail
        if chunk or self._was_full:
            await asyncio.sleep(0)
        else:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return message
            chunk, self._more = message.get("body", b""), message.get("more_body", False)
            self._came += len(chunk)
        try:
            piece = stream.decompress(chunk, _PIECE_BYTES)
        except zlib.error as error:
            raise unreadable(
                f"the body is not sound {self._coding}: {str(error).rpartition(': ')[2]}"
            ) from None
        self._made, self._was_full = self._made + len(piece), len(piece) == _PIECE_BYTES and not stream.eof
        if max(self._came, self._made) > self._limit:
            raise too_large(f"the body has over {self._limit} bytes, inflated or not, which is the limit")
        more = self._more or self._was_full
        if stream.unused_data or not (more or stream.eof):
            fault = "goes on after its end" if stream.eof else "is cut short"
            raise unreadable(f"the body's {self._coding} stream {fault}: send one, whole")
        return {"type": "http.request", "body": piece, "more_body": more}


async def send_compressed(send: Send, parts: Iterable[memoryview], coding: bytes) -> None:
    stream = zlib.compressobj(1, wbits=_WINDOW_BITS[coding])
    for part in parts:
        for start in range(0, len(part), 8 * _PIECE_BYTES):
            piece = part[start : start + 8 * _PIECE_BYTES]
            is_quick = len(piece) < _PIECE_BYTES // 4
            made = stream.compress(piece) if is_quick else await asyncio.to_thread(stream.compress, piece)
            if made:
                await send(body_message(made))
    await send(body_message(stream.flush(), more=False))
