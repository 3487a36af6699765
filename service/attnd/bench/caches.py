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
from attnd.bench.target import BenchError, BenchRequest, Target
from attnd.bench.workloads import Heads, Script, normal
from attnd.wire import safetensors
from attnd.wire.tensors import Array

STEPS = 64  # decode steps between two truncations
FILL_TOKENS = 8192  # in one request
FILL_THREADS = 8
OFFSETS = 1024  # each cache is filled from one shared pool of tokens, starting at one of this many offsets


@dataclass
class FilledCache:
    """A cache on the server, with the keys and values sent to it, from which results are checked."""

    id: str
    keys: list[Array] = field(default_factory=list)
    values: list[Array] = field(default_factory=list)

    @property
    def length(self) -> int:
        return sum(map(len, self.keys))

    def attend(self, tensors: dict[str, Array], position: int, check: Expected | None = None) -> BenchRequest:
        body = as_safetensors(tensors, caches=[self.id], positions=[position])
        # The id is in the body, so a proxy needs the header to find the replica.
        headers = {"content-type": safetensors.MEDIA_TYPE, "x-attnd-replica": self.id.partition(".")[0]}
        return BenchRequest(body, headers, check)

    def delete(self, target: Target) -> None:
        target.call(BenchRequest(path=f"/v1/caches/{self.id}", method="DELETE"))


@contextlib.contextmanager
def filled(target: Target, heads: Heads, tokens: int, count: int) -> Iterator[list[FilledCache]]:
    """Creates and fills caches, and deletes them on exit. No forks: shared pages would read faster."""
    rng = np.random.default_rng(0)
    pool = normal(rng, (min(tokens, FILL_TOKENS) + OFFSETS, heads.key, heads.size), heads.dtype)
    q = normal(rng, (1, heads.query, heads.size), heads.dtype)
    shape = orjson.dumps({"layers": 1, "kv_heads": heads.key, "head_dim": heads.size, "dtype": heads.dtype})
    caches: list[FilledCache] = []

    def fill(cache: FilledCache, seed: int) -> None:
        offsets = np.random.default_rng(seed)
        for start in range(0, tokens, FILL_TOKENS):
            run = min(FILL_TOKENS, tokens - start)
            k, v = (pool[offset : offset + run] for offset in offsets.choice(OFFSETS, 2, replace=False))
            _call_with_retries(target, cache.attend({"q": q, "k": k, "v": v}, start))
            cache.keys.append(k)
            cache.values.append(v)

    try:
        for _ in range(count):
            response = target.call(BenchRequest((shape,), {"content-type": JSON}, path="/v1/caches"))
            caches.append(FilledCache(orjson.loads(response)["id"]))
        with ThreadPoolExecutor(FILL_THREADS) as threads:
            list(threads.map(fill, caches, itertools.count()))
        yield caches
    finally:
        _delete(target, caches)


def steps(heads: Heads, caches: list[FilledCache]) -> list[Script]:
    """For each cache, steps of one token each, then a truncation back to its present length."""
    rng = np.random.default_rng(1)
    q = normal(rng, (STEPS, heads.query, heads.size), heads.dtype)
    v = normal(rng, (STEPS, heads.key, heads.size), heads.dtype)
    # One token among thousands would barely change the output, so a lost append would pass the check.
    # Each new key is therefore a multiple of its own query, and weighs about as much as the whole cache.
    lean = np.log(caches[0].length + 1) / np.sqrt(heads.size)
    k = np.ascontiguousarray(q[:, :: heads.query // heads.key].astype(np.float32) * lean, q.dtype)

    def script(cache: FilledCache) -> Iterator[BenchRequest]:
        length = cache.length
        for n in range(STEPS):
            token = {"q": q[n : n + 1], "k": k[n : n + 1], "v": v[n : n + 1]}
            check = Expected(token["q"], [*cache.keys, k[: n + 1]], [*cache.values, v[: n + 1]])
            yield cache.attend(token, length + n, check)
        body, path = orjson.dumps({"length": length}), f"/v1/caches/{cache.id}/truncate"
        yield BenchRequest((body,), {"content-type": JSON}, path=path, upkeep=True)

    return [list(script(cache)) for cache in caches]


def _call_with_retries(target: Target, request: BenchRequest) -> None:
    deadline = time.monotonic() + target.timeout
    while True:
        try:
            target.call(request)
            return
        except BenchError as error:
            if error.status != 429 or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _delete(target: Target, caches: list[FilledCache]) -> None:
    for cache in caches:
        try:
            cache.delete(target)
        except BenchError as error:
            if error.status is None:
                return  # the server is gone or stuck; if it comes back, the idle caches expire
