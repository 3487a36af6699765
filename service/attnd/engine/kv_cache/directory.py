"""Finds caches: by id, by name, in the order of a listing, and by when they expire."""

import heapq
import time
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterator

from attnd.engine.kv_cache.cache import KVCache
from attnd.errors import ServiceError, shown
from attnd.ipc.commands import MAX_CACHES, Description, ListCaches, Listing
from attnd.ipc.shared_state import CACHES, SharedState
from attnd.tenants import ADMIN

MAX_LISTED_LAYERS = 4096  # a page of a listing ends early once its caches have this many


class CacheDirectory:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self.by_id: dict[str, KVCache] = {}
        self._by_name: dict[tuple[int, str], KVCache] = {}  # with its tenant
        self._listed: defaultdict[int, list[str]] = defaultdict(list)  # by who may list them: sorted ids
        self._deadlines: list[tuple[float, str]] = []  # a heap; an entry may be early, but never late

    def check_room(self, tenant: int, name: str | None) -> None:
        """Raises unless the tenant may add a cache of that name."""
        self.check_name(tenant, name)
        if len(self._listed[ADMIN]) >= MAX_CACHES:
            holder, limit = "this replica holds its limit", MAX_CACHES
        elif self._shared.caches[tenant] >= (limit := self._shared.max_caches[tenant]):
            holder = "the tenant holds its max_caches"
        else:
            return
        raise ServiceError("cache_full", f"{holder} of {limit} caches: delete one")

    def check_name(self, tenant: int, name: str | None) -> None:
        if name is not None and (taken := self._by_name.get((tenant, name))):
            message = f"name is {shown(name)}, but a cache has that name already: see id"
            raise ServiceError("name_taken", message, id=taken.id)

    def add(self, cache: KVCache) -> None:
        self.by_id[cache.id] = cache
        heapq.heappush(self._deadlines, (cache.used + cache.ttl_seconds, cache.id))
        if cache.name is not None:
            self._by_name[cache.tenant, cache.name] = cache
        for ids in self._lists_of(cache):
            insort(ids, cache.id)
        self._count(cache, 1)

    def remove(self, cache: KVCache) -> None:
        del self.by_id[cache.id]
        if cache.name is not None:
            del self._by_name[cache.tenant, cache.name]
        for ids in self._lists_of(cache):
            del ids[bisect_left(ids, cache.id)]
        self._count(cache, -1)
        if len(self._deadlines) > 2 * len(self.by_id) + 1024:  # most are of deleted caches
            self._deadlines = [entry for entry in self._deadlines if entry[1] in self.by_id]
            heapq.heapify(self._deadlines)

    def listing(
        self, tenant: int, asked: ListCaches, describe: Callable[[KVCache, float], Description]
    ) -> Listing:
        ids = self._listed[tenant]
        if asked.name is not None:
            owners = list(self._listed) if tenant == ADMIN else [tenant]
            ids = sorted(cache.id for owner in owners if (cache := self._by_name.get((owner, asked.name))))
        first, layers, now = bisect_right(ids, asked.after), 0, time.monotonic()
        described = []
        for cache in map(self.by_id.__getitem__, ids[first : first + asked.limit]):
            described.append(describe(cache, now - cache.used))
            if (layers := layers + cache.layer_count) >= MAX_LISTED_LAYERS:
                break
        return Listing(described, first + len(described) < len(ids))

    def stop_expiry(self) -> None:
        self._deadlines = []

    def is_expiry_due(self) -> bool:
        return bool(self._deadlines) and self._deadlines[0][0] <= time.monotonic()

    def expired(self, is_busy: Callable[[KVCache], bool], seconds: float) -> Iterator[KVCache]:
        """The caches that have been idle past their `ttl_seconds`, for as long as `seconds` allow."""
        now = time.monotonic()
        while self._deadlines and self._deadlines[0][0] <= now and time.monotonic() < now + seconds:
            if cache := self.by_id.get(heapq.heappop(self._deadlines)[1]):
                if is_busy(cache):
                    heapq.heappush(self._deadlines, (now + max(cache.ttl_seconds, 0.01), cache.id))
                elif cache.used + cache.ttl_seconds > now:
                    heapq.heappush(self._deadlines, (cache.used + cache.ttl_seconds, cache.id))
                else:
                    yield cache

    def _lists_of(self, cache: KVCache) -> list[list[str]]:
        if cache.is_snapshot:
            return []
        return [self._listed[ADMIN], *([] if cache.name is None else [self._listed[cache.tenant]])]

    def _count(self, cache: KVCache, change: int) -> None:
        self._shared.server[CACHES] = len(self.by_id)
        if not cache.is_snapshot:
            self._shared.caches[cache.tenant] += change
