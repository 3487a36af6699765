"""Export and import. A cache passes through one block of the arena, a piece at a time."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Iterator

from attnd.api import cache_ids, caches, options
from attnd.api.body import refuse_compressed
from attnd.api.exchange import Exchange
from attnd.engine.arena import Block, Slot
from attnd.engine.commands import Create, Description, Fork, ReadTokens, SetTtl, WriteTokens
from attnd.errors import ServiceError, too_large
from attnd.wire import cache_file, safetensors
from attnd.wire.cache_file import CHECKSUM, Header
from attnd.wire.safetensors import PREFIX_BYTES, Entry
from attnd_kernels.spec.ranges import LENGTH_LIMIT

STALL_SECONDS = 60.0  # a transfer that moves no piece for this long loses its pages

_MAX_PIECE_BYTES, _MIN_PIECE_BYTES = 4 << 20, 64 << 10


async def export_cache(exchange: Exchange) -> None:
    cache_id = exchange.cache_id()
    await exchange.fields(options.NOTHING)
    snapshot_id = cache_ids.new_id(exchange.service.replica)
    snapshot: Description = await exchange.ask(Fork(cache_id, snapshot_id, STALL_SECONDS))
    try:
        text, header = cache_file.write_header(
            cache_file.Cache(*snapshot.shape, snapshot.ttl_seconds, snapshot.lengths)
        )
        block = _take_block(exchange, header)
        headers = [
            (b"content-type", safetensors.MEDIA_TYPE.encode()),
            (b"content-length", b"%d" % (len(text) + header.data_bytes)),
        ]
        await exchange.send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_piece(exchange, text)
        digests = {}
        for name, entry in header.entries.items():
            if name != CHECKSUM:
                digests[name] = await _send_tensor(exchange, snapshot_id, name, entry, block)
    finally:
        await exchange.discard(snapshot_id)
    # Last, so that whoever has the whole file finds the snapshot's pages free.
    await exchange.send({"type": "http.response.body", "body": header.checksum(digests)})


async def import_cache(exchange: Exchange) -> None:
    exchange.service.require_staying()
    exchange.query(options.NOTHING)
    headers = dict(exchange.scope["headers"])
    refuse_compressed(headers)
    upload = _Upload(exchange.chunks())
    header = await upload.header(int(headers[b"content-length"]) if b"content-length" in headers else None)
    fields = header.cache._asdict()
    lengths = fields.pop("lengths")
    shape = caches.shape_of(options.validate(fields | {"layers": len(lengths)}, options.CREATE))
    if max(lengths) >= LENGTH_LIMIT:
        raise too_large(
            f"the cache file has a layer of {max(lengths)} tokens, but must have under {LENGTH_LIMIT}"
        )

    new_id = cache_ids.new_id(exchange.service.replica)
    await exchange.ask(Create(new_id, shape, STALL_SECONDS, lengths))
    try:
        await _receive_tensors(exchange, upload, new_id, header)
        new = await exchange.ask(SetTtl(new_id, header.cache.ttl_seconds))
    except BaseException as error:
        await exchange.discard(new_id)
        if isinstance(error, ServiceError) and error.code == "cache_not_found":
            cause = f"it stalled for {STALL_SECONDS:g} s, or the engine restarted"
            raise ServiceError("unavailable", f"the import lost its pages ({cause}): send it again") from None
        raise
    await caches.hand_over(exchange, new)


class _Upload:
    """A body, read by count."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self._read = self._size = 0  # the latter once the header has told it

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


async def _send_tensor(exchange: Exchange, cache_id: str, name: str, entry: Entry, block: Block) -> str:
    """Returns its SHA-256."""
    digest = hashlib.sha256()
    for start, slot in _pieces(entry, block):
        await exchange.ask(ReadTokens(cache_id, *cache_file.place_of(name), start, slot))
        piece = bytes(_view(exchange, slot))  # the socket may keep it while the block is filled again
        await asyncio.gather(_send_piece(exchange, piece), _hash(digest.update, piece))
    return digest.hexdigest()


async def _receive_tensors(exchange: Exchange, upload: _Upload, cache_id: str, header: Header) -> None:
    block, digests, checksum = _take_block(exchange, header), {}, b""
    for name, entry in header.entries.items():
        if name == CHECKSUM:
            checksum = await upload.read(entry.stop - entry.start)
            continue
        digest = hashlib.sha256()
        for start, slot in _pieces(entry, block):
            piece = _view(exchange, slot)
            await upload.fill(piece)
            writing = exchange.ask(WriteTokens(cache_id, *cache_file.place_of(name), start, slot))
            await asyncio.gather(writing, _hash(digest.update, piece))
        digests[name] = digest.hexdigest()
    await upload.require_end()
    if checksum != header.checksum(digests):
        raise cache_file.altered(f"its {CHECKSUM} checksum does not match its contents")


async def _send_piece(exchange: Exchange, piece: bytes) -> None:
    await exchange.send({"type": "http.response.body", "body": piece, "more_body": True})
    exchange.require_caller()


async def _hash(update: Callable[[bytes | memoryview], None], piece: bytes | memoryview) -> None:
    if len(piece) <= _MIN_PIECE_BYTES:
        update(piece)
    else:
        await asyncio.to_thread(update, piece)  # which releases the GIL


def _take_block(exchange: Exchange, header: Header) -> Block:
    """Room for a piece: at least one token, and little enough to leave a small queue to the others."""
    share = exchange.service.settings.max_queue_bytes // 16
    wanted = min(max(share, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
    sizes = [(e.stop - e.start, e.shape[0]) for e in header.entries.values() if e.shape[0]]
    return exchange.lease.take(max(max(min(size, wanted), size // tokens) for size, tokens in sizes))


def _pieces(entry: Entry, block: Block) -> Iterator[tuple[int, Slot]]:
    """Each piece's first token, and its place in the block."""
    tokens, *inner = entry.shape
    if tokens:
        token_bytes = (entry.stop - entry.start) // tokens
        step = block.size // token_bytes
        for start in range(0, tokens, step):
            count = min(step, tokens - start)
            yield start, Slot(block.offset, count * token_bytes, (count, *inner), entry.dtype)


def _view(exchange: Exchange, slot: Slot) -> memoryview:
    return exchange.service.queue.arena.view(Block(slot.offset, slot.size))
