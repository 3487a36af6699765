"""Builds the tiers that the server's flags ask for. With none, every cache stays pinned to the device."""

import logging
import math
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import monotonic

import torch

from attnd.engine.kv_cache.block_pool import BlockPool, reserve_memory
from attnd.engine.kv_cache.cache import KVCache
from attnd.engine.kv_cache.compaction import Compactor
from attnd.engine.kv_cache.manager import KVCacheManager
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import TaskCoroutine
from attnd.engine.tiers import recovery
from attnd.engine.tiers.disk import DiskBlocks, PageFiles
from attnd.engine.tiers.health import DiskHealth
from attnd.engine.tiers.index import Index
from attnd.engine.tiers.mover import PageMover
from attnd.engine.tiers.residency import Residency
from attnd.engine.tiers.sync import StateSync
from attnd.ipc import shared_state
from attnd.ipc.commands import Description
from attnd.ipc.shared_state import SharedState
from attnd.metrics import Metrics
from attnd.settings import TierSettings
from attnd_kernels.backends.gpu import driver

log = logging.getLogger(__name__)

DISK_SHARE = 0.8  # of the disk's free space, for the default --state-bytes; the rest is for pages' old blocks
HOST_PIECE_BYTES = 2 << 20  # that a compaction of the host's pool moves between two pauses


class Tiers:
    def __init__(
        self,
        settings: TierSettings,
        pool: PoolManager,
        caches: KVCacheManager,
        shared: SharedState,
        metrics: Metrics,
    ) -> None:
        self._registry, self._caches, self._shared = pool.registry, caches, shared
        self._most_ttl = settings.max_ttl_seconds or math.inf
        self._health = health = DiskHealth(shared, metrics)
        host, disk, state_bytes = self._host_tier(settings.host_cache_bytes, pool.pool.memory.device), None, 0
        if settings.state_dir is not None:
            files = PageFiles(folder := Path(settings.state_dir))
            disk = DiskBlocks(files, partial(shared.server.__setitem__, shared_state.DISK_BYTES))
            held = sum(path.stat().st_blocks * 512 for path in files.paths())
            state_bytes = settings.state_bytes or int(DISK_SHARE * (shutil.disk_usage(folder).free + held))
        shared.server[shared_state.DISK_CAPACITY] = state_bytes
        mover = PageMover(pool.registry, pool.compactor, host, disk, health, metrics)
        self._residency = Residency(pool, caches, mover, health, state_bytes)
        self.hold = self._residency.hold

        self.sync: StateSync | None = None
        self.background: list[TaskCoroutine[None]] = []  # for the scheduler to run beside the requests
        if disk is not None:
            self._disk, self._index = disk, Index(folder, health, disk.release)
            parts = pool.registry, caches.directory, mover, disk, self._index, health, shared
            self.sync = StateSync(*parts, settings.sync_seconds)
            self._residency.snapshots_end = self.sync.snapshots_end
            caches.observers.append(self.sync)
            self.background = [self._index.run(), self.sync.run()]
        metrics.start_tier_counters()

    def load(self, name_tenants: Callable[[set[str]], Sequence[str]]) -> None:
        """Takes in the state folder's caches. `name_tenants` gives all tenants' names by id, with those."""
        if not self.sync:
            return
        found = self._index.open(has_pages=bool(self._disk.files.paths()))
        self.sync.tenant_names = names = name_tenants({record.header.tenant for record in found})
        tenant_ids = {name: tenant_id for tenant_id, name in enumerate(names)}
        records = recovery.without_conflicts(found, tenant_ids)
        if lost := {record.id for record in found} - {record.id for record in records}:
            self._health.found_damage(f"{len(lost)} caches list the same bytes as others, and are lost")
        for cache_id in lost:
            self._index.put(cache_id, None)
        loaded, now = list(recovery.load_caches(records, tenant_ids, self._registry, self._disk)), monotonic()
        for record, (cache, saved) in zip(records, loaded, strict=True):
            cache.used, cache.ttl_seconds = now - record.idle_seconds, min(cache.ttl_seconds, self._most_ttl)
            self._caches.adopt(cache)
            self.sync.saved[cache.id] = saved
        recovered = sum(not record.header.is_whole for record in records)
        self._shared.server[shared_state.RECOVERED_CACHES] = recovered
        log.log(
            logging.WARNING if recovered else logging.INFO,
            "--state-dir has %d whole caches, and %d recovered ones that may lack their newest tokens",
            len(records) - recovered,
            recovered,
        )

    def describe(self, cache: KVCache, idle_seconds: float = 0) -> Description:
        return cache.describe(self._residency.tier_of(cache), idle_seconds)

    def wait_for_marks(self, caches: Sequence[KVCache]) -> TaskCoroutine[None]:
        """Call it between a change and its answer."""
        if self.sync:
            yield from self._index.wait_for_mark(max([cache.mark for cache in caches], default=0))

    def _host_tier(self, size: int, device: torch.device) -> Compactor | None:
        self._shared.server[shared_state.HOST_CAPACITY] = size
        if not size:
            return None
        memory, _ = reserve_memory(torch.device("cpu"), size, "--host-cache-bytes")
        if device.type == "cuda" and not driver.pin(memory.data_ptr(), len(memory)):
            log.warning("cannot pin the %d bytes of --host-cache-bytes: caches will move more slowly", size)
        publish = partial(self._shared.server.__setitem__, shared_state.HOST_BYTES)
        return Compactor(BlockPool(memory, size, publish), lambda: True, HOST_PIECE_BYTES)
