"""The caches: their layers' page tables and lengths, and when they expire."""

import heapq
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from attnd.engine.commands import MAX_CACHES, Description
from attnd.engine.pool import Holding
from attnd.engine.store import Store
from attnd.engine.tasks import PAUSE, Steps
from attnd.errors import ServiceError, cache_not_found
from attnd_kernels.pages import PAGE_TOKENS, Pages, PageTable, pages_for
from attnd_kernels.spec.cached import CacheShape

LAYER_BYTES = 256  # about what a layer with any pages takes on the host, besides its table
PIECE_CHANGES = 1024  # drafted without a pause

_NO_PAGES: PageTable = np.empty(0, np.int32)


@dataclass(slots=True)
class Layer:
    holding: Holding
    length: int
    last_start: int | None = None  # of the last append, while that is the last change


@dataclass(slots=True, eq=False)
class Cache:
    id: str
    pages: Pages
    layer_count: int
    ttl_seconds: float
    layers: dict[int, Layer] = field(default_factory=dict)  # those that hold tokens
    used: float = field(default_factory=time.monotonic)

    def length(self, layer: int) -> int:
        return self.layers[layer].length if layer in self.layers else 0

    def table(self, layer: int) -> PageTable:
        return self.layers[layer].holding.table if layer in self.layers else _NO_PAGES

    def describe(self) -> Description:
        lengths = [self.length(layer) for layer in range(self.layer_count)]
        return Description(self.id, self.pages.shape, self.ttl_seconds, lengths)


class Change(NamedTuple):
    """A layer is to end at `stop`, with new tokens from `start` on."""

    cache: Cache
    layer: int
    start: int
    stop: int


class Draft(NamedTuple):
    """A change with its pages, whose new tokens may be written. Nothing shows until it is published."""

    change: Change
    holding: Holding | None  # None if the layer's own pages will do

    @property
    def table(self) -> PageTable:
        return self.holding.table if self.holding else self.change.cache.table(self.change.layer)


class Caches:
    """A cache does not expire while it `is_busy` with an order. `post` is told how many there are."""

    def __init__(
        self, store: Store, is_busy: Callable[[str], bool], post: Callable[[int], None] = lambda count: None
    ) -> None:
        self._store, self._pool, self._is_busy, self._post = store, store.pool, is_busy, post
        self._all: dict[str, Cache] = {}
        self.get = self._all.get
        self._deadlines: list[tuple[float, str]] = []  # a heap; none is later than its cache's true one

    def find(self, ids: Sequence[str]) -> list[Cache]:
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
    ) -> Steps[Cache]:
        self._limit_count()
        cache = Cache(cache_id, self._pool.pages(shape), len(lengths), ttl_seconds)
        changes = [Change(cache, layer, 0, length) for layer, length in enumerate(lengths) if length]
        self.publish((yield from self.draft(changes, "the import")))
        return self._add(cache)

    def fork(self, cache: Cache, cache_id: str, snapshot_seconds: float | None) -> Cache:
        is_snapshot = snapshot_seconds is not None
        if not is_snapshot:
            self._limit_count()
            self._store.make_room(sum(layer.holding.charge for layer in cache.layers.values()), "the fork")
        fork = Cache(cache_id, cache.pages, cache.layer_count, snapshot_seconds or cache.ttl_seconds)
        for index, layer in cache.layers.items():
            held, charge = layer.holding, 0 if is_snapshot else layer.holding.charge
            fork.layers[index] = Layer(self._pool.hold(held.table, held.units, charge), layer.length)
        return self._add(fork)

    def delete(self, cache: Cache) -> None:
        del self._all[cache.id]
        self._post(len(self._all))
        self._pool.release([layer.holding for layer in cache.layers.values()])
        if len(self._deadlines) > 2 * len(self._all) + 1024:  # most are of deleted caches
            self._deadlines = [entry for entry in self._deadlines if entry[1] in self._all]
            heapq.heapify(self._deadlines)

    def cut(self, cache: Cache, length: int) -> None:
        """Every layer, to at most that length."""
        if not length:
            self._pool.release([layer.holding for layer in cache.layers.values()])
            cache.layers.clear()
        for layer in cache.layers.values():
            if layer.length > length:
                layer.length, layer.last_start = length, None
                if pages_for(length) < len(layer.holding.table):
                    self._pool.shorten(layer.holding, pages_for(length), _table_bytes(length))

    def set_ttl(self, cache: Cache, ttl_seconds: float) -> None:
        cache.ttl_seconds = ttl_seconds
        heapq.heappush(self._deadlines, (cache.used + ttl_seconds, cache.id))

    def expire(self) -> None:
        """Deletes those that have stood idle for too long."""
        now = time.monotonic()
        while self._deadlines and self._deadlines[0][0] <= now:
            if cache := self._all.get(heapq.heappop(self._deadlines)[1]):
                if self._is_busy(cache.id):
                    heapq.heappush(self._deadlines, (now + max(cache.ttl_seconds, 0.01), cache.id))
                elif cache.used + cache.ttl_seconds > now:
                    heapq.heappush(self._deadlines, (cache.used + cache.ttl_seconds, cache.id))
                else:
                    self.delete(cache)

    def owns_tail(self, layer: Layer, pages: int) -> bool:
        """Whether the layer has that many pages, and no other cache has its last."""
        table = layer.holding.table
        return len(table) == pages and not self._pool.is_shared(table.item(-1))

    def draft(self, changes: Sequence[Change], what: str) -> Steps[list[Draft]]:
        """Finds pages for all the changes, or raises `cache_full`. `publish` or `discard` must follow."""
        if len(changes) <= PIECE_CHANGES:
            return (yield from self._draft(changes, what))
        drafts: list[Draft] = []
        try:
            for first in range(0, len(changes), PIECE_CHANGES):
                yield PAUSE
                drafts += yield from self._draft(changes[first : first + PIECE_CHANGES], what)
        except BaseException:
            self.discard(drafts)
            raise
        return drafts

    def _draft(self, changes: Sequence[Change], what: str) -> Steps[list[Draft]]:
        pool, shared = self._pool, [self._shared_pages(change) for change in changes]
        charges = [max(_table_bytes(c.stop) - _table_bytes(c.cache.length(c.layer)), 0) for c in changes]
        # New pages are only counted: an import's header may ask for billions.
        wanted = [
            (cache.pages.units, len(places) + max(pages_for(stop) - len(cache.table(layer)), 0))
            for (cache, layer, _, stop), places in zip(changes, shared, strict=True)
        ]
        fresh = yield from self._store.take(wanted, sum(charges), what)

        drafts, copies = [], []
        for change, places, pages, charge in zip(changes, shared, fresh, charges, strict=True):
            old, units = change.cache.table(change.layer), change.cache.pages.units
            if not places and len(old) == pages_for(change.stop):
                drafts.append(Draft(change, None))
                continue
            table = np.concatenate([old[: pages_for(change.stop)], pages[len(places) :]])
            if places:
                table[places] = pages[: len(places)]
            drafts.append(Draft(change, pool.hold(table, units, charge)))
            if places and places[0] * PAGE_TOKENS < change.start:
                copies.append((pool.block(pages.item(0), units), pool.block(old.item(places[0]), units)))
        for target, source in copies:
            target.copy_(source)
        return drafts

    def publish(self, drafts: Sequence[Draft], is_append: bool = False) -> None:
        replaced = []
        for (cache, index, start, stop), holding in drafts:
            if holding:
                if index in cache.layers:
                    replaced.append(cache.layers.pop(index).holding)
                cache.layers[index] = Layer(holding, stop)
            if start < stop:
                layer = cache.layers[index]
                layer.length, layer.last_start = stop, start if is_append else None
        if replaced:
            self._pool.release(replaced)
        for change, holding in drafts:
            if holding:  # until now it counted only for what it adds to the one that it replaces
                self._pool.count(_table_bytes(change.stop) - holding.charge)
                holding.charge = _table_bytes(change.stop)

    def discard(self, drafts: Sequence[Draft]) -> None:
        self._pool.release([draft.holding for draft in drafts if draft.holding])

    def _shared_pages(self, change: Change) -> list[int]:
        """The places in the table that will be written to, and have a page that another cache has too."""
        if change.start == change.stop:
            return []
        table, first, stop = (
            change.cache.table(change.layer),
            change.start // PAGE_TOKENS,
            pages_for(change.stop),
        )
        return [n for n in range(first, min(stop, len(table))) if self._pool.is_shared(table.item(n))]

    def _limit_count(self) -> None:
        if len(self._all) >= MAX_CACHES:
            raise ServiceError(
                "cache_full", f"this replica holds its limit of {MAX_CACHES} caches: delete one"
            )

    def _add(self, cache: Cache) -> Cache:
        self._all[cache.id] = cache
        self._post(len(self._all))
        self.set_ttl(cache, cache.ttl_seconds)
        return cache


def _table_bytes(length: int) -> int:
    return LAYER_BYTES + _NO_PAGES.itemsize * pages_for(length) if length else 0
