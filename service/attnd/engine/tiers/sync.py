"""Keeps the state folder up with the caches.

A changed cache is saved periodically: a snapshot holds its block tables, its dirty pages are written and
flushed, and only then does its record replace the last. Appends go on meanwhile, past the snapshot's tokens
and in the same pages. Once the cache has stopped changing, its record is called *whole*.

A record is always a prefix of the cache, if it is cut where its header says. So an append needs no word to
the disk, but for the first: that one *marks* the record as no longer whole. A truncate marks its length, and
a delete removes the record. A call is answered only once its mark is on the disk.
"""

import zlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import NamedTuple

import numpy as np

from attnd.engine.kv_cache.cache import KVCache
from attnd.engine.kv_cache.columns import Ids, joined
from attnd.engine.kv_cache.directory import CacheDirectory
from attnd.engine.kv_cache.manager import CacheObserver
from attnd.engine.kv_cache.page_registry import BlockTable, PageRegistry
from attnd.engine.task import PAUSE, TaskCoroutine, WaitUntil, sleep
from attnd.engine.tiers.disk import DiskBlocks
from attnd.engine.tiers.health import RETRY_SECONDS, DiskHealth
from attnd.engine.tiers.index import Index
from attnd.engine.tiers.mover import PageMover
from attnd.engine.tiers.records import LAYER, NO_APPEND, PAGE, Header, Tables
from attnd.ipc.shared_state import RECOVERED_CACHES, UNSAVED_SINCE, SharedState

# As shares of --sync-seconds: the time between saves, and the idle time after which a cache is called whole.
# Their sum leaves a fifth for the writing itself.
PERIOD, SETTLING = 2 / 3, 1 / 8
# A batch ends at either. Until it is written, it keeps the pages that a truncate or a delete would free.
BATCH_BYTES, BATCH_LAYERS = 64 << 20, 4096


class Saved(NamedTuple):
    """A cache's record, as the index has it or is about to."""

    header: Header
    blocks: Ids
    longest: int  # of its layers
    changed: float  # the cache's, when its snapshot was taken


@dataclass(slots=True)
class Snapshot:
    cache: KVCache
    tables: list[BlockTable]
    ids: Ids
    layers: list[tuple[int, ...]]  # as `records.LAYER`
    changed: float
    truncated_to: int | None = None


class StateSync(CacheObserver):
    def __init__(
        self,
        registry: PageRegistry,
        directory: CacheDirectory,
        mover: PageMover,
        disk: DiskBlocks,
        index: Index,
        health: DiskHealth,
        shared: SharedState,
        sync_seconds: float,
    ) -> None:
        self._registry, self._directory, self._mover, self._disk = registry, directory, mover, disk
        self._index, self._health, self._shared, self._seconds = index, health, shared, sync_seconds
        self.tenant_names: Sequence[str] = ()  # by id
        self.saved: dict[str, Saved] = {}  # by cache id
        # The caches to be saved or called whole, each with when it was last up to date; oldest first.
        self._queue: OrderedDict[str, float] = OrderedDict()
        self._snapshots: dict[str, Snapshot] = {}
        self._batch: dict[str, float] = {}  # what is being saved, as it stood in the queue
        self._batches = 0
        self._due_before, self._is_closing = 0.0, False

    def added(self, cache: KVCache) -> None:
        if not (cache.is_snapshot or cache.is_importing):
            self._enqueue(cache)

    def changed(self, cache: KVCache) -> None:
        self._mark(cache, self.saved[cache.id].header)

    def truncated(self, cache: KVCache, length: int) -> None:
        self._end_recovery(cache)
        if snapshot := self._snapshots.get(cache.id):
            snapshot.truncated_to = _least(snapshot.truncated_to, length)
        if saved := self.saved.get(cache.id):
            header = saved.header
            if length < _least(header.truncated_to, saved.longest):
                self._mark(cache, header._replace(truncated_to=length))
            elif header.is_whole:
                self._mark(cache, header)
        self.added(cache)

    def deleted(self, cache: KVCache) -> None:
        self._end_recovery(cache)
        self._queue.pop(cache.id, None)
        self._publish_lag()
        if saved := self.saved.pop(cache.id, None):
            cache.mark = self._index.put(cache.id, None)
            self._index.retire(saved.blocks)

    def snapshots_end(self) -> WaitUntil | None:
        return WaitUntil(partial(self._has_batch_ended, self._batches)) if self._snapshots else None

    def hurry(self) -> None:
        """Saves every change so far without waiting for its time."""
        self._due_before = monotonic()

    def close(self) -> TaskCoroutine[int]:
        """Saves all, once no request is left. Returns how many caches the disk would not take whole."""
        self._is_closing, failures = True, self._health.failures
        now, caches = monotonic(), self._directory.by_id  # from now on the server is down, and no cache idle
        self._directory.stop_expiry()

        def has_failed() -> bool:
            return self._health.failures > failures + 1  # one may have been under way

        yield WaitUntil(lambda: not (self._queue or self._batch) or has_failed())
        write = self._index.put_idle_times({each: now - caches[each].used for each in self.saved})
        yield WaitUntil(lambda: self._index.written >= write or has_failed())
        if self._index.written < write:
            return max(len(self._queue.keys() | self._batch.keys()), "index" in self._health.failing)
        yield from self._index.checkpoint()
        return len(self._queue)

    def run(self) -> TaskCoroutine[None]:
        while True:
            yield WaitUntil(self._is_due)
            try:
                write = yield from self._save_batch()
            finally:
                tables = [blocks for snapshot in self._snapshots.values() for blocks in snapshot.tables]
                self._registry.release_snapshots(tables)
                self._snapshots, self._batches = {}, self._batches + 1
            if write is None:
                for cache_id, since in reversed(self._batch.items()):
                    if cache_id in self._queue:
                        self._queue[cache_id] = since
                        self._queue.move_to_end(cache_id, last=False)
                yield sleep(RETRY_SECONDS)
            else:
                yield WaitUntil(partial(self._is_written, write))
            self._batch = {}
            self._publish_lag()

    def _is_due(self) -> bool:
        for since in self._queue.values():
            is_late = since + PERIOD * self._seconds <= monotonic()
            return is_late or self._is_closing or since < self._due_before
        return False

    def _save_batch(self) -> TaskCoroutine[int | None]:
        """Returns the number of the index's write that completes it, or None if the disk failed."""
        registry, caches, size, layers = self._registry, self._directory.by_id, 0, 0
        while self._is_due() and size < BATCH_BYTES and layers < BATCH_LAYERS:
            if (cache := caches[next(iter(self._queue))]).id in self._batch:
                break
            self._batch[cache.id], self._queue[cache.id] = self._queue[cache.id], monotonic()
            self._queue.move_to_end(cache.id)
            layers += len(cache.layers) + 1
            if not (cache.is_rewriting or self._is_up_to_date(cache)):
                ids = self._take_snapshot(cache).ids
                size += registry.size_of(ids[registry.is_dirty[ids]])
            yield PAUSE
        ids = joined([snapshot.ids for snapshot in self._snapshots.values()])
        if not (
            yield from self._mover.store(np.unique(ids[registry.is_dirty[ids] | registry.is_in_flight[ids]]))
        ):
            return None
        write = 0
        for cache_id in self._batch:
            if (found := caches.get(cache_id)) is not None:
                write = self._put_record(found, self._snapshots.get(cache_id)) or write
                yield PAUSE
        return write

    def _take_snapshot(self, cache: KVCache) -> Snapshot:
        tables = cache.tables()
        for layer in cache.layers.values():
            layer.blocks.hold_for_snapshot(layer.gap.close(layer.length))
        layers: list[tuple[int, ...]] = [
            (n, layer.length, layer.window_start, cache.last_starts.get(n, NO_APPEND), len(layer.blocks.ids))
            for n, layer in cache.layers.items()
        ]
        self._snapshots[cache.id] = Snapshot(cache, tables, cache.page_ids(), layers, cache.changed)
        return self._snapshots[cache.id]

    def _put_record(self, cache: KVCache, snapshot: Snapshot | None) -> int | None:
        """Gives the index the snapshot, and calls the record whole if it is. Returns the write's number."""
        write = self._put_snapshot(snapshot) if snapshot else None
        # Not while it may be about to change again, since that change would wait for a mark.
        has_settled = self._is_closing or monotonic() - cache.changed >= SETTLING * self._seconds
        if has_settled and self._is_up_to_date(cache) and not cache.is_rewriting:
            del self._queue[cache.id]
            cache.is_whole = True
            return self._put_header(cache, self.saved[cache.id].header._replace(is_whole=True))
        return write

    def _put_snapshot(self, snapshot: Snapshot) -> int:
        cache, disk, blocks = snapshot.cache, self._disk, self._registry.stored[snapshot.ids]
        pages = np.empty(len(blocks), PAGE)
        pages["start"], pages["checksum"] = disk.start[blocks], disk.checksum[blocks]
        tables = Tables(np.array(snapshot.layers, LAYER), pages)
        content = tables.encode()
        header = Header(
            self.tenant_names[cache.tenant],
            cache.name,
            cache.layer_count,
            cache.pages.shape,
            cache.windows,
            cache.ttl_seconds,
            is_whole=False,
            truncated_to=snapshot.truncated_to,
            tables_checksum=zlib.crc32(content),
        )
        disk.refer(blocks)
        if cache.id in self.saved:
            self._index.retire(self.saved[cache.id].blocks)
        longest = int(tables.layers["length"].max(initial=0))
        self.saved[cache.id] = Saved(header, blocks, longest, snapshot.changed)
        return self._index.put(cache.id, header, content)

    def _is_up_to_date(self, cache: KVCache) -> bool:
        return cache.id in self.saved and self.saved[cache.id].changed == cache.changed

    def _mark(self, cache: KVCache, header: Header) -> None:
        cache.is_whole, cache.mark = False, self._put_header(cache, header._replace(is_whole=False))
        self._enqueue(cache)

    def _put_header(self, cache: KVCache, header: Header) -> int:
        self.saved[cache.id] = self.saved[cache.id]._replace(header=header)
        return self._index.put(cache.id, header)

    def _enqueue(self, cache: KVCache) -> None:
        self._queue.setdefault(cache.id, monotonic())
        self._publish_lag()

    def _end_recovery(self, cache: KVCache) -> None:
        self._shared.server[RECOVERED_CACHES] -= cache.is_recovered
        cache.is_recovered = False

    def _publish_lag(self) -> None:
        self._shared.server[UNSAVED_SINCE] = int(1e9 * next(iter((self._batch or self._queue).values()), 0))

    def _is_written(self, write: int) -> bool:
        return self._index.written >= write

    def _has_batch_ended(self, batches: int) -> bool:
        return self._batches > batches


def _least(length: int | None, other: int) -> int:
    return other if length is None else min(length, other)
