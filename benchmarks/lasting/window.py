"""An endless stream through a window: its memory, and its last step beside its first."""

import statistics

import numpy as np
import orjson

import attnd
from attnd.bench.bodies import as_safetensors
from attnd.bench.caches import STEPS
from attnd.bench.checking import Expected, Mask
from attnd.bench.load import Load
from attnd.bench.target import BenchRequest
from attnd.bench.workloads import Script, normal
from attnd.wire import safetensors
from attnd.wire.tensors import Array
from benchmarks.lasting.rig import Rig, verdict
from benchmarks.serving.rig import LLAMA, checked, mb, ms
from benchmarks.serving.servers import Server

MOST_SLOWER = 1.1
TURNS = 5


def measure(rig: Rig, server: Server) -> None:
    window, tokens, rng = rig.size(4096, 256), rig.size(1_000_000, 20_000), np.random.default_rng(0)
    pool = normal(rng, (2 * window, LLAMA.key, LLAMA.size), LLAMA.dtype)
    (engine,) = server.processes("attnd.engine.main")
    # The timed steps are taken back, for which the window must be that much wider.
    fields = {"kv_heads": LLAMA.key, "head_dim": LLAMA.size, "dtype": LLAMA.dtype, "window": window + STEPS}
    with attnd.Client(server.target.url).create_caches(2, **fields) as caches:  # type: ignore[arg-type]
        scripts, sizes, memory = [], [], []
        for cache, length in zip(caches, (window, tokens), strict=True):
            while cache.lengths[0] < length:
                k, v = (pool[first : first + window] for first in rng.choice(window, 2))
                cache.append(k, v, layout="shd")
                sizes.append(cache.describe()["bytes"])
                memory.append(engine.memory_info().rss)
            scripts.append(_steps(cache, k, v, rng))
        medians: list[list[float]] = [[], []]
        for _ in range(TURNS):
            for script, its in zip(scripts, medians, strict=True):
                server.target.call(script[-1])
                its.append(checked(Load(server.target, [script], 0.3, 0.1).run(), server.name).latency(50))
        first, last = map(statistics.median, medians)
        print(
            f"{caches[1].lengths[0]:,} tokens through a window of {window:,}, appended {window:,} at a time:"
        )
    is_flat = len(set(sizes[4:])) == 1
    print(f"  it held {min(sizes[4:]):,} to {max(sizes[4:]):,} bytes; flat: {'met' if is_flat else 'MISSED'}")
    print(
        f"  the engine held {mb(memory[len(memory) // 4])} after a quarter, and {mb(memory[-1])} at the end"
    )
    print(
        f"  a step at first {ms(first)}, at last {ms(last)}: {verdict(last / first, MOST_SLOWER, False)}",
        flush=True,
    )


def _steps(cache: attnd.Cache, keys: Array, values: Array, rng: np.random.Generator) -> Script:
    """`keys` and `values` are the cache's last window."""
    (length,), mask = cache.lengths, Mask(len(keys), 0)
    q = normal(rng, (STEPS, LLAMA.query, LLAMA.size), LLAMA.dtype)
    k, v = normal(rng, (2, STEPS, LLAMA.key, LLAMA.size), LLAMA.dtype)
    script = []
    for n in range(STEPS):
        token = {"q": q[n : n + 1], "k": k[n : n + 1], "v": v[n : n + 1]}
        body = as_safetensors(token, mask=str(mask), caches=[cache.id], positions=[length + n])
        check = Expected(token["q"], [keys, k[: n + 1]], [values, v[: n + 1]], mask)
        script.append(BenchRequest(body, {"content-type": safetensors.MEDIA_TYPE}, check))
    path = f"/v1/caches/{cache.id}/truncate"
    return [*script, BenchRequest((orjson.dumps({"length": length}),), path=path, upkeep=True)]
