"""The cases on caches."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

import orjson

from attnd.bench import caches, workloads
from attnd.bench.target import BenchError, BenchRequest
from benchmarks.serving.rig import LLAMA, Rig, Row, echoed, faster, mb, ms, per_second
from benchmarks.serving.servers import metrics

TOKEN_BYTES = 2 * LLAMA.key * LLAMA.size * 2
FORKS = 9
PAGE_TOKENS = 128  # a fork's own page table counts too, but is far smaller than a page


def step(rig: Rig) -> Iterator[Row]:
    tokens = rig.size(4096, 256)
    with rig.server().awake() as target, caches.filled(target, LLAMA, tokens, 1) as filled:
        (script,) = caches.steps(LLAMA, filled)
        ours = rig.measure([script])
    echo = f"echo {ms(rig.measure([[echoed(script[0])]], 1).latency(50))}"
    median, case = ours.latency(50), f"One caller, one step, {tokens:,} tokens"
    yield Row(case, ms(median), echo, f"p99 {ms(ours.latency(99))}", "under 0.7 ms", median < 0.0007, ours)


def context(rig: Rig) -> Iterator[Row]:
    tokens = rig.size(32768, 1024)
    with rig.server().awake() as target, caches.filled(target, LLAMA, tokens, 1) as filled:
        ours = rig.measure(caches.steps(LLAMA, filled))
    request = workloads.attention(LLAMA, 1, tokens)
    name, whole = f"sending the context's {mb(request.size)}", rig.measure([[request]])
    yield faster(f"One step at {tokens:,} tokens", ours, name, whole, 100)._replace(result=ours)


def decode(rig: Rig) -> Iterator[Row]:
    callers, tokens = rig.size(256, 8), rig.size(4096, 256)
    with rig.server().awake() as target, caches.filled(target, LLAMA, tokens, callers) as filled:
        scripts = caches.steps(LLAMA, filled)
        with rig.profiled("A step"):
            ours = rig.measure(scripts, 3)
    with rig.profiled("An echo"):
        echo = rig.measure([[echoed(script[0])] for script in scripts], 3)
    case, ratio = f"{callers} callers, steps on {tokens:,}-token caches", ours.rate / echo.rate
    yield Row(
        case, per_second(ours), "", f"p99 {ms(ours.latency(99))}", "20,000/s", ours.rate >= 20_000, ours
    )
    yield Row("", per_second(ours), f"echo {per_second(echo)}", f"{ratio:.2f}x")


def fork(rig: Rig) -> Iterator[Row]:
    tokens, times = rig.size(131072, 4096), []
    with (
        rig.server().awake() as target,
        caches.filled(target, LLAMA, tokens, 1) as (cache,),
        contextlib.ExitStack() as forks,
    ):
        before = metrics(target)["attnd_cache_bytes"]
        if before < tokens * TOKEN_BYTES:
            raise BenchError(f"attnd_cache_bytes is {before:.0f}, which is less than the cache holds")
        for _ in range(FORKS):
            began = time.perf_counter()
            answer = target.call(BenchRequest(path=f"/v1/caches/{cache.id}/fork"))
            times.append(time.perf_counter() - began)
            copy = replace(cache, id=orjson.loads(answer)["id"])
            forks.callback(copy.delete, target)
        growth = (metrics(target)["attnd_cache_bytes"] - before) / FORKS
        request = caches.steps(LLAMA, [copy])[0][0]
        if request.check and (wrong := request.check(target.call(request))):
            raise BenchError(f"a fork gave a wrong answer: {wrong}")
    case, figure = f"A fork of {tokens:,} tokens", f"{growth:,.0f} bytes more than {mb(before)}"
    met = growth < PAGE_TOKENS * TOKEN_BYTES
    yield Row(case, ms(statistics.median(times)), "", figure, "no page copied", met)
