"""Decode steps on caches that live on the server."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import orjson

from attnd.bench.bodies import JSON, as_safetensors
from attnd.bench.checking import Expected
from attnd.bench.target import BenchError, Request, Target
from attnd.bench.workloads import Heads, Script, normal
from attnd.wire import safetensors
from attnd.wire.tensors import Array

STEPS = 64  # between truncations
FILL_TOKENS = 8192  # in one request
FILL_THREADS = 8
OFFSETS = 1024  # where a run of tokens may start in the pool that all caches are filled from


@dataclass
class Cache:
    """One of the server's caches, and what it holds."""

    id: str
    keys: list[Array] = field(default_factory=list)
    values: list[Array] = field(default_factory=list)

    @property
    def length(self) -> int:
        return sum(map(len, self.keys))

    def attend(self, tensors: dict[str, Array], position: int, check: Expected | None = None) -> Request:
        body = as_safetensors(tensors, caches=[self.id], positions=[position])
        # The id is in the body, so a proxy needs the header to find the replica.
        headers = {"content-type": safetensors.MEDIA_TYPE, "x-attnd-replica": self.id.partition(".")[0]}
        return Request(body, headers, check)

    def delete(self, target: Target) -> None:
        target.call(Request(path=f"/v1/caches/{self.id}", method="DELETE"))


@contextlib.contextmanager
def filled(target: Target, heads: Heads, tokens: int, count: int) -> Iterator[list[Cache]]:
    """Caches that are deleted afterwards. None is a fork: shared pages would be read faster."""
    rng = np.random.default_rng(0)
    pool = normal(rng, (min(tokens, FILL_TOKENS) + OFFSETS, heads.key, heads.size), heads.dtype)
    q = normal(rng, (1, heads.query, heads.size), heads.dtype)
    shape = orjson.dumps({"layers": 1, "kv_heads": heads.key, "head_dim": heads.size, "dtype": heads.dtype})
    caches: list[Cache] = []

    def fill(cache: Cache, seed: int) -> None:
        offsets = np.random.default_rng(seed)
        for start in range(0, tokens, FILL_TOKENS):
            run = min(FILL_TOKENS, tokens - start)
            k, v = (pool[offset : offset + run] for offset in offsets.choice(OFFSETS, 2, replace=False))
            _call_patiently(target, cache.attend({"q": q, "k": k, "v": v}, start))
            cache.keys.append(k)
            cache.values.append(v)

    try:
        for _ in range(count):
            answer = target.call(Request((shape,), {"content-type": JSON}, path="/v1/caches"))
            caches.append(Cache(orjson.loads(answer)["id"]))
        with ThreadPoolExecutor(FILL_THREADS) as threads:
            list(threads.map(fill, caches, itertools.count()))
        yield caches
    finally:
        _delete(target, caches)


def steps(heads: Heads, caches: list[Cache]) -> list[Script]:
    """For each cache, steps of one token each, then a truncation back to its present length."""
    rng = np.random.default_rng(1)
    q = normal(rng, (STEPS, heads.query, heads.size), heads.dtype)
    v = normal(rng, (STEPS, heads.key, heads.size), heads.dtype)
    # One token among thousands would not show in the answer. So each new key leans towards one of its own
    # queries, until it weighs about as much as the cache.
    lean = np.log(caches[0].length + 1) / np.sqrt(heads.size)
    k = np.ascontiguousarray(q[:, :: heads.query // heads.key].astype(np.float32) * lean, q.dtype)

    def script(cache: Cache) -> Iterator[Request]:
        length = cache.length
        for n in range(STEPS):
            token = {"q": q[n : n + 1], "k": k[n : n + 1], "v": v[n : n + 1]}
            check = Expected(token["q"], [*cache.keys, k[: n + 1]], [*cache.values, v[: n + 1]])
            yield cache.attend(token, length + n, check)
        body = orjson.dumps({"length": length})
        yield Request((body,), {"content-type": JSON}, path=f"/v1/caches/{cache.id}/truncate", upkeep=True)

    return [list(script(cache)) for cache in caches]


def _call_patiently(target: Target, request: Request) -> None:
    deadline = time.monotonic() + target.timeout
    while True:
        try:
            target.call(request)
            return
        except BenchError as error:
            if error.status != 429 or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _delete(target: Target, caches: list[Cache]) -> None:
    for cache in caches:
        try:
            cache.delete(target)
        except BenchError as error:
            if error.status is None:
                return  # the server is gone or stuck; if it comes back, the idle caches expire
