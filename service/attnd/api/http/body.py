"""Moves bodies between the socket and the arena."""

import asyncio
from collections.abc import Mapping
from typing import cast

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from attnd.api.http.connection import connection_of
from attnd.errors import ServiceError, too_large, unreadable
from attnd.ipc.admission import Lease
from attnd.ipc.arena import Arena, Block
from attnd.wire import json_reader, safetensors

_PIECE_BYTES = 1 << 20
_TAIL_BYTES = 128 << 10  # more than a socket's buffer holds when it takes another piece
_DIRECT_BYTES = 64 << 10  # the least that is worth reading with a `DirectBodyReader`
_ALIGNMENT = 64  # divides 256, so the first byte of a header's length decides the padding


def content_length(headers: Mapping[bytes, bytes], limit: int) -> int | None:
    if b"content-length" not in headers:
        return None
    size = int(headers[b"content-length"])
    if size > limit:
        raise too_large(f"the body has {size} bytes, but --max-body-bytes is {limit}")
    return size


async def receive_body(
    receive: Receive,
    arena: Arena,
    lease: Lease,
    size: int | None,
    limit: int,
    scope: Scope | None = None,
    data_start: int | None = None,
) -> Block:
    """Reads a body into a block of the lease. `data_start` is where the tensors of a /v2 body begin."""
    block = lease.take(_ALIGNMENT + (min(limit, 64 << 10) if size is None else size))
    # With its data aligned, the CPU back end computes on the body where it lies.
    start, filled, may_be_json = -(data_start or 0) % _ALIGNMENT, 0, data_start is None
    more = True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, more = message.get("body", b""), message.get("more_body", False)
        if not filled and may_be_json and safetensors.recognises(chunk):
            start = -(safetensors.PREFIX_BYTES + chunk[0]) % _ALIGNMENT
        end = filled + len(chunk)
        if end > limit:
            raise too_large(f"the body has over {limit} bytes, which is --max-body-bytes")
        if start + end > block.size:
            is_json = filled >= safetensors.PREFIX_BYTES and not safetensors.recognises(
                arena.view(block)[start:]
            )
            most = min(limit, json_reader.MAX_BYTES) if is_json and may_be_json else limit
            if end > most:
                raise _too_much_json()
            block = await _grow(arena, lease, block, start + filled, start + min(1 << end.bit_length(), most))
        view = arena.view(block)[start:]
        view[filled:end] = chunk
        filled = end
        past_json = (size or filled) > json_reader.MAX_BYTES and filled >= safetensors.PREFIX_BYTES
        if past_json and may_be_json and not safetensors.recognises(view):
            raise _too_much_json()
        is_worth_it = size and filled >= safetensors.PREFIX_BYTES and size - filled >= _DIRECT_BYTES
        if is_worth_it and scope and connection_of(scope).read_rest_into(scope, view[filled:size]):
            filled = cast(int, size)
    if not filled:
        raise unreadable("the body is empty, but must be JSON or safetensors that holds the tensors")
    if size is None:
        lease.shrink(block, start + filled)
    return Block(block.offset + start, filled)


async def send_body(send: Send, body: memoryview, more: bool = False) -> None:
    """Sends from the arena. The tail is copied, since the socket may keep it after the block is reused."""
    tail = max(len(body) - 2 * _TAIL_BYTES, 0)
    for start in range(0, tail, _PIECE_BYTES):
        await send(body_message(body[start : min(start + _PIECE_BYTES, tail)]))
        await asyncio.sleep(0)  # `send` yields only to a slow reader
    if tail:
        await send(body_message(bytes(body[tail:-_TAIL_BYTES])))
    await send(body_message(bytes(body[-_TAIL_BYTES:] if tail else body), more))


def body_message(body: bytes | memoryview, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more}


async def _grow(arena: Arena, lease: Lease, block: Block, filled: int, size: int) -> Block:
    larger = lease.take(size)
    old, new = arena.view(block)[:filled], arena.view(larger)[:filled]
    for start in range(0, filled, _PIECE_BYTES):
        new[start : start + _PIECE_BYTES] = old[start : start + _PIECE_BYTES]
        await asyncio.sleep(0)
    lease.give_back(block)
    return larger


def _too_much_json() -> ServiceError:
    return too_large(f"the body is JSON of over {json_reader.MAX_BYTES} bytes: send it as safetensors")
