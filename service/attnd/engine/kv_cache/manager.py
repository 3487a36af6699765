"""The KV cache manager: each cache's block tables and lengths, and its expiry. Nothing else changes them.

An append takes two phases, so that a failed or cancelled request changes nothing. `reserve` finds its pages,
a kernel writes past the layer's length, and `commit` moves the length; or `abort` frees the pages.

A cache must be pinned to be read, changed or forked, but not to be described or deleted.
"""

import contextlib
from collections.abc import Callable, Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np

from attnd.engine.kv_cache.cache import KVCache, Layer, LayerUpdate, table_bytes
from attnd.engine.kv_cache.columns import Ids
from attnd.engine.kv_cache.directory import CacheDirectory
from attnd.engine.kv_cache.page_registry import BlockTable
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import PAUSE, TaskCoroutine
from attnd.errors import ServiceError, cache_not_found
from attnd.ipc.commands import Create, Fork
from attnd.ipc.shared_state import SharedState
from attnd.tenants import ADMIN
from attnd_kernels.pages import PAGE_TOKENS, UNIT, Pages, PageTable
from attnd_kernels.spec.cached import CacheShape

PIECE_UPDATES = 64  # layers that are reserved, committed or cut between two pauses
MAX_RECOVERED_LAYERS = 1 << 16  # whose lengths one error lists


class ReservedUpdate(NamedTuple):
    """An update with its pages. Its tokens may be written, but nothing shows until it is committed."""

    update: LayerUpdate
    blocks: BlockTable | None  # the layer's new block table; None if its present one will do
    charge: int = 0  # bytes by which that table has grown

    @property
    def table(self) -> PageTable:
        return self.blocks.table if self.blocks else self.update.cache.table(self.update.layer)


class CacheObserver:
    """Hears of each event once it has happened."""

    def added(self, cache: KVCache) -> None:
        """Again when its import ends."""

    def changed(self, cache: KVCache) -> None:
        """Only for a cache that `is_whole`."""

    def truncated(self, cache: KVCache, length: int) -> None:
        """The tokens from `length` on are gone, or are other ones."""

    def deleted(self, cache: KVCache) -> None:
        """Or expired."""


class KVCacheManager:
    """A cache does not expire while it `is_busy` with a request."""

    def __init__(self, pool: PoolManager, is_busy: Callable[[KVCache], bool], shared: SharedState) -> None:
        self._pool_manager, self._registry, self._pool = pool, pool.registry, pool.pool
        self._is_busy = is_busy
        self.directory = CacheDirectory(shared)
        self.is_expiry_due = self.directory.is_expiry_due
        self.observers: list[CacheObserver] = []

    def get(self, tenant: int, cache_id: str) -> KVCache | None:
        cache = self.directory.by_id.get(cache_id)
        return cache if cache and cache.tenant == tenant else None

    def find(self, tenant: int, ids: Sequence[str], takes_recovered: bool = False) -> list[KVCache]:
        """A recovered cache counts as missing, unless the call is one that `takes_recovered`."""
        caches, missing, recovered, layers = [], [], {}, 0
        for cache_id in ids:
            if (cache := self.get(tenant, cache_id)) and (takes_recovered or not cache.is_recovered):
                caches.append(cache)
                continue
            missing.append(cache_id)
            if cache and (layers := layers + cache.layer_count) <= MAX_RECOVERED_LAYERS:
                recovered[cache_id] = cache.lengths()
        if missing:
            raise cache_not_found(missing, recovered)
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
        cache = KVCache(asked.new_id, tenant, pages, len(lengths), asked.ttl_seconds, None, asked.windows)
        layers = enumerate(zip(lengths, asked.starts or [0] * len(lengths), strict=True))
        if updates := [cache.update(layer, 0, length, start) for layer, (length, start) in layers if length]:
            yield from self.commit_in_pieces((yield from self.reserve(updates, "the import")))
            try:
                yield from self._zero_dropped_tokens(cache)
                self.directory.check_room(tenant, asked.name)  # others may have run meanwhile
            except BaseException:
                self._clear(cache)
                raise
        cache.name, cache.is_importing = None if asked.is_import else asked.name, asked.is_import
        self._add(cache)
        return cache

    def finish_import(self, cache: KVCache, ttl_seconds: float, name: str | None) -> None:
        self.directory.check_name(cache.tenant, name)
        self.directory.remove(cache)
        cache.ttl_seconds, cache.name, cache.is_importing = ttl_seconds, name, False
        self._add(cache)

    def adopt(self, cache: KVCache) -> None:
        """Takes in a cache from the state folder, whatever the budgets are now."""
        self._charge_tables(cache, sum(table_bytes(len(blocks.ids)) for blocks in cache.tables()))
        self.directory.add(cache)

    def fork(self, cache: KVCache, asked: Fork) -> TaskCoroutine[KVCache]:
        ttl_seconds = asked.snapshot_seconds or cache.ttl_seconds
        fork = KVCache(
            asked.new_id, cache.tenant, cache.pages, cache.layer_count, ttl_seconds, asked.name, cache.windows
        )
        if asked.snapshot_seconds is None:
            self.directory.check_room(cache.tenant, asked.name)
            yield from self._pool_manager.make_room(cache.tenant, cache.table_bytes, "the fork")
            self.directory.check_room(cache.tenant, asked.name)  # others may have run meanwhile
            self._charge_tables(fork, cache.table_bytes)
        else:
            fork.is_snapshot = True
        fork.layers = cache.layers.copy()
        for layer in fork.layers.values():
            layer.blocks.holders += 1
            layer.blocks.pinners += 1
        self._add(fork)
        return fork

    def delete(self, cache: KVCache) -> None:
        self.directory.remove(cache)
        self._clear(cache)
        for observer in self.observers:
            observer.deleted(cache)

    def expire(self, seconds: float) -> None:
        """Deletes idle caches for about that long. Thousands may expire together."""
        if self.is_expiry_due():
            for cache in self.directory.expired(self._is_busy, seconds):
                self.delete(cache)

    def truncate(self, cache: KVCache, length: int) -> TaskCoroutine[None]:
        """Cuts every layer to at most that length, which must not lie among its dropped tokens."""
        cut = [
            index
            for index, layer in cache.layers.items()
            if layer.length > length or layer.window_start > cache.window_start_after_cut(index, length)
        ]
        if not length:
            self._clear(cache)
        for first in range(0, len(cut) if length else 0, PIECE_UPDATES):
            if first:
                yield PAUSE
            self.commit([self._cut(cache, index, length) for index in cut[first : first + PIECE_UPDATES]])
        if cut or cache.is_recovered:
            self.report_truncated(cache, length)

    def _cut(self, cache: KVCache, index: int, length: int) -> ReservedUpdate:
        layer = cache.layers[index]
        update = cache.update(
            index, 0, min(length, layer.length), cache.window_start_after_cut(index, length)
        )
        is_shorter = update.page_count < len(layer.blocks.ids)
        return ReservedUpdate(
            update, self._add_table(cache, update.kept_pages().copy()) if is_shorter else None
        )

    def report_truncated(self, cache: KVCache, length: int) -> None:
        cache.changed = monotonic()
        for observer in self.observers:
            observer.truncated(cache, length)

    def try_reserve(self, update: LayerUpdate) -> tuple[ReservedUpdate, PageTable] | None:
        """As `reserve`, with its table. It never waits: None means a full pool, or a long wait."""
        cache, index, start, stop, _, gap = update
        if start % PAGE_TOKENS and (start - 1) // PAGE_TOKENS == (stop - 1) // PAGE_TOKENS:
            layer = cache.layers[index]
            blocks = layer.blocks
            is_shared = blocks.holders > 1 and blocks.is_shared_at(gap.close(start))
            if not is_shared and gap == layer.gap and not self._registry.is_shared(blocks.ids.item(-1)):
                # Most steps fit in a last page that no fork shares.
                return ReservedUpdate(update, None), blocks.table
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
        tenant, kept = updates[0].cache.tenant, [update.kept_pages() for update in updates]
        shared = [self._shared_pages(*each) for each in zip(updates, kept, strict=True)]
        charges = [max(_table_growth(update), 0) for update in updates]
        # New pages are only counted: an import's header may ask for billions.
        wanted = [
            (update.cache.pages.units, len(indices) + update.page_count - len(old))
            for update, old, indices in zip(updates, kept, shared, strict=True)
        ]
        fresh = yield from self._pool_manager.take(tenant, wanted, sum(charges), what)
        self._charge(tenant, sum(charges))

        reserved = []
        for update, old, indices, pages, charge in zip(updates, kept, shared, fresh, charges, strict=True):
            if not (len(pages) or _table_growth(update)):
                reserved.append(ReservedUpdate(update, None))
                continue
            ids = np.concatenate([old, pages[len(indices) :]])
            if indices:
                ids[indices] = pages[: len(indices)]
            reserved.append(ReservedUpdate(update, self._add_table(update.cache, ids), charge))
        return reserved

    def _copy_on_write(self, reserved: Sequence[ReservedUpdate]) -> TaskCoroutine[None]:
        """Fills each new page that takes the place of a shared one in which the update begins."""
        pool, step, copied = self._pool, max(self._pool_manager.piece_bytes // UNIT, 1), 0
        for update, blocks, _ in reserved:
            if not (blocks and update.start % PAGE_TOKENS):
                continue
            index, units = update.gap.close(update.start) // PAGE_TOKENS, blocks.units
            source, target = update.kept_pages().item(index), blocks.ids.item(index)
            for first in range(0, units if source != target else 0, step):
                if copied >= step:
                    copied = 0
                    yield PAUSE  # after which the pages may have moved
                count = min(units - first, step)
                content = pool.block(pool.starts.item(source) + first, count)
                pool.block(pool.starts.item(target) + first, count).copy_(content)
                copied += count

    def commit(self, reserved: Sequence[ReservedUpdate], is_append: bool = False) -> None:
        replaced, now, is_dirty = [], monotonic(), self._registry.is_dirty
        for update, blocks, charge in reserved:
            cache, index, start, stop, window_start, gap = update
            layer = cache.layers.get(index)
            if blocks:
                self._charge(cache.tenant, -charge)
                self._charge_tables(cache, _table_growth(update))
                cache.layers[index] = Layer(blocks, stop, window_start, gap)
                if layer:
                    replaced.append(layer.blocks)
            elif not layer or start == stop:
                continue
            elif layer.blocks.holders == 1:
                layer.length, layer.window_start, layer.gap = stop, window_start, gap
            else:
                cache.layers[index] = Layer(layer.blocks, stop, window_start, gap)
            if is_append:
                cache.last_starts[index] = start
                # Any later page is new, and so dirty already.
                is_dirty[cache.layers[index].blocks.ids.item(start // PAGE_TOKENS - gap.pages)] = True
            else:
                cache.last_starts.pop(index, None)
            cache.changed = now
            if cache.is_whole:
                for observer in self.observers:
                    observer.changed(cache)
        if replaced:
            self._registry.release(replaced)

    def commit_in_pieces(
        self, reserved: Sequence[ReservedUpdate], is_append: bool = False
    ) -> TaskCoroutine[None]:
        """It cannot fail, and the caches' queues keep other requests from seeing it half done."""
        for first in range(0, len(reserved), PIECE_UPDATES):
            if first:
                yield PAUSE
            self.commit(reserved[first : first + PIECE_UPDATES], is_append)

    def abort(self, reserved: Sequence[ReservedUpdate]) -> None:
        self._registry.release([each.blocks for each in reserved if each.blocks])
        for update, _, charge in reserved:
            self._charge(update.cache.tenant, -charge)

    def mark_written(self, blocks: BlockTable, first_slot: int, last_slot: int) -> None:
        """For tokens that were written other than by an append."""
        self._registry.is_dirty[blocks.ids[first_slot // PAGE_TOKENS : last_slot // PAGE_TOKENS + 1]] = True

    def _shared_pages(self, update: LayerUpdate, kept: Ids) -> list[int]:
        """The indices in `kept` of the pages that the update writes to and a fork shares."""
        if update.start == update.stop or not (layer := update.cache.layers.get(update.layer)):
            return []
        written = range(update.gap.close(update.start) // PAGE_TOKENS, len(kept))
        is_shared = layer.blocks.is_shared_at(layer.gap.close(update.start))
        return [n for n in written if is_shared or self._registry.is_shared(kept.item(n))]

    def _zero_dropped_tokens(self, cache: KVCache) -> TaskCoroutine[None]:
        """An import fills only the kept tokens. A NaN elsewhere in their pages could spoil a result."""
        sinks = cache.windows.sink_tokens
        for layer in cache.layers.values():
            for edge in (sinks, layer.window_start) if layer.window_start > sinks else ():
                if edge % PAGE_TOKENS:
                    yield PAUSE
                    start = layer.blocks.table.item(layer.gap.close(edge) // PAGE_TOKENS)
                    self._pool.block(start, layer.blocks.units).zero_()

    def _add(self, cache: KVCache) -> None:
        self.directory.add(cache)
        for observer in self.observers:
            observer.added(cache)

    def _add_table(self, cache: KVCache, ids: Ids) -> BlockTable:
        return self._registry.add_table(ids, cache.pages.units, cache.tenant)

    def _charge(self, tenant: int, size: int, is_pinned: bool = True) -> None:
        """Tables lie in the host's memory, but count as part of the device's pool while they are pinned."""
        self._registry.charge(tenant, size)
        if is_pinned:
            self._pool.charge(size)

    def _charge_tables(self, cache: KVCache, size: int) -> None:
        cache.table_bytes += size
        self._charge(cache.tenant, size, cache.is_pinned)

    def _clear(self, cache: KVCache) -> None:
        self._registry.release(cache.tables(), cache.is_pinned)
        self._charge_tables(cache, -cache.table_bytes)
        cache.layers, cache.last_starts = {}, {}


def _table_growth(update: LayerUpdate) -> int:
    layer = update.cache.layers.get(update.layer)
    before = table_bytes(len(layer.blocks.ids)) if layer else 0
    return (table_bytes(update.page_count) if update.stop else 0) - before
