"""Moves pages between the device, the host and the disk.

A page lies on the device or on the host, and never on both for longer than its copy takes. The disk may have
it besides, and has every page that neither of them does.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from attnd.engine.kv_cache.block_pool import BlockPool
from attnd.engine.kv_cache.columns import Ids
from attnd.engine.kv_cache.compaction import Compactor
from attnd.engine.kv_cache.page_registry import PageRegistry
from attnd.engine.task import TaskCoroutine, WaitUntil
from attnd.engine.tiers.copies import Copier, Copy
from attnd.engine.tiers.disk import DiskBlocks
from attnd.engine.tiers.health import DiskHealth
from attnd.engine.tiers.page_queue import PageQueue, leading
from attnd.metrics import Metrics
from attnd_kernels.pages import UNIT
from attnd_kernels.spec.ranges import Ints

STORE_BYTES = 256 << 20  # written between two flushes


class DamagedPages(Exception):
    def __init__(self, ids: Ids, files: list[str]) -> None:
        self.ids, self.files = ids, files


class PageMover:
    def __init__(
        self,
        registry: PageRegistry,
        device: Compactor,
        host: Compactor | None,
        disk: DiskBlocks | None,
        health: DiskHealth,
        metrics: Metrics,
    ) -> None:
        self._registry, self._device, self.host, self.disk = registry, device, host, disk
        self._health, self._metrics = health, metrics
        self._copier = Copier(device.pool.memory.device, disk.files if disk is not None else None)
        self.flights = self.landings = 0  # copies under way, and ended
        # The pages on the device that nothing pins, and those on the host.
        self.idle = PageQueue(registry, lambda ids: (registry.pins[ids] == 0) & device.pool.holds(ids))
        self._on_host = PageQueue(registry, host.pool.holds) if host else None
        registry.on_unpinned, registry.on_freed = self.idle.add, self._release_blocks
        registry.pools += [host.pool] if host else []

    def next_landing(self) -> WaitUntil:
        return WaitUntil(partial(self._has_landed_since, self.landings))

    def move_down(self, ids: Ids) -> TaskCoroutine[bool]:
        """Takes one step to get pages from `idle` off the device. False means that no tier takes them."""
        if self.host and self._on_host:
            lacking = min(self._registry.size_of(ids), self.host.pool.capacity) - self.host.pool.room
            if self.disk is not None and lacking > 0 and len(oldest := self._on_host.oldest(lacking)):
                return (yield from self._leave_to_disk(oldest, self.host.pool))
            if len(fitting := leading(self._registry, ids, self.host.pool.room)):
                yield from self._to_host(fitting, self.host, self._on_host)
                return True
        return self.disk is not None and (yield from self._leave_to_disk(ids, self._device.pool))

    def bring_up(self, ids: Ids) -> TaskCoroutine[None]:
        """Copies pinned pages to the device, unless others take the room first. None may be in flight.

        They must all lie on the host, or all not. Raises OSError and DamagedPages.
        """
        registry, device = self._registry, self._device.pool
        with self._flight(ids):
            if not (yield from _place(self._device, ids, registry.units[ids])):
                return
            try:
                with self._device.immovable([device.starts[ids]]):
                    if self.host and self.host.pool.holds(ids).all():
                        yield from self._from_host(ids, self.host)
                    else:
                        yield from self._from_disk(ids)
            except BaseException:
                device.remove(ids, registry.units[ids])
                raise

    def store(self, ids: Ids) -> TaskCoroutine[bool]:
        """Gives the disk every token that those pages hold now. False if it fails, which has been reported.

        Unless they make one piece and none is in flight, the caller must keep a reference to them.
        """
        registry = self._registry
        while len(ids := ids[registry.is_dirty[ids] | registry.is_in_flight[ids]]):
            piece = leading(registry, ids, STORE_BYTES, is_cover=True)
            if registry.is_in_flight[piece].any():
                yield self.next_landing()
                continue
            try:
                yield from self._write(piece)
            except OSError as error:
                self._health.write_failed("pages", error)
                return False
            self._health.wrote("pages")
            ids = ids[len(piece) :]
        return True

    def _leave_to_disk(self, ids: Ids, pool: BlockPool) -> TaskCoroutine[bool]:
        """Pages that the disk has already go first, since they need no copy, and no disk that works."""
        registry = self._registry
        if registry.is_dirty[ids].all() and not (yield from self.store(ids)):
            return False
        ids = ids[(registry.pins[ids] == 0) & ~registry.is_dirty[ids] & ~registry.is_in_flight[ids]]
        pool.remove(ids, registry.units[ids])
        return True

    def _to_host(self, ids: Ids, host: Compactor, queue: PageQueue) -> TaskCoroutine[None]:
        registry, device = self._registry, self._device.pool
        ids = ids[device.starts[ids].argsort()]  # so that neighbours join into one copy
        with self._flight(ids):
            if not (yield from _place(host, ids, registry.units[ids])):
                return
            stays = np.ones(len(ids), bool)
            try:
                with self._device.immovable([device.starts[ids]]), host.immovable([host.pool.starts[ids]]):
                    copies = self._copies(ids, _addresses(device, ids), _addresses(host.pool, ids))
                    yield self._copier.between_memories(copies, is_upward=False)
                stays = registry.pins[ids] > 0  # a request has named them meanwhile
            finally:
                host.pool.remove(ids[stays], registry.units[ids[stays]])
            device.remove(ids[~stays], registry.units[ids[~stays]])
            queue.add(ids[~stays])
            self._metrics.count_copy("device", "host", registry.size_of(ids))

    def _from_host(self, ids: Ids, host: Compactor) -> TaskCoroutine[None]:
        with host.immovable([host.pool.starts[ids]]):
            copies = self._copies(ids, _addresses(host.pool, ids), _addresses(self._device.pool, ids))
            yield self._copier.between_memories(copies, is_upward=True)
        host.pool.remove(ids, self._registry.units[ids])
        self._metrics.count_copy("host", "device", self._registry.size_of(ids))

    def _from_disk(self, ids: Ids) -> TaskCoroutine[None]:
        disk = self.disk
        assert disk is not None
        blocks = self._registry.stored[ids]
        copies = self._copies(ids, disk.start[blocks] * UNIT, _addresses(self._device.pool, ids))
        checksums = yield self._copier.read(copies)
        if (is_damaged := disk.checksum[blocks] != checksums).any():
            raise DamagedPages(ids[is_damaged], disk.files.names_at(disk.start[blocks[is_damaged]] * UNIT))
        self._metrics.count_copy("disk", "device", self._registry.size_of(ids))

    def _write(self, ids: Ids) -> TaskCoroutine[None]:
        """An append may go on writing to a page meanwhile, past the tokens that this write is for."""
        disk = self.disk
        assert disk is not None
        registry, on_device = self._registry, self._device.pool.holds(ids)
        sources = [(self._device, ids[on_device]), *([(self.host, ids[~on_device])] if self.host else [])]
        sources = [(tier, its[tier.pool.starts[its].argsort()]) for tier, its in sources]
        ids = np.concatenate([its for _, its in sources])
        blocks = disk.allocate(registry.units[ids])
        with self._flight(ids), contextlib.ExitStack() as stack:
            registry.is_dirty[ids] = False  # before the copy, so that an append during it shows
            registry.is_being_stored[ids] = True
            try:
                addresses = np.concatenate([_addresses(tier.pool, its) for tier, its in sources])
                copies = self._copies(ids, addresses, disk.start[blocks] * UNIT)
                for tier, its in sources:
                    stack.enter_context(tier.immovable([tier.pool.starts[its]]))
                checksums = yield self._copier.write(copies[: on_device.sum()], copies[on_device.sum() :])
                stack.close()
                yield self._copier.flush(copies)
            except BaseException:
                registry.is_dirty[ids] = True
                disk.release(blocks)
                raise
            self._release_blocks(ids)
            registry.stored[ids], disk.checksum[blocks] = blocks, checksums
            for tier, its in sources:
                self._metrics.count_copy(
                    "host" if tier is self.host else "device", "disk", registry.size_of(its)
                )

    def _copies(self, ids: Ids, sources: Ints, targets: Ints) -> list[Copy]:
        return list(
            map(Copy, sources.tolist(), targets.tolist(), (self._registry.units[ids] * UNIT).tolist())
        )

    @contextlib.contextmanager
    def _flight(self, ids: Ids) -> Iterator[None]:
        """Keeps the pages alive, and out of any other copy."""
        self._registry.references[ids] += 1
        self._registry.is_in_flight[ids] = True
        self.flights += 1
        try:
            yield
        finally:
            self._registry.is_in_flight[ids] = self._registry.is_being_stored[ids] = False
            self._registry.dereference(ids)
            self.flights, self.landings = self.flights - 1, self.landings + 1

    def _has_landed_since(self, landings: int) -> bool:
        return self.landings > landings

    def _release_blocks(self, ids: Ids) -> None:
        if self.disk is not None:
            blocks = self._registry.stored[ids]
            self.disk.release(blocks[blocks >= 0])


def _place(tier: Compactor, ids: Ids, units: Ints) -> TaskCoroutine[bool | None]:
    return tier.allocate(int(units.sum()) * UNIT, lambda: tier.pool.place(ids, units) or None)


def _addresses(pool: BlockPool, ids: Ids) -> Ints:
    return pool.memory.data_ptr() + pool.starts[ids].astype(np.int64) * UNIT
