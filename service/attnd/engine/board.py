"""Figures that the processes share at the end of the arena, where they can be read with no message.

Each process has a seat, and writes only that seat's figures. One that dies thus leaves nothing half done
that the supervisor cannot clear.
"""

import time

from attnd.engine.arena import Arena, Block

SEATS = 256
SUPERVISOR, ENGINE, FIRST_WORKER = 1, 2, 3  # seat 0 stands for nobody
SERIES_BYTES = 320 << 10  # for each seat

# What holds for the whole server.
READY, DRAINING, SEATS_IN_USE, CACHE_BYTES, CACHE_CAPACITY, REFUSED_AT = range(6)
RETIRING, CACHES = 6, 7  # retiring comes before draining: it takes requests, but no new caches

_ROWS = 5
_ROW_BYTES = 8 * SEATS
BOARD_BYTES = SEATS * SERIES_BYTES + (64 << 10)


class Board:
    def __init__(self, arena: Arena) -> None:
        self.offset = len(arena.memory) - BOARD_BYTES
        self._memory = arena.view(Block(self.offset, BOARD_BYTES))
        rows = (self._memory[n * _ROW_BYTES : (n + 1) * _ROW_BYTES].cast("q") for n in range(_ROWS))
        # Then by seat: what it has admitted, the connections it has closed, and when it last made progress.
        self.server, self.requests, self.bytes, self.closed, self.beats = rows

    def total(self, row: memoryview) -> int:
        return sum(row[: self.server[SEATS_IN_USE]])

    def open_seat(self, seat: int) -> None:
        self.server[SEATS_IN_USE] = max(self.server[SEATS_IN_USE], seat + 1)
        self.beats[seat] = 0

    def clear_seat(self, seat: int) -> None:
        """Its series stay, and the seat's next process adds to them: a counter never falls."""
        self.requests[seat] = self.bytes[seat] = self.closed[seat] = 0

    def series(self, seat: int) -> memoryview:
        return self._memory[BOARD_BYTES - (seat + 1) * SERIES_BYTES : BOARD_BYTES - seat * SERIES_BYTES]

    def post_cache_bytes(self, used: int) -> None:
        self.server[CACHE_BYTES] = used

    def post_caches(self, count: int) -> None:
        self.server[CACHES] = count

    def takes_new_work(self) -> bool:
        return bool(self.server[READY] and not (self.server[RETIRING] or self.server[DRAINING]))


now = time.monotonic_ns  # the same clock in every process
