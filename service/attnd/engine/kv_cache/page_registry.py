"""Every page, in whichever tiers it lies: its id, its size, its owner, and who refers to it.

Block tables list ids, not addresses, so forks go on sharing a page while it moves within a tier or between
tiers. A page lives while it has a *reference*, and stays on the device while it has a *pin*.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from attnd.engine.kv_cache.block_pool import BlockPool
from attnd.engine.kv_cache.columns import ABSENT, NO_IDS, ColumnTable, Ids, joined
from attnd.tenants import DEFAULT, MAX_TENANTS
from attnd_kernels.pages import UNIT, PageTable
from attnd_kernels.spec.ranges import Ints


@dataclass(slots=True, eq=False)
class BlockTable:
    """A reference to each of some pages of one size. It never changes, so forks share it whole."""

    ids: Ids
    units: int  # of each page
    tenant: int
    _device: BlockPool
    holders: int = 1
    pinners: int = 1  # the holders that need its pages on the device
    snapshots: int = 0  # the holders that are the sync's, which read only the first `snapshot_slots`
    snapshot_slots: int = 0
    _table: PageTable = field(default_factory=lambda: NO_IDS)
    _compactions: int = ABSENT  # the device's count when `_table` was looked up

    @property
    def table(self) -> PageTable:
        """Where each page starts on the device, in units. Only a pinner may ask."""
        if self._compactions != self._device.compactions:
            self._table, self._compactions = self._device.starts[self.ids], self._device.compactions
        return self._table

    def hold_for_snapshot(self, slots: int) -> None:
        self.holders, self.snapshots = self.holders + 1, self.snapshots + 1
        self.snapshot_slots = max(self.snapshot_slots, slots)

    def is_shared_at(self, slot: int) -> bool:
        """Whether a write there, or later, could change what another holder reads."""
        return self.holders > 1 + self.snapshots or slot < self.snapshot_slots


class PageRegistry(ColumnTable):
    """`used_by` holds each tenant's bytes, over all tiers and with a shared page counted once."""

    def __init__(self, device: BlockPool, used_by: memoryview | None = None) -> None:
        super().__init__()
        self.device, self.pools = device, [device]
        self.used_by, self.used = used_by or [0] * MAX_TENANTS, 0
        self.on_unpinned: Callable[[Ids], None] = lambda ids: None  # pages that may now leave the device
        self.on_freed: Callable[[Ids], None] = lambda ids: None

        self.units: Ints = np.empty(0, np.int64)
        self.tenant = np.empty(0, np.uint8)
        self.references, self.pins = NO_IDS, NO_IDS
        self.stored = NO_IDS  # the id of its block on the disk, or ABSENT
        self.is_dirty = np.empty(0, bool)  # the disk lacks some of its tokens
        self.is_in_flight = np.empty(0, bool)  # a thread is copying it to another tier
        self.is_being_stored = np.empty(0, bool)  # and that tier is the disk
        self.queued_at: Ints = np.empty(0, np.int64)  # see `PageQueue`

    def size_of(self, ids: Ids) -> int:
        return int(self.units[ids].sum()) * UNIT

    def create(self, units: Ints, tenant: int = DEFAULT) -> Ids:
        """New pages that lie in no tier and have no reference yet."""
        ids = self._allocate_rows(len(units))
        self.units[ids], self.tenant[ids], self.stored[ids] = units, tenant, ABSENT
        self.is_dirty[ids], self.queued_at[ids] = True, 0
        for pool in self.pools:
            pool.cover(self.rows)
        self.charge(tenant, int(units.sum()) * UNIT)
        return ids

    def create_on_device(self, units: Ints, tenant: int = DEFAULT) -> Ids | None:
        """New pages for `add_table`; or None if the device's pool must be compacted first."""
        ids = self.create(units, tenant)
        if self.device.place(ids, units):
            return ids
        self._free_pages(ids)
        return None

    def add_table(self, ids: Ids, units: int, tenant: int = DEFAULT, is_pinned: bool = True) -> BlockTable:
        self.references[ids] += 1
        if is_pinned:
            self.pins[ids] += 1
        return BlockTable(ids, units, tenant, self.device, pinners=int(is_pinned))

    def release(self, tables: Iterable[BlockTable], is_pinned: bool = True) -> None:
        """Drops one holder of each table, and frees the pages that nothing then refers to."""
        dropped, unpinned = [], []
        for blocks in tables:
            blocks.holders -= 1
            blocks.pinners -= is_pinned
            if not blocks.holders:
                dropped.append(blocks.ids)
            if is_pinned and not blocks.pinners:
                unpinned.append(blocks.ids)
        if dropped:
            self.dereference(joined(dropped))
        if unpinned:
            self._unpin_pages(joined(unpinned))

    def release_snapshots(self, tables: Sequence[BlockTable]) -> None:
        """Ends every snapshot of those tables, which are listed once for each."""
        for blocks in tables:
            blocks.snapshots = blocks.snapshot_slots = 0
        self.release(tables, is_pinned=False)

    def dereference(self, ids: Ids) -> None:
        np.subtract.at(self.references, ids, np.int32(1))
        if len(freed := ids[self.references[ids] == 0]):
            self._free_pages(np.unique(freed))

    def pin(self, tables: Iterable[BlockTable]) -> None:
        """For holders that had not pinned. They must bring the pages to the device before they read them."""
        for blocks in tables:
            blocks.pinners += 1
            if blocks.pinners == 1:
                self.pins[blocks.ids] += 1
                blocks._compactions = ABSENT

    def unpin(self, tables: Iterable[BlockTable]) -> None:
        unpinned = []
        for blocks in tables:
            blocks.pinners -= 1
            if not blocks.pinners:
                unpinned.append(blocks.ids)
        self._unpin_pages(joined(unpinned))

    def is_shared(self, page: int) -> bool:
        """A copy to the disk does not count: a write during it leaves the page dirty, to be copied again."""
        references = self.references.item(page)
        return references > 1 and references > 1 + self.is_being_stored.item(page)

    def charge(self, tenant: int, size: int) -> None:
        self.used += size
        self.used_by[tenant] += size

    def _unpin_pages(self, ids: Ids) -> None:
        np.subtract.at(self.pins, ids, np.int32(1))
        if len(idle := ids[(self.pins[ids] == 0) & self.device.holds(ids)]):
            self.on_unpinned(np.unique(idle))

    def _free_pages(self, ids: Ids) -> None:
        units = self.units[ids]
        for pool in self.pools:
            pool.remove(ids, units)
        self.on_freed(ids)
        for tenant, its_units in enumerate(np.bincount(self.tenant[ids], units).tolist()):
            self.charge(tenant, -int(its_units) * UNIT)
        self._free_rows(ids)
