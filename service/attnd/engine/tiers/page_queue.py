"""The order in which pages leave a tier."""

from collections import deque
from collections.abc import Callable
from itertools import count

from attnd.engine.kv_cache.columns import Flags, Ids, joined
from attnd.engine.kv_cache.page_registry import PageRegistry
from attnd_kernels.pages import UNIT

PIECE_PAGES = 4096  # the most that move at once, since each costs the host some time whatever its size

_ticks = count(1)


class PageQueue:
    """Pages in the order in which they were last added to any queue.

    Nothing is ever taken out by name: a page is dropped once it is found to fail `is_member`.
    """

    def __init__(self, registry: PageRegistry, is_member: Callable[[Ids], Flags]) -> None:
        self._registry, self._is_member = registry, is_member
        self._runs: deque[tuple[int, Ids]] = deque()  # each with the tick at which it was added
        self._added = 0  # pages, since all runs were last sifted

    def add(self, ids: Ids) -> None:
        self._registry.queued_at[ids] = tick = next(_ticks)
        self._runs += ((tick, ids[first : first + PIECE_PAGES]) for first in range(0, len(ids), PIECE_PAGES))
        self._added += len(ids)
        if self._added > len(self._registry) + PIECE_PAGES:
            self._runs, self._added = deque(run for run in map(self._sifted, self._runs) if len(run[1])), 0

    def oldest(self, size: int) -> Ids:
        """About `size` bytes of the first pages that may move now; fewer if there are no more."""
        registry, seen, found, pages, left = self._registry, [], [], 0, size
        while self._runs and left > 0 and pages < PIECE_PAGES:
            _, ids = run = self._sifted(self._runs.popleft())
            if len(ids):
                seen.append(run)
                found.append(ids[(registry.pins[ids] == 0) & ~registry.is_in_flight[ids]])
                pages, left = pages + len(found[-1]), left - registry.size_of(found[-1])
        self._runs.extendleft(reversed(seen))
        return leading(registry, joined(found), size, is_cover=True)

    def _sifted(self, run: tuple[int, Ids]) -> tuple[int, Ids]:
        tick, ids = run
        return tick, ids[(self._registry.queued_at[ids] == tick) & self._is_member(ids)]


def leading(registry: PageRegistry, ids: Ids, size: int, is_cover: bool = False) -> Ids:
    """The first pages, up to a piece: as many as fit in `size` bytes; or as few as cover it."""
    ends = registry.units[ids[:PIECE_PAGES]].cumsum() * UNIT
    return ids[
        : min(ends.searchsorted(size) + 1 if is_cover else ends.searchsorted(size, "right"), len(ends))
    ]
