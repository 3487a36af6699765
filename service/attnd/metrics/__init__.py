"""The Prometheus metrics. Any process counts, and any HTTP worker reports for them all."""

from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple, get_args

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from attnd import __version__
from attnd.ipc import shared_state
from attnd.ipc.admission import AdmissionController
from attnd.ipc.commands import Tier
from attnd.ipc.shared_state import CACHE_BYTES, CACHE_CAPACITY, CACHES, READY, SLOTS_IN_USE
from attnd.metrics import shared_series
from attnd.tenants import ADMIN

# The stage "decode" is the parsing of a body, and no decode step.
STAGES = ("receive", "decode", "queue", "transfer", "kernel", "encode")

_SECONDS = (50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
_SECONDS_ABOVE = (1, 2.5, 5, 10, 30, 60)


class Kind(NamedTuple):
    help: str
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()  # of a histogram


_KINDS = {
    "requests": Kind("Requests answered.", ("route", "status")),
    "request_duration_seconds": Kind(
        "From a request's headers to the last byte of its answer.", ("route",), (*_SECONDS, *_SECONDS_ABOVE)
    ),
    "tenant_requests": Kind("Requests answered, by tenant.", ("tenant", "status")),
    "tenant_request_duration_seconds": Kind(
        "As attnd_request_duration_seconds, by tenant.", ("tenant",), (*_SECONDS, *_SECONDS_ABOVE)
    ),
    "stage_duration_seconds": Kind(
        "Time that a computed request spent in each stage.",
        ("stage",),
        (10e-6, 25e-6, *_SECONDS, *_SECONDS_ABOVE),
    ),
    "batch_requests": Kind("Requests that shared a launch.", ("backend",), tuple(2**n for n in range(9))),
    "engine_requests": Kind("Requests that the engine computed, by the path that they took.", ("path",)),
    "template_lookups": Kind("Repeatable requests, by whether a worker could skip the parse.", ("result",)),
    "flops": Kind("Flops computed, for visible pairs only.", ("backend",)),
    "kernel_compiles": Kind("Kernels compiled, or loaded from Triton's cache."),
    "engine_restarts": Kind("Times that the engine was started again."),
    "worker_restarts": Kind("Times that an HTTP worker was started again."),
    "tenants_reloads": Kind("Times that SIGHUP read --tenants again.", ("result",)),
    "tier_copied_bytes": Kind("Bytes of pages copied from one tier to another.", ("source", "target")),
    "state_errors": Kind("Failed reads and writes of --state-dir, and damage found in it.", ("kind",)),
}

StateError = Literal["write", "read", "damaged"]


class Counter(NamedTuple):
    values: "memoryview[float]"

    def inc(self, amount: float = 1) -> None:
        self.values[0] += amount


class Metrics:
    """Counts in the slot of the process that `queue` belongs to. For one thread only."""

    def __init__(self, queue: AdmissionController) -> None:
        self._admission, self._shared, memory = queue, queue.shared, queue.shared.series(queue.slot)
        self._build: list[str] = []
        self._has_fallen_back = False
        self.tenant_names: list[str] = []  # by id
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._counter = cache(lambda *key: shared_series.find(memory, tuple(map(str, key))))
        self._histogram = cache(
            lambda *key: shared_series.Histogram(shared_series.find(memory, key), _KINDS[key[0]].bounds)
        )
        self._request_series = cache(self._find_request_series)
        self._stages = [self._histogram("stage_duration_seconds", stage) for stage in STAGES]
        self.template_hits = Counter(self._counter("template_lookups", "hit"))
        self.template_misses = Counter(self._counter("template_lookups", "miss"))
        self.kernel_compiles = Counter(self._counter("kernel_compiles"))
        self.engine_restarts = Counter(self._counter("engine_restarts"))
        self.worker_restarts = Counter(self._counter("worker_restarts"))

    def count_request(self, route: str, status: int, seconds: float, tenant: str | None = None) -> None:
        for counter, histogram in self._request_series(route, status, tenant):
            counter[0] += 1
            histogram.observe(seconds)

    def _find_request_series(
        self, route: str, status: int, tenant: str | None
    ) -> list[tuple["memoryview[float]", shared_series.Histogram]]:
        return [
            (
                self._counter(f"{by}requests", label, status),
                self._histogram(f"{by}request_duration_seconds", label),
            )
            for by, label in (("", route), ("tenant_", tenant))
            if label
        ]

    def count_reload(self, result: Literal["ok", "refused"], times: int = 1) -> None:
        self._counter("tenants_reloads", result)[0] += times

    def count_copy(self, source: Tier, target: Tier, size: int) -> None:
        self._counter("tier_copied_bytes", source, target)[0] += size

    def count_state_error(self, kind: StateError, times: int = 1) -> None:
        self._counter("state_errors", kind)[0] += times

    def start_tier_counters(self) -> None:
        """At zero, so that a query sees the first event as an increase."""
        self.count_copy("host", "device", 0)
        self.count_copy("disk", "device", 0)
        for kind in get_args(StateError):
            self.count_state_error(kind, 0)

    def count_stages(self, seconds: tuple[float, ...]) -> None:
        """`seconds` follows STAGES."""
        shared_series.observe_each(self._stages, seconds)

    def count_path(self, path: Literal["decode_fast_path", "replay", "general"], requests: int = 1) -> None:
        if self._shared.server[READY]:
            self._counter("engine_requests", path)[0] += requests

    def count_batch(self, backend: str, requests: int, flops: int) -> None:
        if self._shared.server[READY]:  # the self-test is not traffic
            self._histogram("batch_requests", backend).observe(requests)
            self._counter("flops", backend)[0] += flops

    def describe_build(self, device: str, backend: str, fallback: str | None = None) -> None:
        self._build, self._has_fallen_back = [__version__, device, backend], fallback is not None

    def collect(self) -> Iterator[Metric]:
        """The sums over all processes, as prometheus_client asks for them."""
        shared = self._shared
        sums = shared_series.add_up(map(shared.series, range(shared.server[SLOTS_IN_USE])))
        for name, (text, labels, bounds) in _KINDS.items():
            found = [(key[1:], values) for key, values in sums.items() if key[0] == name]
            if bounds:
                histogram = HistogramMetricFamily(f"attnd_{name}", text, labels=labels)
                edges = [*(repr(float(bound)) for bound in bounds), "+Inf"]
                for its_labels, values in found:
                    histogram.add_metric(
                        its_labels, list(zip(edges, values[1:].cumsum(), strict=False)), values[0]
                    )
                yield histogram
            else:
                counter = CounterMetricFamily(f"attnd_{name}", text, labels=labels)
                for its_labels, values in found:
                    counter.add_metric(its_labels, values[0])
                yield counter

        for name, text, value in (
            ("queue_requests", "Requests admitted and not yet answered.", shared.total(shared.requests)),
            ("queue_bytes", "Bytes that the admitted requests hold.", shared.total(shared.bytes)),
            ("cache_bytes", "Bytes that caches and resident tensors hold.", shared.server[CACHE_BYTES]),
            ("cache_capacity_bytes", "The most that they may hold.", shared.server[CACHE_CAPACITY]),
            ("caches", "Caches that exist.", shared.server[CACHES]),
            (
                "queue_capacity_requests",
                "The most requests that may be admitted.",
                self._admission.max_requests,
            ),
            ("queue_capacity_bytes", "The most bytes that they may hold.", self._admission.max_bytes),
            ("ready", "1 while /health/ready answers 200.", shared.takes_new_work()),
            ("backend_fallback", "1 if the fastest back end for the device is off.", self._has_fallen_back),
        ):
            yield GaugeMetricFamily(f"attnd_{name}", text, value)
        yield from self._collect_tiers()
        yield from self._collect_tenants()
        build = GaugeMetricFamily("attnd_build_info", "Always 1.", labels=["version", "device", "backend"])
        if self._build:
            build.add_metric(self._build, 1)
        yield build

    def _collect_tiers(self) -> Iterator[Metric]:
        server = self._shared.server
        held = GaugeMetricFamily("attnd_tier_bytes", "Bytes that each tier holds.", labels=["tier"])
        most = GaugeMetricFamily("attnd_tier_capacity_bytes", "Each tier's budget.", labels=["tier"])
        for tier, used, capacity in (
            ("device", CACHE_BYTES, CACHE_CAPACITY),
            ("host", shared_state.HOST_BYTES, shared_state.HOST_CAPACITY),
            ("disk", shared_state.DISK_BYTES, shared_state.DISK_CAPACITY),
        ):
            held.add_metric([tier], server[used])
            most.add_metric([tier], server[capacity])
        yield from (held, most)
        since, in_memory = (
            server[shared_state.UNSAVED_SINCE],
            server[shared_state.HOST_CAPACITY] + server[CACHE_CAPACITY],
        )
        for name, text, value in (
            ("cache_total_bytes", "Bytes held in all tiers, each page once.", sum(self._shared.cache_bytes)),
            (
                "cache_total_capacity_bytes",
                "The most that may be.",
                server[shared_state.DISK_CAPACITY] or in_memory,
            ),
            (
                "state_lag_seconds",
                "The age of the oldest change that --state-dir may lack.",
                max(shared_state.now() - since, 0) / 1e9 if since else 0,
            ),
            ("state_failing", "1 while --state-dir cannot be written.", server[shared_state.STATE_FAILING]),
            ("recovered_caches", "Caches that a crash cut short.", server[shared_state.RECOVERED_CACHES]),
        ):
            yield GaugeMetricFamily(f"attnd_{name}", text, value)

    def _collect_tenants(self) -> Iterator[Metric]:
        shared = self._shared
        for kind, name, text, row, unit in (
            (CounterMetricFamily, "device_seconds", "The engine's time.", shared.device_nanoseconds, 1e-9),
            (GaugeMetricFamily, "cache_bytes", "Of its caches and resident tensors.", shared.cache_bytes, 1),
            (GaugeMetricFamily, "caches", "Its caches.", shared.caches, 1),
        ):
            family = kind(f"attnd_tenant_{name}", f"By tenant. {text}", labels=["tenant"])
            for tenant_id, tenant in enumerate(self.tenant_names):
                if tenant_id != ADMIN:
                    family.add_metric([tenant], row[tenant_id] * unit)
            yield family
