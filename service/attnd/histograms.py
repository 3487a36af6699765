"""Histograms for one thread. A request feeds eight, and the library's own take two locks and a scan each."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector


class Histogram:
    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last has no bound
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value


class Histograms(Collector):
    """A histogram for each value of one label."""

    def __init__(self, name: str, documentation: str, label: str, bounds: Sequence[float]) -> None:
        self._name, self._documentation, self._label = name, documentation, label
        self._bounds = [float(bound) for bound in bounds]
        self._by_value: dict[str, Histogram] = {}

    def labels(self, value: str) -> Histogram:
        if value not in self._by_value:
            self._by_value[value] = Histogram(self._bounds)
        return self._by_value[value]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._documentation, labels=[self._label])
        bounds = [*map(repr, self._bounds), "+Inf"]
        for value, histogram in self._by_value.items():
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([value], buckets, histogram.total)
        yield family
