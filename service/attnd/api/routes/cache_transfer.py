"""Export and import. A cache passes through one block of the arena, a piece at a time."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from attnd.api import cache_ids, openapi
from attnd.api.http.body import body_message
from attnd.api.http.compression import open_body
from attnd.api.http.connection import connection_of
from attnd.api.routes.caches import respond_created, shape_of
from attnd.api.routes.dependencies import (
    AsgiResponse,
    CacheId,
    EngineSession,
    StreamingEngine,
    engine_router,
    read_fields,
    read_query,
)
from attnd.errors import ServiceError, too_large
from attnd.ipc.arena import Block, TensorRef
from attnd.ipc.commands import Create, Description, Fork, ReadTokens, SetTtl, WriteTokens
from attnd.parsing import options
from attnd.parsing.schemas import CacheAnswer
from attnd.wire import cache_file, safetensors
from attnd.wire.cache_file import CHECKSUM, Header
from attnd.wire.safetensors import PREFIX_BYTES, Entry
from attnd_kernels.spec.ranges import LENGTH_LIMIT

STALL_SECONDS = 60.0  # a transfer that moves no piece for this long loses its pages

_MAX_PIECE_BYTES, _MIN_PIECE_BYTES = 4 << 20, 64 << 10
_NO_LIMIT = 1 << 64

router = engine_router(prefix="/v1/caches", tags=["Caches"])


@router.get(
    "/{id}/export",
    response_class=Response,
    response_description="A safetensors file of the format attnd-cache.",
    responses={200: {"content": openapi.FILE}} | openapi.errors("cache_not_found"),
)
async def export_cache(request: Request, engine: StreamingEngine, id: CacheId) -> Response:
    """Streams a snapshot. A failure midway closes the connection short of Content-Length."""
    await read_fields(request, engine, options.NOTHING)
    return AsgiResponse(partial(_send_cache, engine, id))


@router.post(
    "/import",
    status_code=201,
    responses=openapi.errors("cache_full"),
    openapi_extra={"requestBody": {"required": True, "content": openapi.FILE}},
)
async def import_cache(request: Request, engine: StreamingEngine) -> CacheAnswer:
    """Makes a cache of any replica's or device's export. Only --cache-bytes limits it."""
    engine.state.require_not_retiring()
    read_query(request, options.NOTHING)
    # The file's header says where it ends, and is checked against the pool before any tensor is read.
    receive, size = open_body(dict(request.scope["headers"]), request.receive, _NO_LIMIT)
    upload = _BodyReader(Request(request.scope, receive).stream())
    header = await upload.header(size)
    fields = header.cache._asdict()
    lengths = fields.pop("lengths")
    shape = shape_of(options.validate(fields | {"layers": len(lengths)}, options.CREATE))
    if max(lengths) >= LENGTH_LIMIT:
        raise too_large(
            f"the cache file has a layer of {max(lengths)} tokens, but must have under {LENGTH_LIMIT}"
        )

    new_id = cache_ids.new_id(engine.state.replica)
    await engine.ask(Create(new_id, shape, STALL_SECONDS, lengths))
    try:
        await _receive_tensors(engine, upload, new_id, header)
        new = await engine.ask(SetTtl(new_id, header.cache.ttl_seconds))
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

    async def header(self, declared: int | None) -> Header:
        size = cache_file.header_size(await self.read(PREFIX_BYTES))
        header = await asyncio.to_thread(cache_file.read_header, await self.read(size))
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

    snapshot: Description = await engine.ask(
        Fork(cache_id, cache_ids.new_id(engine.state.replica), STALL_SECONDS)
    )
    try:
        text, header = cache_file.write_header(
            cache_file.Cache(*snapshot.shape, snapshot.ttl_seconds, snapshot.lengths)
        )
        block, size = _take_block(engine, header), len(text) + header.data_bytes
        headers = [
            (b"content-type", safetensors.MEDIA_TYPE.encode()),
            (b"content-length", b"%d" % size),
            (b"content-disposition", b'attachment; filename="cache.safetensors"'),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_piece(text)
        digests = {name: hashlib.sha256() for name in header.entries if name != CHECKSUM}
        for name, digest in digests.items():
            for start, ref in _pieces(header.entries[name], block):
                await engine.ask(ReadTokens(snapshot.id, *cache_file.place_of(name), start, ref))
                piece = bytes(_view(engine, ref))  # the socket may keep it while the block is filled again
                await asyncio.gather(send_piece(piece), _hash(digest.update, piece))
    finally:
        await engine.discard(snapshot.id)
    # Sent last, so that a client that has the whole file finds the snapshot's pages free.
    checksum = header.checksum({name: digest.hexdigest() for name, digest in digests.items()})
    await send(body_message(checksum, more=False))


async def _receive_tensors(engine: EngineSession, upload: _BodyReader, cache_id: str, header: Header) -> None:
    block, digests, checksum = _take_block(engine, header), {}, b""
    for name, entry in header.entries.items():
        if name == CHECKSUM:
            checksum = await upload.read(entry.stop - entry.start)
            continue
        digest = hashlib.sha256()
        for start, ref in _pieces(entry, block):
            piece = _view(engine, ref)
            await upload.fill(piece)
            writing = engine.ask(WriteTokens(cache_id, *cache_file.place_of(name), start, ref))
            await asyncio.gather(writing, _hash(digest.update, piece))
        digests[name] = digest.hexdigest()
    await upload.require_end()
    if checksum != header.checksum(digests):
        raise cache_file.altered(f"its {CHECKSUM} checksum does not match its contents")


async def _hash(update: Callable[[bytes | memoryview], None], piece: bytes | memoryview) -> None:
    if len(piece) <= _MIN_PIECE_BYTES:
        update(piece)
    else:
        await asyncio.to_thread(update, piece)  # which releases the GIL


def _take_block(engine: EngineSession, header: Header) -> Block:
    """Room for a piece: at least one token, and little enough to leave a small queue to the others."""
    share = engine.state.settings.max_queue_bytes // 16
    wanted = min(max(share, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
    sizes = [(e.stop - e.start, e.shape[0]) for e in header.entries.values() if e.shape[0]]
    return engine.lease.take(max(max(min(size, wanted), size // tokens) for size, tokens in sizes))


def _pieces(entry: Entry, block: Block) -> Iterator[tuple[int, TensorRef]]:
    """Each piece's first token, and its place in the block."""
    tokens, *inner = entry.shape
    if tokens:
        token_bytes = (entry.stop - entry.start) // tokens
        step = block.size // token_bytes
        for start in range(0, tokens, step):
            count = min(step, tokens - start)
            yield start, TensorRef(block.offset, count * token_bytes, (count, *inner), entry.dtype)


def _view(engine: EngineSession, ref: TensorRef) -> memoryview:
    return engine.state.arena.view(Block(ref.offset, ref.size))
