"""The Prometheus metrics."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, disable_created_metrics

from attnd import __version__
from attnd.engine.queue import Queue
from attnd.histograms import Histograms

STAGES = ("receive", "decode", "queue", "transfer", "kernel", "encode")

_SECONDS = (50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
_SECONDS_ABOVE = (1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, queue: Queue) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        seconds = (*_SECONDS, *_SECONDS_ABOVE)

        requests = Counter(
            "attnd_requests_total", "Requests answered.", ["route", "status"], registry=registry
        )
        self._durations = Histograms(
            "attnd_request_duration_seconds",
            "From a request's headers to the last byte of its answer.",
            "route",
            seconds,
        )
        stages = Histograms(
            "attnd_stage_duration_seconds",
            "Time that a computed request spent in each stage.",
            "stage",
            (10e-6, 25e-6, *seconds),
        )
        self._batches = Histograms(
            "attnd_batch_requests", "Requests that shared a launch.", "backend", [2**n for n in range(9)]
        )
        for histograms in self._durations, stages, self._batches:
            registry.register(histograms)
        flops = Counter(
            "attnd_flops_total", "Flops computed, for visible pairs only.", ["backend"], registry=registry
        )
        # `labels` takes a lock and checks its arguments on every call.
        self._requests, self._flops = cache(requests.labels), cache(flops.labels)
        self._stages = [stages.labels(stage) for stage in STAGES]

        self.kernel_compiles = Counter(
            "attnd_kernel_compiles_total",
            "Kernels compiled, or loaded from Triton's cache.",
            registry=registry,
        )
        self.engine_restarts = Counter(
            "attnd_engine_restarts_total", "Times that the engine was started again.", registry=registry
        )
        self._build = Gauge(
            "attnd_build_info", "Always 1.", ["version", "device", "backend"], registry=registry
        )
        queued = Gauge("attnd_queue_requests", "Requests admitted and not yet answered.", registry=registry)
        queued.set_function(lambda: queue.requests)
        held = Gauge("attnd_queue_bytes", "Bytes that the admitted requests hold.", registry=registry)
        held.set_function(lambda: queue.bytes)
        self.cache_bytes = Gauge(
            "attnd_cache_bytes", "Bytes that caches and resident tensors hold.", registry=registry
        )
        self.cache_capacity = Gauge(
            "attnd_cache_capacity_bytes", "The most that they may hold.", registry=registry
        )

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._durations.labels(route).observe(seconds)

    def count_stages(self, seconds: tuple[float, ...]) -> None:
        """`seconds` follows STAGES."""
        for stage, duration in zip(self._stages, seconds, strict=True):
            stage.observe(duration)

    def count_batch(self, backend: str, requests: int, flops: int) -> None:
        self._batches.labels(backend).observe(requests)
        self._flops(backend).inc(flops)

    def describe_build(self, device: str, backend: str) -> None:
        self._build.clear()
        self._build.labels(__version__, device, backend).set(1)
