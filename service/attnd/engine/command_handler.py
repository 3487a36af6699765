"""Carries out `ipc.commands`."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from attnd.engine.client_memory.registry import RegionRegistry
from attnd.engine.cost_model import COST_MODELS, ITEM_SECONDS
from attnd.engine.execution.executor import PIECE_TOKENS
from attnd.engine.kv_cache.cache import KVCache
from attnd.engine.kv_cache.manager import PIECE_UPDATES, KVCacheManager, LayerUpdate, ReservedUpdate
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import PAUSE, Enqueue, TaskCoroutine, cancelled
from attnd.engine.transfers import Transfers
from attnd.errors import invalid, shown
from attnd.ipc import commands, request_flags
from attnd.ipc.arena import Arena
from attnd.ipc.commands import Description, Outcome, TokenSpan
from attnd.ipc.messages import RunCommand
from attnd_kernels.pages import PAGE_TOKENS, PageTable
from attnd_kernels.spec.lengths import limit_length
from attnd_kernels.spec.ranges import Ints


class CommandHandler:
    def __init__(
        self,
        arena: Arena,
        pool: PoolManager,
        caches: KVCacheManager,
        transfers: Transfers,
        regions: RegionRegistry,
    ) -> None:
        self._memory, self._pool, self._caches, self._transfers = arena.memory, pool, caches, transfers
        self._device = pool.pool.memory.device
        self._regions = regions

    def handle(self, request: RunCommand, tenant: int) -> TaskCoroutine[Outcome]:
        command, residents = request.command, self._pool.residents
        may_commit = request_flags.try_commit(self._memory, request.flags)
        # A delete runs even when it is cancelled, since it may be the clean-up after a client that left.
        if not (may_commit or isinstance(command, commands.Delete)):
            raise cancelled()
        match command:
            case commands.Create():
                limit_length("a layer", max(command.lengths))
                return (yield from self._caches.create(tenant, command)).describe()
            case commands.ListCaches():
                yield Enqueue(command.limit * ITEM_SECONDS)
                return self._caches.directory.listing(tenant, command)
            case commands.UploadTensors(refs):
                yield from self._pool.make_resident(
                    tenant, (yield from self._transfers.load(refs, self._device))
                )
                self._transfers.await_loads()
            case commands.FindTensors(ids):
                residents.unpin(residents.pin(tenant, ids))
            case commands.DropTensor(tensor_id):
                residents.drop(tenant, tensor_id)
            case commands.Register(region):
                self._regions.register(tenant, region)
            case commands.Unregister(kind, name):
                yield from self._regions.unregister(tenant, kind, name)
            case commands.ListRegions(kind, name):
                return self._regions.describe(tenant, kind, name)
            case _:
                return (yield from self._on_cache(command, *self._caches.find(tenant, [command.id])))
        return None

    def _on_cache(self, command: commands.CacheCommand, cache: KVCache) -> TaskCoroutine[Description | None]:
        match command:
            case commands.Delete():
                self._caches.delete(cache)
                return None
            case commands.Fork():
                return self._caches.fork(cache, command).describe()._replace(ttl_seconds=cache.ttl_seconds)
            case commands.FinishImport(_, ttl_seconds, name):
                self._caches.finish_import(cache, ttl_seconds, name)
            case commands.Truncate(_, length, keep):
                yield from self._truncate(cache, length, keep)
            case commands.ReadTokens(_, spans):
                yield self._enqueue_copy(spans)
                for layer, part, start, ref in spans:
                    tokens = cache.pages.read(
                        part, cache.table(layer), np.arange(start, start + ref.shape[0])
                    )
                    yield from self._transfers.store({part: ref}, {part: tokens})
                    yield PAUSE
                return None
            case commands.WriteTokens(_, spans):
                yield self._enqueue_copy(spans)
                for layer, part, start, ref in spans:
                    tokens = (yield from self._transfers.load({part: ref}, self._device))[part]
                    cache.pages.write(part, cache.table(layer), np.arange(start, start + len(tokens)), tokens)
                    yield PAUSE
                self._transfers.await_loads()
                return None
        return cache.describe()

    def _enqueue_copy(self, spans: Sequence[TokenSpan]) -> Enqueue:
        size = sum(span.tokens.size for span in spans)
        return Enqueue(len(spans) * ITEM_SECONDS + size / COST_MODELS[self._device.type].copy_bytes)

    def _truncate(self, cache: KVCache, length: int, keep: list[int]) -> TaskCoroutine[None]:
        for layer in range(cache.layer_count if keep else 0):
            if keep[-1] >= cache.length(layer):
                raise invalid(
                    f"keep holds {shown(keep[-1])}, but layer {layer} has only {cache.length(layer)} tokens: "
                    "every layer must hold those that are kept"
                )
        moving = np.array(keep, np.int64)
        moving = moving[moving != np.arange(length, length + len(keep))]
        stop = length + len(keep)
        if not len(moving):
            yield from self._caches.truncate(cache, stop)
            return
        updates = [LayerUpdate(cache, layer, stop - len(moving), stop) for layer in cache.layers]
        reserved = yield from self._caches.reserve(updates, "keep")
        try:
            yield from self._move(cache, reserved, moving)
        except BaseException:
            self._caches.abort(reserved)
            raise
        yield from self._caches.commit_in_pieces(reserved)

    def _move(self, cache: KVCache, reserved: list[ReservedUpdate], tokens: Ints) -> TaskCoroutine[None]:
        """Moves the kept tokens, many layers at a time. They only move down, so none is lost unread."""
        pages, has_written = cache.pages, False
        most = min(max(self._pool.piece_bytes // pages.token_bytes, 1), PIECE_TOKENS)
        layers = min(len(reserved), most, PIECE_UPDATES)
        pieces = product(range(0, len(reserved), layers), range(0, len(tokens), most // layers))
        try:
            for first_layer, first in pieces:
                if has_written:
                    yield PAUSE
                some = reserved[first_layer : first_layer + layers]
                piece = tokens[first : first + most // layers]
                source = _concatenated([cache.table(each.update.layer) for each in some], piece)
                positions = some[0].update.start + first + np.arange(len(piece))
                target = _concatenated([each.table for each in some], positions)
                moved = [pages.read(part, *source) for part in pages.parts]
                for part, values in zip(pages.parts, moved, strict=True):
                    pages.write(part, *target, values)
                    has_written = True
        except Exception:
            if has_written:  # a lost cache is better than one that is half moved
                self._caches.delete(cache)
            raise


def _concatenated(tables: list[PageTable], tokens: Ints) -> tuple[PageTable, Ints]:
    """Several layers' block tables as one, and the positions in it of those tokens of each layer."""
    starts = np.cumsum([0, *map(len, tables[:-1])]) * PAGE_TOKENS
    return np.concatenate(tables), (starts[:, None] + tokens).ravel()
