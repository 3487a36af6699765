"""Counters and status flags at the end of the arena, which any process can read with no message.

Each process has a slot, and writes only that slot's entries. So a process that dies leaves nothing half
done that the supervisor cannot clear.
"""

import time

from attnd.ipc.arena import Arena, Block

SLOTS = 256
SUPERVISOR, ENGINE, FIRST_WORKER = 1, 2, 3  # process slots; 0 stands for nobody
SERIES_BYTES = 320 << 10  # of metric series, for each slot

# Indices into `SharedState.server`. A retiring server takes requests but no new caches; then it drains.
READY, DRAINING, SLOTS_IN_USE, CACHE_BYTES, CACHE_CAPACITY, REFUSED_AT, RETIRING, CACHES = range(8)

_ROW_BYTES = 8 * SLOTS
STATE_BYTES = SLOTS * SERIES_BYTES + (64 << 10)

now = time.monotonic_ns  # the same clock in every process


class SharedState:
    def __init__(self, arena: Arena) -> None:
        self.offset = len(arena.memory) - STATE_BYTES
        self._memory = arena.view(Block(self.offset, STATE_BYTES))
        self.server = self._row(0)
        # By slot: the requests and bytes admitted, the connections closed, and the time of the last progress.
        self.requests, self.bytes, self.closed, self.heartbeats = map(self._row, range(1, 5))

    def total(self, row: memoryview) -> int:
        return sum(row[: self.server[SLOTS_IN_USE]])

    def open_slot(self, slot: int) -> None:
        self.server[SLOTS_IN_USE] = max(self.server[SLOTS_IN_USE], slot + 1)
        self.heartbeats[slot] = 0

    def clear_slot(self, slot: int) -> None:
        """Its metric series stay, and the slot's next process adds to them, so that no counter falls."""
        self.requests[slot] = self.bytes[slot] = self.closed[slot] = 0

    def series(self, slot: int) -> memoryview:
        return self._memory[STATE_BYTES - (slot + 1) * SERIES_BYTES : STATE_BYTES - slot * SERIES_BYTES]

    def takes_new_work(self) -> bool:
        return bool(self.server[READY] and not (self.server[RETIRING] or self.server[DRAINING]))

    def _row(self, index: int) -> memoryview:
        return self._memory[index * _ROW_BYTES : (index + 1) * _ROW_BYTES].cast("q")
