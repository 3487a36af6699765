"""Export and import. A cache passes through one block of the arena, a piece at a time."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from attnd.api import cache_ids, openapi
from attnd.api.http.body import body_message
from attnd.api.http.compression import open_body
from attnd.api.http.connection import connection_of
from attnd.api.routes.caches import respond_created, shape_of, ttl_of, windows_of
from attnd.api.routes.dependencies import (
    AsgiResponse,
    CacheId,
    Engine,
    EngineSession,
    engine_router,
    read_fields,
    read_query,
)
from attnd.errors import ServiceError, too_large
from attnd.ipc.admission import Lease
from attnd.ipc.arena import Block, TensorRef
from attnd.ipc.commands import Create, Description, FinishImport, Fork, ReadTokens, TokenSpan, WriteTokens
from attnd.parsing import cache_file, options
from attnd.parsing.body import PARSE_FACTOR
from attnd.parsing.cache_file import CHECKSUM, Header
from attnd.parsing.schemas import CacheAnswer, NameOptions
from attnd.wire import safetensors
from attnd.wire.safetensors import PREFIX_BYTES
from attnd_kernels.spec.ranges import LENGTH_LIMIT

STALL_SECONDS = 60.0  # a transfer that moves no piece for this long loses its pages

_MAX_PIECE_BYTES, _MIN_PIECE_BYTES = 4 << 20, 64 << 10
_MAX_FREE_HEADER_BYTES = 32 << 10  # about 160 layers; a full queue may refuse a larger header
_MAX_SPANS = 128  # in one piece
_NO_LIMIT = 1 << 64

router = engine_router(prefix="/v1/caches", tags=["Caches"])


@router.get(
    "/{id}/export",
    response_class=Response,
    response_description="A safetensors file of the format attnd-cache.",
    responses={200: {"content": openapi.FILE}} | openapi.errors("cache_not_found"),
)
async def export_cache(request: Request, engine: Engine, id: CacheId) -> Response:
    """Streams a snapshot. A failure midway closes the connection short of Content-Length."""
    await read_fields(request, engine, options.NOTHING)
    return AsgiResponse(partial(_send_cache, engine, id))


@router.post(
    "/import",
    status_code=201,
    responses=openapi.errors("name_taken", "cache_full"),
    openapi_extra={
        "requestBody": {"required": True, "content": openapi.FILE},
        "parameters": openapi.query_options(NameOptions, ["name"]),
    },
)
async def import_cache(request: Request, engine: Engine) -> CacheAnswer:
    """Makes a cache of any replica's or device's export. Only --cache-bytes limits it."""
    engine.state.require_not_retiring()
    name = options.validate(read_query(request, options.NAME), options.NAME).name
    # The file's header says where it ends, and is checked against the pool before any tensor is read.
    receive, size = open_body(dict(request.scope["headers"]), request.receive, _NO_LIMIT)
    upload = _BodyReader(Request(request.scope, receive).stream())
    header = await upload.header(size, engine.lease)
    fields = header.cache._asdict()
    lengths, starts = fields.pop("lengths"), fields.pop("starts")
    asked = options.validate(fields | {"layers": len(lengths)}, options.CREATE)
    shape, windows, ttl_seconds = shape_of(asked), windows_of(asked), ttl_of(asked, engine.state.settings)
    if max(lengths) >= LENGTH_LIMIT:
        raise too_large(
            f"the cache file has a layer of {max(lengths)} tokens, but must have under {LENGTH_LIMIT}"
        )

    new_id = cache_ids.new_id(engine.state.replica)
    await engine.ask(
        Create(new_id, shape, STALL_SECONDS, lengths, name, is_import=True, windows=windows, starts=starts)
    )
    try:
        await _receive_tensors(engine, upload, new_id, header)
        new = await engine.ask(FinishImport(new_id, ttl_seconds, name))
    except BaseException as error:
        await engine.discard(new_id)
        if isinstance(error, ServiceError) and error.code == "cache_not_found":
            cause = f"it stalled for {STALL_SECONDS:g} s, or the engine restarted"
            raise ServiceError("unavailable", f"the import lost its pages ({cause}): send it again") from None
        raise
    return await respond_created(request, engine, new)


class _BodyReader:
    """Reads a streamed body by counts of bytes. An empty chunk is its end."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self._read = self._size = 0  # bytes so far; and in all, once the header has been read

    async def header(self, declared: int | None, lease: Lease) -> Header:
        size = cache_file.header_size(await self.read(PREFIX_BYTES))
        with lease.charged(size, may_refuse := size > _MAX_FREE_HEADER_BYTES):
            text = await self.read(size)
            with lease.charged(PARSE_FACTOR * size, may_refuse):
                header = await asyncio.to_thread(cache_file.read_header, text)
        self._size = self._read + header.data_bytes
        if declared is not None and declared < self._size:
            raise cache_file.cut_short(declared, self._size)
        if declared is not None and declared > self._size:
            raise cache_file.trailing(self._size)
        return header

    async def read(self, count: int) -> bytes:
        return b"".join([part async for part in self._parts(count)])

    async def fill(self, view: memoryview) -> None:
        async for part in self._parts(len(view)):
            view[: len(part)] = part
            view = view[len(part) :]

    async def require_end(self) -> None:
        if len(self._rest) + len(await anext(self._chunks, b"")):
            raise cache_file.trailing(self._size)

    async def _parts(self, count: int) -> AsyncIterator[memoryview]:
        end = self._read + count
        while self._read < end:
            self._rest = self._rest or memoryview(await anext(self._chunks, b""))
            if not self._rest:
                raise cache_file.cut_short(self._read, max(end, self._size))
            part, self._rest = self._rest[: end - self._read], self._rest[end - self._read :]
            self._read += len(part)
            yield part


async def _send_cache(engine: EngineSession, cache_id: str, scope: Scope, _: Receive, send: Send) -> None:
    """Reads from a fork, so that steps on the cache may go on meanwhile."""

    async def send_piece(piece: bytes) -> None:
        await send(body_message(piece))
        if connection_of(scope).lost:
            raise ClientDisconnect

    fork = Fork(cache_id, cache_ids.new_id(engine.state.replica), STALL_SECONDS)
    snapshot: Description = await engine.ask(fork)
    try:
        fields = snapshot._asdict() | snapshot.shape._asdict() | snapshot.windows._asdict()
        text, header = cache_file.write_header(
            cache_file.Cache(*map(fields.__getitem__, cache_file.Cache._fields))
        )
        block, size = _take_block(engine, header), len(text) + header.data_bytes
        headers = [
            (b"content-type", safetensors.MEDIA_TYPE.encode()),
            (b"content-length", b"%d" % size),
            (b"content-disposition", b'attachment; filename="cache.safetensors"'),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_piece(text)
        digests = _new_digests(header)
        for spans in _pieces(header, block):
            if spans:
                await engine.ask(ReadTokens(snapshot.id, spans))
                piece = bytes(_view(engine, block, spans))  # the socket may keep it while the block is reused
                await asyncio.gather(send_piece(piece), _hash(digests, spans, memoryview(piece)))
    finally:
        await engine.discard(snapshot.id)
    # Sent last, so that a client that has the whole file finds the snapshot's pages free.
    await send(body_message(_checksum(header, digests), more=False))


async def _receive_tensors(engine: EngineSession, upload: _BodyReader, cache_id: str, header: Header) -> None:
    block, digests, checksum = _take_block(engine, header), _new_digests(header), b""
    for spans in _pieces(header, block):
        if spans:
            await upload.fill(piece := _view(engine, block, spans))
            await asyncio.gather(engine.ask(WriteTokens(cache_id, spans)), _hash(digests, spans, piece))
        else:
            checksum = await upload.read(header.entries[CHECKSUM].stop - header.entries[CHECKSUM].start)
    await upload.require_end()
    if checksum != _checksum(header, digests):
        raise cache_file.altered(f"its {CHECKSUM} checksum does not match its contents")


def _new_digests(header: Header) -> dict[str, Any]:
    return {name: hashlib.sha256() for name in header.entries if name != CHECKSUM}


def _checksum(header: Header, digests: Mapping[str, Any]) -> bytes:
    return header.checksum({name: digest.hexdigest() for name, digest in digests.items()})


async def _hash(digests: Mapping[str, Any], spans: list[TokenSpan], piece: memoryview) -> None:
    def update() -> None:
        rest = piece
        for layer, part, _, tokens in spans:
            digests[f"{part}.{layer}"].update(rest[: tokens.size])
            rest = rest[tokens.size :]

    if len(piece) <= _MIN_PIECE_BYTES:
        update()
    else:
        await asyncio.to_thread(update)  # which releases the GIL


def _take_block(engine: EngineSession, header: Header) -> Block:
    """Room for a piece. A filling queue gets small ones, and refuses only a token that is larger."""
    share = 0 if engine.state.admission.is_under_pressure() else engine.state.settings.max_queue_bytes // 16
    wanted = min(max(share, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES, header.data_bytes)
    token_bytes = max((e.stop - e.start) // e.shape[0] for e in header.entries.values() if e.shape[0])
    return engine.lease.take(max(wanted, token_bytes), may_refuse=token_bytes > _MIN_PIECE_BYTES)


def _pieces(header: Header, block: Block) -> Iterator[list[TokenSpan]]:
    """The file's data in order, as spans that fill the block from its start. No spans mean the checksum.

    Small tensors share a piece, since each trip to the engine may wait for another request's slice.
    """
    spans: list[TokenSpan] = []
    used = 0
    for name, entry in header.entries.items():
        if name == CHECKSUM:
            yield from [spans, []] if spans else [[]]
            spans, used = [], 0
            continue
        (tokens, *inner), start = entry.shape, 0
        while start < tokens:
            token_bytes = (entry.stop - entry.start) // tokens
            if used + token_bytes > block.size or len(spans) == _MAX_SPANS:
                yield spans
                spans, used = [], 0
            count = min((block.size - used) // token_bytes, tokens - start)
            ref = TensorRef(block.offset + used, count * token_bytes, (count, *inner), entry.dtype)
            spans.append(TokenSpan(*cache_file.place_of(name), start, ref))
            start, used = start + count, used + ref.size
    if spans:
        yield spans


def _view(engine: EngineSession, block: Block, spans: list[TokenSpan]) -> memoryview:
    return engine.state.arena.view(block)[: sum(span.tokens.size for span in spans)]
