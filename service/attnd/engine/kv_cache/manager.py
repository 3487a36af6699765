"""The KV cache manager: each cache's block tables and lengths, and its expiry. Nothing else changes them.

An append takes two phases, so that a failed or cancelled request changes nothing. `reserve` finds its pages,
a kernel writes past the layer's length, and `commit` moves the length; or `abort` frees the pages.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from attnd.engine.kv_cache.block_pool import BlockTable
from attnd.engine.kv_cache.cache import KVCache, Layer, table_bytes
from attnd.engine.kv_cache.directory import CacheDirectory
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import PAUSE, TaskCoroutine
from attnd.errors import ServiceError, cache_not_found
from attnd.ipc.commands import Create, Fork
from attnd.ipc.shared_state import SharedState
from attnd.tenants import ADMIN
from attnd_kernels.pages import PAGE_TOKENS, UNIT, Pages, PageTable, pages_for
from attnd_kernels.spec.cached import CacheShape

PIECE_UPDATES = 64  # layers that are reserved, committed or cut between two pauses


class LayerUpdate(NamedTuple):
    """A layer of a cache is to end at the token `stop`, with new tokens from `start` on."""

    cache: KVCache
    layer: int
    start: int
    stop: int


class ReservedUpdate(NamedTuple):
    """An update with its pages. Its tokens may be written, but nothing shows until it is committed."""

    update: LayerUpdate
    blocks: BlockTable | None  # the layer's new block table; None if its present one will do
    charge: int = 0  # bytes by which that table has grown

    @property
    def table(self) -> PageTable:
        return self.blocks.table if self.blocks else self.update.cache.table(self.update.layer)


class KVCacheManager:
    """A cache does not expire while it `is_busy` with a request."""

    def __init__(self, pool: PoolManager, is_busy: Callable[[KVCache], bool], shared: SharedState) -> None:
        self._pool_manager, self._pool, self._is_busy = pool, pool.pool, is_busy
        self.directory = CacheDirectory(shared)
        self.is_expiry_due = self.directory.is_expiry_due

    def get(self, tenant: int, cache_id: str) -> KVCache | None:
        cache = self.directory.by_id.get(cache_id)
        return cache if cache and cache.tenant == tenant else None

    def find(self, tenant: int, ids: Sequence[str]) -> list[KVCache]:
        caches = [cache for cache_id in ids if (cache := self.get(tenant, cache_id))]
        if len(caches) < len(ids):
            raise cache_not_found([cache_id for cache_id in ids if not self.get(tenant, cache_id)])
        return caches

    def owner_of(self, cache_id: str) -> int:
        """The admin, who owns nothing, if there is no such cache."""
        cache = self.directory.by_id.get(cache_id)
        return cache.tenant if cache else ADMIN

    def pages(self, shape: CacheShape) -> Pages:
        return self._pool.pages(shape)

    def create(self, tenant: int, asked: Create) -> TaskCoroutine[KVCache]:
        self.directory.check_room(tenant, asked.name)
        pages, lengths = self._pool.pages(asked.shape), asked.lengths
        cache = KVCache(asked.new_id, tenant, pages, len(lengths), asked.ttl_seconds)
        if updates := [
            LayerUpdate(cache, layer, 0, length) for layer, length in enumerate(lengths) if length
        ]:
            yield from self.commit_in_pieces((yield from self.reserve(updates, "the import")))
            try:
                self.directory.check_room(tenant, asked.name)  # others may have run meanwhile
            except ServiceError:
                self._clear(cache)
                raise
        cache.name = None if asked.is_import else asked.name
        self.directory.add(cache)
        return cache

    def finish_import(self, cache: KVCache, ttl_seconds: float, name: str | None) -> None:
        self.directory.check_name(cache.tenant, name)
        self.directory.remove(cache)
        cache.ttl_seconds, cache.name = ttl_seconds, name
        self.directory.add(cache)

    def fork(self, cache: KVCache, asked: Fork) -> KVCache:
        ttl_seconds = asked.snapshot_seconds or cache.ttl_seconds
        fork = KVCache(asked.new_id, cache.tenant, cache.pages, cache.layer_count, ttl_seconds, asked.name)
        if asked.snapshot_seconds is None:
            self.directory.check_room(cache.tenant, asked.name)
            self._pool_manager.make_room(cache.tenant, cache.table_bytes, "the fork")
            self._charge_tables(fork, cache.table_bytes)
        else:
            fork.is_snapshot = True
        fork.layers = cache.layers.copy()
        for layer in fork.layers.values():
            layer.blocks.holders += 1
        self.directory.add(fork)
        return fork

    def delete(self, cache: KVCache) -> None:
        self.directory.remove(cache)
        self._clear(cache)

    def expire(self, seconds: float) -> None:
        """Deletes idle caches for about that long. Thousands may expire together."""
        if self.is_expiry_due():
            for cache in self.directory.expired(self._is_busy, seconds):
                self.delete(cache)

    def truncate(self, cache: KVCache, length: int) -> TaskCoroutine[None]:
        """Cuts every layer to at most that length."""
        if not length:
            self._clear(cache)
        longer = [index for index, layer in cache.layers.items() if layer.length > length]
        for first in range(0, len(longer), PIECE_UPDATES):
            if first:
                yield PAUSE
            cuts = []
            for index in longer[first : first + PIECE_UPDATES]:
                table, count = cache.table(index), pages_for(length)
                blocks = self._add_table(cache, table[:count].copy()) if count < len(table) else None
                cuts.append(ReservedUpdate(LayerUpdate(cache, index, 0, length), blocks))
            self.commit(cuts)

    def try_reserve(self, update: LayerUpdate) -> tuple[ReservedUpdate, PageTable] | None:
        """As `reserve`, with its table. It never waits: None means a full pool, or a long wait."""
        cache, layer, start, stop = update
        if start % PAGE_TOKENS:
            blocks = cache.layers[layer].blocks
            table = blocks.table
            if (
                len(table) == pages_for(stop)
                and blocks.holders == 1
                and not self._pool.is_shared(table.item(-1))
            ):
                # Most steps fit in a last page that no fork shares.
                return ReservedUpdate(update, None), table
        with contextlib.closing(self.reserve([update], "the append")) as reserving:
            try:
                next(reserving)
            except StopIteration as done:
                return done.value[0], done.value[0].table
            except ServiceError:
                pass
        return None

    def reserve(self, updates: Sequence[LayerUpdate], what: str) -> TaskCoroutine[list[ReservedUpdate]]:
        """Finds pages for one tenant's updates, or raises `cache_full`. `commit` or `abort` must follow."""
        reserved: list[ReservedUpdate] = []
        try:
            for first in range(0, len(updates), PIECE_UPDATES):
                if first:
                    yield PAUSE
                reserved += yield from self._reserve(updates[first : first + PIECE_UPDATES], what)
                yield from self._copy_on_write(reserved[first:])
        except BaseException:
            self.abort(reserved)
            raise
        return reserved

    def _reserve(self, updates: Sequence[LayerUpdate], what: str) -> TaskCoroutine[list[ReservedUpdate]]:
        tenant, shared = updates[0].cache.tenant, [self._shared_pages(update) for update in updates]
        charges = [max(table_bytes(u.stop) - table_bytes(u.cache.length(u.layer)), 0) for u in updates]
        # New pages are only counted: an import's header may ask for billions.
        wanted = [
            (cache.pages.units, len(indices) + max(pages_for(stop) - len(cache.table(layer)), 0))
            for (cache, layer, _, stop), indices in zip(updates, shared, strict=True)
        ]
        fresh = yield from self._pool_manager.take(tenant, wanted, sum(charges), what)
        self._pool.charge(tenant, sum(charges))

        reserved = []
        for update, indices, pages, charge in zip(updates, shared, fresh, charges, strict=True):
            old = update.cache.table(update.layer)
            if not indices and len(old) == pages_for(update.stop):
                reserved.append(ReservedUpdate(update, None))
                continue
            table = np.concatenate([old[: pages_for(update.stop)], pages[len(indices) :]])
            if indices:
                table[indices] = pages[: len(indices)]
            reserved.append(ReservedUpdate(update, self._add_table(update.cache, table), charge))
        return reserved

    def _copy_on_write(self, reserved: Sequence[ReservedUpdate]) -> TaskCoroutine[None]:
        """Fills each new page that takes the place of a shared one in which the update begins."""
        pool, step, copied = self._pool, max(self._pool_manager.piece_bytes // UNIT, 1), 0
        for (cache, layer, start, _), blocks, _ in reserved:
            index, units = start // PAGE_TOKENS, cache.pages.units
            if not (blocks and start % PAGE_TOKENS) or blocks.table[index] == cache.table(layer)[index]:
                continue
            for first in range(0, units, step):
                if copied >= step:
                    copied = 0
                    yield PAUSE  # after which the pages may have moved
                count = min(units - first, step)
                source = pool.block(cache.table(layer).item(index) + first, count)
                pool.block(blocks.table.item(index) + first, count).copy_(source)
                copied += count

    def commit(self, reserved: Sequence[ReservedUpdate], is_append: bool = False) -> None:
        replaced = []
        for (cache, index, start, stop), blocks, charge in reserved:
            layer = cache.layers.get(index)
            if blocks:
                self._pool.charge(cache.tenant, -charge)
                self._charge_tables(cache, table_bytes(stop) - table_bytes(cache.length(index)))
                cache.layers[index] = Layer(blocks, stop)
                if layer:
                    replaced.append(layer.blocks)
            elif not layer or start == stop:
                continue
            elif layer.blocks.holders == 1:
                layer.length = stop
            else:
                cache.layers[index] = Layer(layer.blocks, stop)
            if is_append:
                cache.last_starts[index] = start
            else:
                cache.last_starts.pop(index, None)
        if replaced:
            self._pool.release(replaced)

    def commit_in_pieces(
        self, reserved: Sequence[ReservedUpdate], is_append: bool = False
    ) -> TaskCoroutine[None]:
        """It cannot fail, and the caches' queues keep other requests from seeing it half done."""
        for first in range(0, len(reserved), PIECE_UPDATES):
            if first:
                yield PAUSE
            self.commit(reserved[first : first + PIECE_UPDATES], is_append)

    def abort(self, reserved: Sequence[ReservedUpdate]) -> None:
        self._pool.release([each.blocks for each in reserved if each.blocks])
        for update, _, charge in reserved:
            self._pool.charge(update.cache.tenant, -charge)

    def _shared_pages(self, update: LayerUpdate) -> list[int]:
        """The indices in the block table of the pages that the update writes to and a fork shares."""
        if update.start == update.stop or not (layer := update.cache.layers.get(update.layer)):
            return []
        table = layer.blocks.table
        written = range(update.start // PAGE_TOKENS, min(pages_for(update.stop), len(table)))
        return [n for n in written if layer.blocks.holders > 1 or self._pool.is_shared(table.item(n))]

    def _add_table(self, cache: KVCache, table: PageTable) -> BlockTable:
        return self._pool.add_table(table, cache.pages.units, cache.tenant)

    def _charge_tables(self, cache: KVCache, size: int) -> None:
        cache.table_bytes += size
        self._pool.charge(cache.tenant, size)

    def _clear(self, cache: KVCache) -> None:
        self._pool.release([layer.blocks for layer in cache.layers.values()])
        self._charge_tables(cache, -cache.table_bytes)
        cache.layers, cache.last_starts = {}, {}
