"""The KV cache manager: each cache's block tables and lengths, and its expiry. Nothing else changes them.

An append takes two phases, so that a failed or cancelled request changes nothing. `reserve` finds its pages,
a kernel writes past the layer's length, and `commit` moves the length; or `abort` frees the pages.
"""

import contextlib
import heapq
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from attnd.engine.kv_cache.block_pool import BlockTable
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import PAUSE, TaskCoroutine
from attnd.errors import ServiceError, cache_not_found
from attnd.ipc.commands import MAX_CACHES, Description
from attnd_kernels.pages import PAGE_TOKENS, Pages, PageTable, pages_for
from attnd_kernels.spec.cached import CacheShape

LAYER_BYTES = 256  # about what a layer with any pages takes on the host, besides its table
PIECE_UPDATES = 1024  # reserved between two pauses

_NO_PAGES: PageTable = np.empty(0, np.int32)


@dataclass(slots=True)
class Layer:
    blocks: BlockTable
    length: int
    last_start: int | None = None  # where the last append began, until the layer next changes


@dataclass(slots=True, eq=False)
class KVCache:
    id: str
    pages: Pages
    layer_count: int
    ttl_seconds: float
    layers: dict[int, Layer] = field(default_factory=dict)  # only those that hold tokens
    used: float = field(default_factory=time.monotonic)

    def length(self, layer: int) -> int:
        return self.layers[layer].length if layer in self.layers else 0

    def table(self, layer: int) -> PageTable:
        return self.layers[layer].blocks.table if layer in self.layers else _NO_PAGES

    def describe(self) -> Description:
        lengths = [self.length(layer) for layer in range(self.layer_count)]
        return Description(self.id, self.pages.shape, self.ttl_seconds, lengths)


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

    @property
    def table(self) -> PageTable:
        return self.blocks.table if self.blocks else self.update.cache.table(self.update.layer)


class KVCacheManager:
    """A cache does not expire while it `is_busy` with a request. `on_count` is told the number of caches."""

    def __init__(
        self,
        pool_manager: PoolManager,
        is_busy: Callable[[str], bool],
        on_count: Callable[[int], None] = lambda count: None,
    ) -> None:
        self._pool_manager, self._pool, self.is_busy, self._on_count = (
            pool_manager,
            pool_manager.pool,
            is_busy,
            on_count,
        )
        self._all: dict[str, KVCache] = {}
        self.get = self._all.get
        self._deadlines: list[tuple[float, str]] = []  # a heap; an entry may be early, but never late

    def find(self, ids: Sequence[str]) -> list[KVCache]:
        try:
            return [self._all[cache_id] for cache_id in ids]
        except KeyError:
            raise cache_not_found([cache_id for cache_id in ids if cache_id not in self._all]) from None

    def pages(self, shape: CacheShape) -> Pages:
        return self._pool.pages(shape)

    def touch(self, cache_id: str) -> None:
        if cache := self._all.get(cache_id):
            cache.used = time.monotonic()

    def create(
        self, cache_id: str, shape: CacheShape, ttl_seconds: float, lengths: list[int]
    ) -> TaskCoroutine[KVCache]:
        self._limit_count()
        cache = KVCache(cache_id, self._pool.pages(shape), len(lengths), ttl_seconds)
        updates = [LayerUpdate(cache, layer, 0, length) for layer, length in enumerate(lengths) if length]
        self.commit((yield from self.reserve(updates, "the import")))
        return self._add(cache)

    def fork(self, cache: KVCache, cache_id: str, snapshot_seconds: float | None) -> KVCache:
        is_snapshot = snapshot_seconds is not None
        if not is_snapshot:
            self._limit_count()
            charge = sum(layer.blocks.charge for layer in cache.layers.values())
            self._pool_manager.make_room(charge, "the fork")
        fork = KVCache(cache_id, cache.pages, cache.layer_count, snapshot_seconds or cache.ttl_seconds)
        for index, layer in cache.layers.items():
            blocks, charge = layer.blocks, 0 if is_snapshot else layer.blocks.charge
            fork.layers[index] = Layer(self._pool.add_table(blocks.table, blocks.units, charge), layer.length)
        return self._add(fork)

    def delete(self, cache: KVCache) -> None:
        del self._all[cache.id]
        self._on_count(len(self._all))
        self._pool.release([layer.blocks for layer in cache.layers.values()])
        if len(self._deadlines) > 2 * len(self._all) + 1024:  # most are of deleted caches
            self._deadlines = [entry for entry in self._deadlines if entry[1] in self._all]
            heapq.heapify(self._deadlines)

    def truncate(self, cache: KVCache, length: int) -> None:
        """Cuts every layer to at most that length."""
        if not length:
            self._pool.release([layer.blocks for layer in cache.layers.values()])
            cache.layers.clear()
        for layer in cache.layers.values():
            if layer.length > length:
                layer.length, layer.last_start = length, None
                if pages_for(length) < len(layer.blocks.table):
                    self._pool.shorten(layer.blocks, pages_for(length), _table_bytes(length))

    def set_ttl(self, cache: KVCache, ttl_seconds: float) -> None:
        cache.ttl_seconds = ttl_seconds
        heapq.heappush(self._deadlines, (cache.used + ttl_seconds, cache.id))

    def expire(self) -> None:
        """Deletes the caches that have been idle for longer than their `ttl_seconds`."""
        now = time.monotonic()
        while self._deadlines and self._deadlines[0][0] <= now:
            if cache := self._all.get(heapq.heappop(self._deadlines)[1]):
                if self.is_busy(cache.id):
                    heapq.heappush(self._deadlines, (now + max(cache.ttl_seconds, 0.01), cache.id))
                elif cache.used + cache.ttl_seconds > now:
                    heapq.heappush(self._deadlines, (cache.used + cache.ttl_seconds, cache.id))
                else:
                    self.delete(cache)

    def try_reserve(self, update: LayerUpdate) -> ReservedUpdate | None:
        """As `reserve`, but it never waits: None means that the pool is full, or must be compacted first."""
        cache, layer, start, stop = update
        if start % PAGE_TOKENS:
            table = cache.table(layer)
            if len(table) == pages_for(stop) and not self._pool.is_shared(table.item(-1)):
                return ReservedUpdate(update, None)  # most steps fit in a last page that no fork shares
        with contextlib.closing(self._reserve([update], "the append")) as reserving:
            try:
                next(reserving)
            except StopIteration as done:
                return cast(ReservedUpdate, done.value[0])
            except ServiceError:
                pass
        return None

    def reserve(self, updates: Sequence[LayerUpdate], what: str) -> TaskCoroutine[list[ReservedUpdate]]:
        """Finds pages for all the updates, or raises `cache_full`. `commit` or `abort` must follow."""
        if len(updates) <= PIECE_UPDATES:
            return (yield from self._reserve(updates, what))
        reserved: list[ReservedUpdate] = []
        try:
            for first in range(0, len(updates), PIECE_UPDATES):
                yield PAUSE
                reserved += yield from self._reserve(updates[first : first + PIECE_UPDATES], what)
        except BaseException:
            self.abort(reserved)
            raise
        return reserved

    def _reserve(self, updates: Sequence[LayerUpdate], what: str) -> TaskCoroutine[list[ReservedUpdate]]:
        pool, shared = self._pool, [self._shared_pages(update) for update in updates]
        charges = [max(_table_bytes(u.stop) - _table_bytes(u.cache.length(u.layer)), 0) for u in updates]
        # New pages are only counted: an import's header may ask for billions.
        wanted = [
            (cache.pages.units, len(indices) + max(pages_for(stop) - len(cache.table(layer)), 0))
            for (cache, layer, _, stop), indices in zip(updates, shared, strict=True)
        ]
        fresh = yield from self._pool_manager.take(wanted, sum(charges), what)

        reserved, copies = [], []
        for update, indices, pages, charge in zip(updates, shared, fresh, charges, strict=True):
            old, units = update.cache.table(update.layer), update.cache.pages.units
            if not indices and len(old) == pages_for(update.stop):
                reserved.append(ReservedUpdate(update, None))
                continue
            table = np.concatenate([old[: pages_for(update.stop)], pages[len(indices) :]])
            if indices:
                table[indices] = pages[: len(indices)]
            reserved.append(ReservedUpdate(update, pool.add_table(table, units, charge)))
            if indices and indices[0] * PAGE_TOKENS < update.start:
                copies.append((pool.block(pages.item(0), units), pool.block(old.item(indices[0]), units)))
        for target, source in copies:  # copy on write
            target.copy_(source)
        return reserved

    def commit(self, reserved: Sequence[ReservedUpdate], is_append: bool = False) -> None:
        replaced = []
        for (cache, index, start, stop), blocks in reserved:
            if blocks:
                if index in cache.layers:
                    replaced.append(cache.layers.pop(index).blocks)
                cache.layers[index] = Layer(blocks, stop)
            if start < stop:
                layer = cache.layers[index]
                layer.length, layer.last_start = stop, start if is_append else None
        if replaced:
            self._pool.release(replaced)
        for update, blocks in reserved:
            if blocks:  # while reserved, it was charged only for its growth over the table that it replaces
                self._pool.charge(_table_bytes(update.stop) - blocks.charge)
                blocks.charge = _table_bytes(update.stop)

    def abort(self, reserved: Sequence[ReservedUpdate]) -> None:
        self._pool.release([each.blocks for each in reserved if each.blocks])

    def _shared_pages(self, update: LayerUpdate) -> list[int]:
        """The indices in the block table of the pages that the update writes to and a fork shares."""
        if update.start == update.stop:
            return []
        table, first = update.cache.table(update.layer), update.start // PAGE_TOKENS
        stop = min(pages_for(update.stop), len(table))
        return [n for n in range(first, stop) if self._pool.is_shared(table.item(n))]

    def _limit_count(self) -> None:
        if len(self._all) >= MAX_CACHES:
            raise ServiceError(
                "cache_full", f"this replica holds its limit of {MAX_CACHES} caches: delete one"
            )

    def _add(self, cache: KVCache) -> KVCache:
        self._all[cache.id] = cache
        self._on_count(len(self._all))
        self.set_ttl(cache, cache.ttl_seconds)
        return cache


def _table_bytes(length: int) -> int:
    return LAYER_BYTES + _NO_PAGES.itemsize * pages_for(length) if length else 0
