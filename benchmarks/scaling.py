"""Time and peak memory of several kinds of request, at a usual size and at ten times that.

    python -m benchmarks.scaling [--device cpu] [--only TEXT]

Each kind has a server of its own, since a process keeps some of the memory that it has freed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import orjson

from attnd.bench.target import BenchRequest, Target
from attnd.wire import safetensors
from attnd.wire.tensors import Array
from benchmarks.serving.servers import PORT, Server, wait_ready

FACTOR = 10
SUPERLINEAR = 15  # a ratio that noise and the processor's caches do not explain
REPEATS = 3
NOISE_BYTES = 4 << 20

Kind = Callable[[Target, int], BenchRequest]  # given the factor on its size


def noise(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def qkv(*shape: int) -> dict[str, Array]:
    return dict.fromkeys("qkv", noise(*shape))


def binary(tensors: dict[str, Array], path: str = "/v1/attention", **options: Any) -> BenchRequest:
    texts = {name: v if isinstance(v, str) else orjson.dumps(v).decode() for name, v in options.items()}
    header, entries = safetensors.write_header(
        {n: (t.shape, t.dtype.name) for n, t in tensors.items()}, texts
    )
    return BenchRequest((header, *(tensors[name].tobytes() for name in entries)), path=path)


def text(fields: dict[str, Any], path: str = "/v1/attention") -> BenchRequest:
    return BenchRequest((orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY),), path=path)


def filled(target: Target, tokens: int, heads: int = 8) -> str:
    shape = {"kv_heads": heads, "head_dim": 64, "dtype": "float32"}
    cache: str = orjson.loads(target.call(text(shape, "/v1/caches")))["id"]
    for first in range(0, tokens, 2048):
        new = qkv(1, heads, min(tokens - first, 2048), 64)
        target.call(binary(new | {"q": noise(1, heads, 0, 64)}, caches=[cache]))
    return cache


def ragged(_: Target, factor: int) -> BenchRequest:
    lengths = np.arange(2000 * factor) % 16 + 1
    return binary(qkv(int(lengths.sum()), 1, 32) | {"q_lens": lengths}, layout="thd", mask="causal")


def python_json(_: Target, factor: int) -> BenchRequest:
    hidden = np.where(np.tri(256, dtype=bool), np.float32(0), np.float32(np.nan))
    (body,) = text(qkv(4 * factor, 1, 256, 8) | {"bias_values": np.tile(hidden, (4 * factor, 1, 1, 1))}).body
    return BenchRequest((bytes(body).replace(b"null", b"-Infinity"),))


def many_caches(target: Target, factor: int) -> BenchRequest:
    caches = [filled(target, 16, heads=1) for _ in range(64 * factor)]
    return binary({"q": noise(len(caches), 4, 1, 64)}, caches=caches)


def export(target: Target, factor: int) -> BenchRequest:
    return BenchRequest(path=f"/v1/caches/{filled(target, 4096 * factor)}/export", method="GET")


KINDS: dict[str, Kind] = {
    "batch of 4 x 12 x 256 x 64": lambda _, n: binary(qkv(4 * n, 12, 256, 64), mask="causal"),
    "window of 128 on 8,192 tokens": lambda _, n: binary(qkv(1, 4, 8192 * n, 64), mask="b:127,0"),
    "probs of 4 x 512 x 512": lambda _, n: binary(qkv(n, 4, 512, 64), return_probs=True),
    "JSON lists, 12 x 128 x 64": lambda _, n: text(qkv(n, 12, 128, 64)),
    "JSON bias with -Infinity, 4 x 256 x 256": python_json,
    "2,000 packed sequences": ragged,
    "400,000 sequences of one token": lambda _, n: binary(qkv(400_000 * n, 1, 1, 1)),
    "step on a cache of 4,096": lambda t, n: binary({"q": noise(1, 8, 1, 64)}, caches=[filled(t, 4096 * n)]),
    "step on 64 caches": many_caches,
    "export of 4,096 tokens": export,
    "merge of 4 x 8,192 x 64": lambda _, n: binary(
        {"out": noise(4, 8192 * n, 64), "lse": noise(4, 8192 * n)}, "/v1/merge"
    ),
}


def peak_memory(server: Server, request: BenchRequest) -> int:
    with ThreadPoolExecutor(1) as thread:
        call, samples = thread.submit(server.target.call, request), [server.memory()]
        while not wait([call], 0.001).done:
            samples.append(server.memory())
        call.result()
    return max(*samples, server.memory())


def seconds(target: Target, request: BenchRequest) -> float:
    began = time.perf_counter()
    target.call(request)
    return time.perf_counter() - began


def measure(kind: Kind, device: str) -> list[tuple[float, int]]:
    """At each size: the median seconds, and the most bytes above the idle server's, caches included."""
    arguments = ["attnd", "serve", "--port", PORT, "--workers", "1", "--device", device]
    with Server("attnd", arguments) as server:
        wait_ready([server], 300)
        with server.awake() as target:
            target.call(text(qkv(1, 4, 128, 64)))
            idle, figures = server.memory(), []
            for factor in 1, FACTOR:
                request = kind(target, factor)
                peak = max(peak_memory(server, request) for _ in range(2))
                median = statistics.median(seconds(target, request) for _ in range(REPEATS))
                figures.append((median, max(peak - idle, NOISE_BYTES)))
            return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="the kinds whose name holds this text")
    arguments, superlinear = parser.parse_args(), []
    print(f"| request | ms | at {FACTOR}x | ratio | MiB | at {FACTOR}x | ratio |\n|---{'|--:' * 6}|")
    for name, kind in KINDS.items():
        if arguments.only in name:
            (short, small), (long, large) = measure(kind, arguments.device)
            times = f"{1000 * short:,.0f} | {1000 * long:,.0f} | {long / short:.1f}"
            print(f"| {name} | {times} | {small >> 20} | {large >> 20} | {large / small:.1f} |", flush=True)
            superlinear += [name] * (max(long / short, large / small) > SUPERLINEAR)
    if superlinear:
        sys.exit(f"grew more than {SUPERLINEAR} times: {'; '.join(superlinear)}")


if __name__ == "__main__":
    main()
