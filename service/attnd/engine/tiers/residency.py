"""Which caches are on the device. The least recently used leave it, and those that a request names come back.

A request *holds* its caches there while it runs. Two that each hold half of the pool, and each want more,
would wait for each other for good. So one that finds nothing to move lets go and queues for the *turn*, as
does one whose caches must come back. Only the request whose turn it is may wait for others while it holds.
"""

import contextlib
import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Self, TypeVar

import numpy as np

from attnd.engine.kv_cache.cache import KVCache
from attnd.engine.kv_cache.columns import Ids
from attnd.engine.kv_cache.manager import CacheObserver, KVCacheManager
from attnd.engine.kv_cache.pool_manager import PoolManager, full
from attnd.engine.task import PAUSE, TaskCoroutine, WaitUntil
from attnd.engine.tiers.health import DiskHealth
from attnd.engine.tiers.mover import DamagedPages, PageMover
from attnd.engine.tiers.page_queue import leading
from attnd.errors import ServiceError, shown
from attnd.ipc.commands import Tier
from attnd_kernels.pages import UNIT

T = TypeVar("T")

DOWN_BYTES = 64 << 20  # the most that leaves the device in one copy, for which a step may have to wait
UP_BYTES = 512 << 20  # and the most that comes back in one
SPARE_BYTES = 32 << 20


class PoolInUse(ServiceError):
    """The pool is full of what running requests hold. `Hold.run` waits for them, so no client sees this."""


class Residency(CacheObserver):
    """`state_bytes` is the budget of the state folder, if there is one."""

    def __init__(
        self,
        pool: PoolManager,
        caches: KVCacheManager,
        mover: PageMover,
        health: DiskHealth,
        state_bytes: int,
    ) -> None:
        self._pool, self._registry, self._residents = pool.pool, pool.registry, pool.residents
        self._caches, self._mover, self._health, self._state_bytes = caches, mover, health, state_bytes
        self._host = mover.host.pool if mover.host else None
        self._by_use: list[tuple[float, str]] = []  # a heap of the pinned caches; an entry may be too early
        self._turns: deque[object] = deque()
        self._largest_page = 0
        self.holds = self.ended_holds = 0
        self.snapshots_end: Callable[[], WaitUntil | None] = lambda: None  # if the sync holds any
        self.is_tiered = bool(self._host) or mover.disk is not None
        if self.is_tiered:
            pool.lower_tiers = self
            caches.observers.append(self)

    def hold(self, caches: Sequence[KVCache]) -> "Hold":
        return Hold(self, caches)

    def tier_of(self, cache: KVCache) -> Tier:
        """That of its lowest page."""
        if cache.is_pinned:
            return "device"
        ids = cache.page_ids()
        if not len(away := ids[~self._pool.holds(ids)]):
            return "device"
        return "host" if self._host and self._host.holds(away).all() else "disk"

    def added(self, cache: KVCache) -> None:
        by_id = self._caches.directory.by_id
        if len(self._by_use) > 2 * len(by_id) + 1024:  # most are of deleted caches
            self._by_use = sorted((each.used, each.id) for each in by_id.values() if each.is_pinned)
        heapq.heappush(self._by_use, (cache.used, cache.id))
        self._largest_page = max(self._largest_page, cache.pages.units * UNIT)

    def check_total(self, size: int, is_cache: bool, what: str) -> None:
        if self._mover.disk is not None:
            used = self._registry.used - self._residents.bytes
            if is_cache and used + size > self._state_bytes:
                raise full(what, size, f"{used} of --state-bytes ({self._state_bytes})")
        elif self._host:
            # With both full to the last page, no page could change places with another.
            spare = min(2 * self._largest_page, self._host.capacity // 2)
            used, most = self._registry.used, self._pool.capacity + self._host.capacity - spare
            if used + size > most and not self._residents.evict(used + size - most):
                raise full(what, size, f"{used} of --cache-bytes and --host-cache-bytes together ({most})")

    def move_down(self, lacking: int, what: str) -> TaskCoroutine[None]:
        yield PAUSE  # the fast path gives up here, before a cache of its batch can be unpinned
        mover, room_before = self._mover, self._pool.room
        # Some more than is lacking, so that the next few appends find room at once.
        piece = min(max(lacking, self._pool.capacity // 32), DOWN_BYTES)
        ids = mover.idle.oldest(piece)
        if self._registry.size_of(ids) < min(lacking, piece) and self._unpin_least_used():
            ids = mover.idle.oldest(piece)
            if not len(ids) or self._pool.room - room_before >= lacking:
                return
        if len(ids) and (yield from mover.move_down(ids)):
            return
        if self._residents.evict(lacking):
            return
        if mover.flights and not self._health.failing:
            yield mover.next_landing()
        elif len(ids):
            cause = (
                "--state-dir cannot be written" if self._health.failing else "--host-cache-bytes is full too"
            )
            raise ServiceError("cache_full", f"{what} finds --cache-bytes full, and {cause}: delete a cache")
        else:
            raise PoolInUse("cache_full", self._past_the_pool(what))

    def restore(self, caches: Sequence[KVCache]) -> TaskCoroutine[None]:
        """Brings held caches to the device. It must be the caller's turn."""
        yield from self._check_fit(caches)
        for cache in caches:
            if not cache.is_pinned:
                yield PAUSE
                yield from self._restore(cache)

    def after_snapshots(self, work: Callable[[], TaskCoroutine[T]]) -> TaskCoroutine[T]:
        """Runs `work`, and once more if it met a budget while the sync kept pages that are soon freed."""
        try:
            return (yield from work())
        except ServiceError as error:
            if (
                error.code != "cache_full"
                or isinstance(error, PoolInUse)
                or not (end := self.snapshots_end())
            ):
                raise
        yield end
        return (yield from work())

    @contextlib.contextmanager
    def queued(self) -> Iterator[WaitUntil]:
        """Gives what to wait on for the turn, which lasts to the end of the block."""
        self._turns.append(place := object())
        try:
            yield WaitUntil(lambda: self._turns[0] is place)
        finally:
            self._turns.remove(place)

    def _restore(self, cache: KVCache) -> TaskCoroutine[None]:
        pool = self._pool
        while pool.room < cache.table_bytes:
            yield from self.move_down(cache.table_bytes - pool.room, "the call")
        self._registry.pin(cache.tables())
        cache.is_pinned = True
        pool.charge(cache.table_bytes)
        try:
            yield from self._bring_up(self._in_reading_order(cache.page_ids()), cache.pages.units * UNIT)
        except BaseException as error:
            self._unpin(cache)
            raise self._as_service_error(cache, error) from None
        cache.touch()
        self.added(cache)

    def _bring_up(self, missing: Ids, page_bytes: int) -> TaskCoroutine[None]:
        """While it can, it leaves some room free, so that other clients' appends wait for no copy."""
        registry, pool, mover = self._registry, self._pool, self._mover
        spare = min(pool.capacity // 256, SPARE_BYTES) // page_bytes * page_bytes
        while len(piece := self._next_piece(missing)):
            if registry.is_in_flight[piece].any():
                yield mover.next_landing()
            elif len(fitting := leading(registry, piece, pool.room - spare)):
                yield from mover.bring_up(fitting)
                if pool.holds(fitting).all():
                    missing = missing[len(fitting) :]
            else:
                try:
                    yield from self.move_down(registry.size_of(piece) + spare - pool.room, "the call")
                except ServiceError as error:
                    if not spare or error.code != "cache_full":
                        raise
                    spare = 0

    def _in_reading_order(self, ids: Ids) -> Ids:
        """Those that are not on the device: first the host's and then the disk's, each as they lie there."""
        ids, disk = ids[~self._pool.holds(ids)], self._mover.disk
        on_host = self._host.holds(ids) if self._host else np.zeros(len(ids), bool)
        upper, lower = ids[on_host], ids[~on_host]
        if self._host:
            upper = upper[self._host.starts[upper].argsort()]
        if disk is not None:
            lower = lower[disk.start[self._registry.stored[lower]].argsort()]
        return np.concatenate([upper, lower])

    def _next_piece(self, missing: Ids) -> Ids:
        """The first pages, from one tier."""
        piece = leading(self._registry, missing, UP_BYTES, is_cover=True)
        if self._host and len(piece) and not (on_host := self._host.holds(piece)).all() and on_host.any():
            return piece[: (on_host != on_host[0]).argmax()]
        return piece

    def _as_service_error(self, cache: KVCache, error: BaseException) -> BaseException:
        if isinstance(error, DamagedPages):
            files = ", ".join(error.files[:3])
            self._health.found_damage(
                f"{len(error.ids)} pages in {files} fail their checksums; a cache is lost"
            )
            self._caches.delete(cache)
            message = f"the cache {shown(cache.id)} is lost: its pages in --state-dir are damaged"
            return ServiceError("cache_not_found", message, ids=[cache.id])
        if isinstance(error, OSError):
            self._health.read_failed(error)
            return ServiceError("unavailable", f"the cache cannot be read from the disk: {error.strerror}")
        return error

    def _check_fit(self, caches: Sequence[KVCache]) -> TaskCoroutine[None]:
        """Refuses caches that exceed the pool together, before any other has been moved for them."""
        is_counted, size = np.zeros(self._registry.rows, bool), 0
        for cache in caches:
            yield PAUSE
            ids = cache.page_ids()  # which a held cache keeps, so none is past the end of `is_counted`
            size += cache.table_bytes + self._registry.size_of(ids[~is_counted[ids]])
            is_counted[ids] = True
            if size > self._pool.capacity:
                raise ServiceError("cache_full", self._past_the_pool("the call"))

    def _past_the_pool(self, what: str) -> str:
        return (
            f"{what} needs more than --cache-bytes ({self._pool.capacity}) on the device at once, "
            "with its caches: send fewer or shorter ones, or raise that budget"
        )

    def _unpin_least_used(self) -> bool:
        """Lets one cache leave the device, or evicts a resident tensor that has been idle for longer."""
        heap, in_use, cache = self._by_use, [], None
        while heap and not cache:
            used, cache_id = entry = heapq.heappop(heap)
            if not ((found := self._caches.directory.by_id.get(cache_id)) and found.is_pinned):
                continue
            if found.users:
                in_use.append(entry)
            elif found.used > used:
                heapq.heappush(heap, (found.used, cache_id))
            else:
                cache = found
                in_use.append(entry)  # it is dropped later, if the cache is then unpinned
        for entry in in_use:
            heapq.heappush(heap, entry)
        if self._residents.evict_oldest(cache.used if cache else -math.inf):
            return True
        if cache:
            self._unpin(cache)
        return bool(cache)

    def _unpin(self, cache: KVCache) -> None:
        cache.is_pinned = False
        self._pool.charge(-cache.table_bytes)
        self._registry.unpin(cache.tables())


class Hold:
    """Keeps a request's caches on the device, from its first `bring` or `run` to the end of the block."""

    def __init__(self, residency: Residency, caches: Sequence[KVCache]) -> None:
        self._residency, self._caches, self._is_held = residency, caches, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._set(False)

    def bring(self) -> TaskCoroutine[None]:
        return self.run(_nothing)

    def run(self, work: Callable[[], TaskCoroutine[T]]) -> TaskCoroutine[T]:
        """Runs `work` with the caches on the device. If it raises `cache_full`, it may be run again."""
        residency = self._residency
        if not residency.is_tiered:
            return (yield from work())
        if all(cache.is_pinned for cache in self._caches):
            self._set(True)
            with contextlib.suppress(PoolInUse):
                return (yield from residency.after_snapshots(work))
        self._set(False)
        with residency.queued() as turn:
            yield turn
            self._set(True)
            while True:
                try:
                    yield from residency.restore(self._caches)
                    return (yield from residency.after_snapshots(work))
                except PoolInUse as error:
                    if residency.holds == 1:
                        raise ServiceError(error.code, error.message) from None
                yield WaitUntil(partial(self._has_another_ended, residency.ended_holds))

    def _has_another_ended(self, ended_before: int) -> bool:
        return self._residency.ended_holds > ended_before

    def _set(self, is_held: bool) -> None:
        if change := is_held - self._is_held:
            self._is_held = is_held
            self._residency.holds += change
            self._residency.ended_holds += not is_held
            for cache in self._caches:
                cache.users += change


def _nothing() -> TaskCoroutine[None]:
    yield from ()
