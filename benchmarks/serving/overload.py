"""Ten times the load that a server can take, and a huge JSON body, with its health asked all the while."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attnd.bench import caches, workloads
from attnd.bench.bodies import as_safetensors
from attnd.bench.checking import Expected
from attnd.bench.load import Load, Running
from attnd.bench.result import GOOD, NOT_SENT, Result
from attnd.bench.target import BenchError, BenchRequest, Target
from attnd.bench.workloads import Heads
from attnd.wire import safetensors
from benchmarks.serving.rig import WARMUP, Rig, Row, checked, mb, ms, per_second

QUEUE_REQUESTS = 32
HEALTH_SECONDS = 0.1
FLAT = 1.05  # the most memory under overload, over that at its start


def overload(rig: Rig) -> Iterator[Row]:
    """A GPU outruns the wire on any request that brings its own keys. So these read one very long cache."""
    heads, server, seconds = Heads(32, 1, 64), rig.server("small queue"), rig.seconds(4)
    memory: list[int] = []

    def sample_memory(elapsed: float) -> None:
        if WARMUP + len(memory) * seconds / 5 <= elapsed < WARMUP + seconds:
            memory.append(server.memory())

    with server.awake() as target, caches.filled(target, heads, rig.size(1 << 21, 1 << 14), 1) as (cache,):
        q = workloads.normal(
            np.random.default_rng(2), (rig.size(64, 8), heads.query, heads.size), heads.dtype
        )
        expected = Expected(q, cache.keys, cache.values)
        assert expected.exact  # worked out once, before the load's processes fork
        request = BenchRequest(as_safetensors({"q": q}, caches=[cache.id]), check=expected)
        # A queue that the workers share out may refuse some even here.
        peaks = (Load(target, [[request]] * n, rig.seconds(1.5), WARMUP).run() for n in (4, QUEUE_REQUESTS))
        peak = max(
            (checked(result, "attnd", (GOOD, 429)) for result in peaks), key=lambda result: result.rate
        )
        with Running(_probe(target, seconds, WARMUP)) as probe:
            flood = Load(target, [[request]] * 8 * QUEUE_REQUESTS, seconds, WARMUP, 10 * peak.rate)
            ours = checked(flood.run(sample_memory), "attnd", (GOOD, 429, NOT_SENT))
            health = probe.result()

    sent = (len(ours.statuses) - ours.counts.get(NOT_SENT, 0)) / seconds
    case, share = f"Overload: {sent:,.0f}/s sent, {sent / peak.rate:.1f}x the peak", ours.rate / peak.rate
    good = f"{per_second(ours)} good"
    yield Row(case, good, f"peak {per_second(peak)}", f"{share:.2f}x", "0.9x", share >= 0.9, ours)
    median, high = ours.latency(50, 429), ours.latency(99, 429)
    yield Row("Its 429s", ms(median), "", f"p99 {ms(high)}", "p99 within 100 ms", high <= HEALTH_SECONDS)
    course, growth = ", ".join(f"{size / 1e6:,.0f}" for size in memory), max(memory) / memory[0]
    yield Row("Its memory over time", f"{course} MB", "", f"{growth:.3f}x", f"within {FLAT}x", growth <= FLAT)
    yield _health_row("Its health checks", health)


def parsing(rig: Rig) -> Iterator[Row]:
    """On an idle server, as an overloaded one would refuse the body unread."""
    tokens = rig.size(8448, 512)
    request = workloads.attention(Heads(12, 12, 64), tokens, tokens, json=True)
    request = replace(request, headers={**request.headers, "accept": safetensors.MEDIA_TYPE})
    with rig.server().awake() as target, Running(_probe(target, 2 * target.timeout)) as probe:
        began = time.perf_counter()
        answer = target.call(request)
        took = time.perf_counter() - began
        probe.stop()
        health = probe.result()
    if request.check and (wrong := request.check(answer)):
        raise BenchError(f"attnd gave a wrong answer: {wrong}")
    yield _health_row(f"Health checks while {mb(request.size)} of JSON takes {ms(took)}", health)


def _probe(target: Target, seconds: float, warmup: float = 0) -> Load:
    """Over many connections, so that it reaches every worker."""
    return Load(
        target, [[BenchRequest(path="/health/live", method="GET")]] * 32, seconds, warmup, 200, processes=1
    )


def _health_row(case: str, health: Result) -> Row:
    worst = health.latency(100) if health.counts.keys() == {GOOD} else math.inf
    figure = f"median {ms(health.latency(50))} of {len(health.statuses)}"
    return Row(case, f"worst {ms(worst)}", "", figure, "within 100 ms", worst <= HEALTH_SECONDS)
