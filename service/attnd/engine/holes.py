"""The free runs of the pool, in units."""

import numpy as np

from attnd_kernels.spec.ranges import Ints


class Holes:
    def __init__(self, units: int) -> None:
        # Sorted, not empty, and never adjacent.
        self.starts: Ints = np.zeros(min(units, 1), np.int64)
        self.stops: Ints = self.starts + units

    def take(self, units: int, count: int) -> Ints | None:
        """The starts of `count` blocks, lowest first; or None if the holes are too small for them."""
        if len(self.starts) and (stop := self.starts.item(0) + units * count) < self.stops.item(0):
            start, self.starts[0] = self.starts.item(0), stop
            return np.arange(start, stop, units)
        fitting = (self.stops - self.starts) // units
        ends = fitting.cumsum()
        if not len(ends) or ends[-1] < count:
            return None
        used = int(ends.searchsorted(count)) + 1
        taken = fitting[:used]
        taken[-1] -= ends[used - 1] - count
        before = taken.cumsum() - taken
        blocks: Ints = (self.starts[:used] - before * units).repeat(taken) + np.arange(count) * units
        self.starts[:used] += taken * units
        left = self.starts < self.stops
        self.starts, self.stops = self.starts[left], self.stops[left]
        return blocks

    def give_back(self, starts: Ints, stops: Ints) -> None:
        if not len(starts):
            return
        # No two overlap, so the two lists sort into the same order.
        starts = np.sort(np.concatenate([self.starts, starts]), kind="stable")
        stops = np.sort(np.concatenate([self.stops, stops]), kind="stable")
        apart = starts[1:] > stops[:-1]
        self.starts, self.stops = starts[np.append(True, apart)], stops[np.append(apart, True)]

    def join(self, units: int) -> tuple[Ints, Ints, Ints]:
        """Makes a hole that large out of the neighbouring holes that have the least between them.

        Returns the runs between them, which the caller must slide down: starts, stops and distances.
        """
        sizes = self.stops - self.starts
        ends = sizes.cumsum()
        lasts = ends.searchsorted(ends - sizes + units)
        (firsts,) = (lasts < len(ends)).nonzero()
        taken_before = self.stops - ends
        first = int(firsts[(taken_before[lasts[firsts]] - taken_before[firsts]).argmin()])
        last = int(lasts[first])

        distances = sizes[first : last + 1].cumsum()
        runs = self.stops[first:last].copy(), self.starts[first + 1 : last + 1].copy(), distances[:-1]
        self.starts[last] = self.stops[last] - distances[-1]
        self.starts, self.stops = (
            np.delete(edges, slice(first, last)) for edges in (self.starts, self.stops)
        )
        return runs
