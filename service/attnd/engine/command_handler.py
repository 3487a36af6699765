"""Carries out `ipc.commands`."""

import numpy as np

from attnd.engine.client_memory.registry import RegionRegistry
from attnd.engine.kv_cache.manager import KVCache, KVCacheManager, LayerUpdate, ReservedUpdate
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import PAUSE, TaskCoroutine, cancelled
from attnd.engine.transfers import Transfers
from attnd.errors import invalid, shown
from attnd.ipc import commands, request_flags
from attnd.ipc.arena import Arena
from attnd.ipc.commands import Description, Outcome
from attnd.ipc.messages import RunCommand
from attnd_kernels.pages import PAGE_TOKENS, PARTS, PageTable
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

    def handle(self, request: RunCommand) -> TaskCoroutine[Outcome]:
        command, residents = request.command, self._pool.residents
        # A delete runs even when it is cancelled, since it may be the clean-up after a client that left.
        if not request_flags.try_commit(self._memory, request.flags) and not isinstance(
            command, commands.Delete
        ):
            raise cancelled()
        match command:
            case commands.Create():
                limit_length("a layer", max(command.lengths))
                return (yield from self._caches.create(*command)).describe()
            case commands.UploadTensors(refs):
                yield from self._pool.keep((yield from self._transfers.load(refs, self._device)))
                self._transfers.await_loads()
            case commands.FindTensors(ids):
                residents.unpin(residents.pin(ids))
            case commands.DropTensor(tensor_id):
                residents.drop(tensor_id)
            case commands.Register(region):
                self._regions.register(region)
            case commands.Unregister(kind, name):
                yield from self._regions.unregister(kind, name)
            case commands.ListRegions(kind, name):
                return self._regions.describe(kind, name)
            case _:
                return (yield from self._on_cache(command, *self._caches.find([command.id])))
        return None

    def _on_cache(self, command: commands.CacheCommand, cache: KVCache) -> TaskCoroutine[Description | None]:
        match command:
            case commands.Delete():
                self._caches.delete(cache)
                return None
            case commands.Fork(_, new_id, snapshot_seconds):
                fork = self._caches.fork(cache, new_id, snapshot_seconds)
                return fork.describe()._replace(ttl_seconds=cache.ttl_seconds)
            case commands.SetTtl(_, ttl_seconds):
                self._caches.set_ttl(cache, ttl_seconds)
            case commands.Truncate(_, length, keep):
                yield from self._truncate(cache, length, keep)
            case commands.ReadTokens(_, layer, part, start, ref):
                yield PAUSE
                tokens = cache.pages.read(part, cache.table(layer), np.arange(start, start + ref.shape[0]))
                yield from self._transfers.store({part: ref}, {part: tokens})
                return None
            case commands.WriteTokens(_, layer, part, start, ref):
                yield PAUSE
                tokens = (yield from self._transfers.load({part: ref}, self._device))[part]
                cache.pages.write(part, cache.table(layer), np.arange(start, start + len(tokens)), tokens)
                self._transfers.await_loads()
                return None
        return cache.describe()

    def _truncate(self, cache: KVCache, length: int, keep: list[int]) -> TaskCoroutine[None]:
        for layer in range(cache.layer_count if keep else 0):
            if keep[-1] >= cache.length(layer):
                raise invalid(
                    f"keep holds {shown(keep[-1])}, but layer {layer} has only {cache.length(layer)} tokens: "
                    "every layer must hold those that are kept"
                )
        moving = [token for position, token in enumerate(keep, length) if token != position]
        stop = length + len(keep)
        if not moving:
            self._caches.truncate(cache, stop)
            return
        updates = [LayerUpdate(cache, layer, stop - len(moving), stop) for layer in cache.layers]
        reserved = yield from self._caches.reserve(updates, "keep")
        try:
            yield from self._move(cache, reserved, moving)
        except BaseException:
            self._caches.abort(reserved)
            raise
        self._caches.commit(reserved)

    def _move(self, cache: KVCache, reserved: list[ReservedUpdate], tokens: list[int]) -> TaskCoroutine[None]:
        """Moves the kept tokens in all layers at once. They only move down, so none is overwritten unread."""
        pages = cache.pages
        step = max(self._pool.piece_bytes // (pages.token_bytes * len(reserved)), 1)
        has_written = False
        try:
            for first in range(0, len(tokens), step):
                if first:
                    yield PAUSE
                piece = np.array(tokens[first : first + step])
                source = _concatenated([cache.table(each.update.layer) for each in reserved], piece)
                positions = reserved[0].update.start + first + np.arange(len(piece))
                target = _concatenated([each.table for each in reserved], positions)
                moved = [pages.read(part, *source) for part in PARTS]
                for part, values in zip(PARTS, moved, strict=True):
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
