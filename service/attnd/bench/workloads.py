"""Workloads with no state on the server. Bodies are built once, before the load."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnd.bench.bodies import JSON, as_json, as_safetensors
from attnd.bench.checking import CAUSAL, NO_MASK, Expected, Mask
from attnd.bench.target import BenchRequest
from attnd.wire import safetensors
from attnd.wire.tensors import DTYPES, Array

Script = Sequence[BenchRequest]  # the requests that one client sends, in a loop

MIXED_MASKS = NO_MASK, CAUSAL, Mask(63, 0), Mask(32, 32)
MIXED_REQUESTS = 64
SHORTEST = 16

_PIECE = 1 << 20  # elements


class Heads(NamedTuple):
    query: int
    key: int
    size: int
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.query}/{self.key} heads, d{self.size}, {self.dtype}"


def normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> Array:
    numbers = np.empty(shape, DTYPES[dtype])
    flat = numbers.reshape(-1)
    for start in range(0, flat.size, _PIECE):  # so that no float32 copy of a large tensor is held
        piece = flat[start : start + _PIECE]
        piece[:] = rng.standard_normal(piece.size, np.float32)
    return numbers


def attention(
    heads: Heads, rows: int, keys: int, mask: Mask = CAUSAL, json: bool = False, seed: int = 0
) -> BenchRequest:
    rng = np.random.default_rng(seed)
    q = normal(rng, (rows, heads.query, heads.size), heads.dtype)
    k, v = (normal(rng, (keys, heads.key, heads.size), heads.dtype) for _ in "kv")
    body = (as_json if json else as_safetensors)({"q": q, "k": k, "v": v}, mask=str(mask))
    media_type = JSON if json else safetensors.MEDIA_TYPE
    return BenchRequest(body, {"content-type": media_type}, Expected(q, [k], [v], mask))


def mixed(heads: Heads, longest: int, callers: int) -> list[Script]:
    """Evenly spread lengths under every mask, shuffled. Each client starts at a different request."""
    lengths = np.linspace(min(SHORTEST, longest), longest, MIXED_REQUESTS).round().astype(int).tolist()
    requests = [
        attention(heads, lengths[n], lengths[n], MIXED_MASKS[n % len(MIXED_MASKS)], seed=n)
        for n in np.random.default_rng(0).permutation(MIXED_REQUESTS).tolist()
    ]
    starts = (client * MIXED_REQUESTS // callers for client in range(callers))
    return [requests[start:] + requests[:start] for start in starts]
