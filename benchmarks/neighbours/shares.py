"""Two tenants that both keep the device busy, and what tenants cost when nobody competes."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import orjson

from attnd.bench import caches
from attnd.bench.checking import Expected
from attnd.bench.load import Load, Running
from attnd.bench.result import GOOD, NO_RESPONSE
from attnd.bench.target import BenchError, BenchRequest, Target
from attnd.bench.workloads import Script, normal
from benchmarks.serving.rig import LLAMA, checked
from benchmarks.serving.servers import Server

CONNECTIONS = 64, 4
TURNS = 5
LEAST_SHARE, LEAST_RATE = 0.4, 0.95
# By device: what each request is, its rows, and the tokens that they attend to.
WORK = {
    "cuda": [("decode steps", 1, 131072), ("short prefills", 32, 65536), ("long prefills", 256, 131072)],
    "cpu": [("decode steps", 1, 8192), ("short prefills", 16, 256), ("long prefills", 64, 2048)],
}


@contextlib.contextmanager
def on_forks(target: Target, rows: int, tokens: int, count: int) -> Iterator[list[Script]]:
    """The same request on a fork for each connection, so that no cache's queue holds another back."""
    q = normal(np.random.default_rng(0), (rows, LLAMA.query, LLAMA.size), LLAMA.dtype)
    with caches.filled(target, LLAMA, tokens, 1) as (cache,), contextlib.ExitStack() as stack:
        check = Expected(q, cache.keys, cache.values)
        scripts: list[Script] = []
        for _ in range(count):
            made = target.call(BenchRequest(path=f"/v1/caches/{cache.id}/fork"))
            stack.callback((fork := replace(cache, id=orjson.loads(made)["id"])).delete, target)
            scripts.append([fork.attend({"q": q}, tokens, check)])
        if wrong := check(target.call(scripts[0][0])):  # first, for any compile
            raise BenchError(f"a wrong answer: {wrong}")
        yield scripts


def share(server: Server, keys: Sequence[str], device: str, seconds: float) -> None:
    """Both send the same request, so their counts of answers show the shares without trusting a metric."""
    for name, rows, tokens in WORK[device]:
        with contextlib.ExitStack() as stack:
            loads = []
            for key, count in zip(keys, CONNECTIONS, strict=True):
                target = replace(server.target, api_key=key)
                loads.append(
                    Load(target, stack.enter_context(on_forks(target, rows, tokens, count)), seconds, 1)
                )
            running = [stack.enter_context(Running(load)) for load in loads]
            many, few = (checked(each.result(), server.name, (GOOD, NO_RESPONSE)).rate for each in running)
        part = few / (many + few)
        verdict = "met" if LEAST_SHARE <= part <= 1 - LEAST_SHARE else "MISSED"
        rates = f"{CONNECTIONS[0]} connections get {many:,.1f}/s, and {CONNECTIONS[1]} get {few:,.1f}/s"
        print(f"{name}, {rows} x {tokens:,}: {rates}, or {part:.0%}; at least {LEAST_SHARE:.0%}: {verdict}")


def overhead(server: Server, plain: Server, keys: Sequence[str], device: str, seconds: float) -> None:
    """Steps a second with no keys, with each tenant, and with the callers split between them. In turns."""
    callers, tokens = (256, 1024) if device == "cuda" else (8, 256)
    tenants = [replace(server.target, api_key=key) for key in keys]
    cases = {
        "no tenants": [plain.target],
        "one tenant": tenants[:1],
        "one with quotas": tenants[1:],
        "both": tenants,
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    with contextlib.ExitStack() as stack:
        filled = {
            target: stack.enter_context(caches.filled(target, LLAMA, tokens, callers))
            for target in (plain.target, *tenants)
        }
        scripts = {target: caches.steps(LLAMA, its) for target, its in filled.items()}
        for name in [*cases] * TURNS:
            count = len(targets := cases[name])
            with contextlib.ExitStack() as loads:
                running = []
                for target in targets:
                    for cache in filled[target]:
                        body = orjson.dumps({"length": tokens})
                        target.call(BenchRequest((body,), path=f"/v1/caches/{cache.id}/truncate"))
                for target in targets:
                    load = Load(target, scripts[target][::count], seconds / TURNS, 0.3)
                    load = replace(load, processes=max(load.process_count // count, 1))
                    running.append(loads.enter_context(Running(load)))
                rates[name].append(sum(checked(each.result(), name).rate for each in running))
    for name, found in rates.items():
        ratio = statistics.median(found) / statistics.median(rates["no tenants"])
        verdict = f"at least {LEAST_RATE}: {'met' if ratio >= LEAST_RATE else 'MISSED'}"
        figures = ", ".join(f"{rate:,.0f}" for rate in found)
        print(f"{callers} callers, {name}: {figures} steps/s; {ratio:.2f}x; {verdict}")
