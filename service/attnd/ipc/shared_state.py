"""Counters and status flags at the end of the arena, which any process can read with no message.

Each process has a slot, and writes only that slot's entries. So a process that dies leaves nothing half
done that the supervisor cannot clear.
"""

import time

from attnd.ipc.arena import Arena, Block
from attnd.tenants import MAX_TENANTS

SLOTS = 256
SUPERVISOR, ENGINE, FIRST_WORKER = 1, 2, 3  # process slots; 0 stands for nobody
SERIES_BYTES = 2 << 20  # of metric series, for each slot. Only the part in use takes memory.
NO_QUOTA = 2**62

# Indices into `SharedState.server`. A retiring server takes requests but no new caches; then it drains.
READY, DRAINING, SLOTS_IN_USE, CACHE_BYTES, CACHE_CAPACITY, REFUSED_AT, RETIRING, CACHES = range(8)
# More of them, for the tiers. UNSAVED_SINCE is when the oldest unsaved change was made, or 0.
HOST_BYTES, HOST_CAPACITY, DISK_BYTES, DISK_CAPACITY, UNSAVED_SINCE, STATE_FAILING, RECOVERED_CACHES = range(
    8, 15
)
# Those that describe what an engine holds, and so end with it.
ENGINE_GAUGES = CACHE_BYTES, CACHES, HOST_BYTES, UNSAVED_SINCE, STATE_FAILING, RECOVERED_CACHES

_ROW_BYTES, _FIXED_ROWS = 8 * max(SLOTS, MAX_TENANTS), 32
STATE_BYTES = SLOTS * SERIES_BYTES + (_FIXED_ROWS + 2 * MAX_TENANTS) * _ROW_BYTES

now = time.monotonic_ns  # the same clock in every process


class SharedState:
    def __init__(self, arena: Arena) -> None:
        self.offset = len(arena.memory) - STATE_BYTES
        self._memory = arena.view(Block(self.offset, STATE_BYTES))
        self.server = self._row(0)
        # By slot: the requests and bytes admitted, the connections closed, and the time of the last progress.
        self.requests, self.bytes, self.closed, self.heartbeats = map(self._row, range(1, 5))
        # By tenant: its quotas, which the supervisor writes; and what it uses, which the engine writes.
        self.max_cache_bytes, self.max_caches, self.max_regions = map(self._row, range(5, 8))
        self.cache_bytes, self.caches, self.device_nanoseconds = map(self._row, range(8, 11))
        # By tenant and then by slot: the requests and bytes admitted, of a tenant that has a `queue_share`.
        shares = [self._row(_FIXED_ROWS + index) for index in range(2 * MAX_TENANTS)]
        self.tenant_requests, self.tenant_bytes = shares[:MAX_TENANTS], shares[MAX_TENANTS:]

    def total(self, row: memoryview) -> int:
        return sum(row[: self.server[SLOTS_IN_USE]])

    def open_slot(self, slot: int) -> None:
        self.server[SLOTS_IN_USE] = max(self.server[SLOTS_IN_USE], slot + 1)
        self.heartbeats[slot] = 0

    def clear_slot(self, slot: int) -> None:
        """Its metric series stay, and the slot's next process adds to them, so that no counter falls."""
        for row in self.requests, self.bytes, self.closed, *self.tenant_requests, *self.tenant_bytes:
            row[slot] = 0

    def series(self, slot: int) -> memoryview:
        return self._memory[STATE_BYTES - (slot + 1) * SERIES_BYTES : STATE_BYTES - slot * SERIES_BYTES]

    def takes_new_work(self) -> bool:
        return bool(self.server[READY] and not (self.server[RETIRING] or self.server[DRAINING]))

    def _row(self, index: int) -> memoryview:
        return self._memory[index * _ROW_BYTES : (index + 1) * _ROW_BYTES].cast("q")
