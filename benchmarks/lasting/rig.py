"""What the cases share: their sizes, and large caches that are quick to fill and to check."""

import itertools
import time
from dataclasses import dataclass

import numpy as np

import attnd
from attnd.bench.target import BenchError, BenchRequest
from attnd.bench.workloads import normal
from attnd.wire.tensors import Array
from benchmarks.serving.rig import LLAMA
from benchmarks.serving.servers import PORT, Server

TOKEN_BYTES = 2 * LLAMA.key * LLAMA.size * 2  # of one layer
LAYERS = 32
SPARE_BYTES = 48 << 20  # of a pool, for block tables and the resident tensors that fill the caches


@dataclass
class Rig:
    device: str

    def size(self, full: int, scaled_down: int) -> int:
        return full if self.device == "cuda" else scaled_down

    @property
    def large_tokens(self) -> int:
        return self.size(32768, 512)

    @property
    def large_bytes(self) -> int:
        return LAYERS * self.large_tokens * TOKEN_BYTES

    def pool_for(self, size: int) -> str:
        return f"--cache-bytes={size + self.size(SPARE_BYTES, SPARE_BYTES // 8)}"

    def server(self, *flags: str) -> Server:
        return Server("attnd", ["attnd", "serve", "--port", PORT, "--device", self.device, *flags])


class Filler:
    """Fills caches from resident tensors. Their lengths are odd, so that hardly two pages are alike."""

    def __init__(self, rig: Rig, server: Server) -> None:
        self.client, rng = attnd.Client(server.target.url), np.random.default_rng(0)
        self.q = normal(rng, (1, LLAMA.query, LLAMA.size), LLAMA.dtype)
        most = rig.size(4099, 131)
        self._tokens = normal(rng, (most + 7, LLAMA.key, LLAMA.size), LLAMA.dtype)
        self._k, self._v = (self.client.upload(self._tokens[n : n + most]) for n in (0, 7))
        self._firsts = itertools.cycle(range(1, min(most, 128)))

    def filled(self, tokens: int, layers: int = LAYERS) -> attnd.Cache:
        sizes = {"kv_heads": LLAMA.key, "head_dim": LLAMA.size}
        cache = self.client.create_cache(layers=layers, dtype=LLAMA.dtype, **sizes)  # type: ignore[arg-type]
        for layer in range(layers):
            first = next(self._firsts)
            cache.append(self._tokens[-first:], self._tokens[:first], layer=layer, layout="shd")
            for _ in range((tokens - first) // self._k.shape[0]):
                cache.attention(self.q[:0], self._k, self._v, layer=layer, layout="shd")
            rest = self._tokens[: tokens - cache.lengths[layer]]
            cache.append(rest, rest, layer=layer, layout="shd")
        return cache

    def probe(self, cache: attnd.Cache) -> Array:
        """A row's attention over all the tokens of each layer."""
        return np.stack([cache.attention(self.q, layer=n, layout="shd") for n in range(cache.layers)])

    def timed_comeback(self, cache: attnd.Cache, wanted: Array) -> float:
        """The seconds of the first call on it. Its answers must then have the bits of `wanted`."""
        began = time.perf_counter()
        cache.attention(self.q, layout="shd")
        seconds = time.perf_counter() - began
        require_same(self.probe(cache), wanted)
        return seconds


def wait_saved(server: Server) -> None:
    while b"attnd_state_lag_seconds 0.0\n" not in server.target.call(
        BenchRequest(path="/metrics", method="GET")
    ):
        time.sleep(0.1)


def require_same(came: Array, wanted: Array) -> None:
    if came.tobytes() != wanted.tobytes():
        raise BenchError("a cache answers with other bits than before it moved")


def verdict(ratio: float, target: float, is_least: bool = True) -> str:
    is_met = ratio >= target if is_least else ratio <= target
    return f"{ratio:.2f}x; at {'least' if is_least else 'most'} {target:g}x: {'met' if is_met else 'MISSED'}"


def speed(size: float, seconds: float) -> str:
    return f"{size / seconds / 1e9:.1f} GB/s"
