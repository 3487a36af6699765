"""Errands with caches, each of which is followed in plain tensors."""

import time
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from benchmarks.soak.client import ATTENTION, SoakClient, as_safetensors, name_of, require
from benchmarks.soak.stateless import DTYPES, HEAD_SIZES, check

KV_HEADS = 2
MOST_CACHES = 4  # in one generation
TTL_SECONDS = 0.5


@dataclass
class Cache:
    id: str
    k: Tensor  # [tokens, heads, head size]
    v: Tensor

    @property
    def path(self) -> str:
        return f"/v1/caches/{self.id}"


def generate(client: SoakClient) -> None:
    """A prefill, then steps among forks, cuts and moves."""
    caches = [_create(client)]
    _append(client, caches, client.choose.randint(1, 400))
    for _ in range(client.choose.randint(3, 12)):
        cache, change = client.choose.choice(caches), client.choose.choice([_fork, _truncate, _move, _retry])
        if new := change(client, cache):
            caches.append(new)
        if len(caches) > MOST_CACHES:
            _delete(client, caches.pop(0))
        _append(client, client.choose.sample(caches, client.choose.randint(1, len(caches))), 1)
    for cache in caches:
        _delete(client, cache)


def forget(client: SoakClient) -> None:
    """Leaves a cache to expire, and sees that the earlier ones have."""
    cache = _create(client, ttl_seconds=TTL_SECONDS)
    fields = _step(client, [cache], 100)
    status, content = client.exchange(
        "POST", ATTENTION, as_safetensors(fields), 200, 404
    )  # it may have already
    if status == 200:
        _follow([cache], fields, safetensors.torch.load(content))
    client.expiring.append((time.monotonic() + TTL_SECONDS + 5, cache.path))
    while client.expiring[0][0] < time.monotonic():
        client.refused("GET", client.expiring.pop(0)[1], 404, "cache_not_found")


def _create(client: SoakClient, **options: float) -> Cache:
    size, dtype = client.choose.choice(HEAD_SIZES), client.choose.choice(DTYPES)
    shape = {"kv_heads": KV_HEADS, "head_dim": size, "dtype": name_of(dtype)}
    empty = torch.empty(0, KV_HEADS, size, dtype=dtype)
    return Cache(client.call("POST", "/v1/caches", 201, shape | options)["id"], empty, empty)


def _delete(client: SoakClient, cache: Cache) -> None:
    _require_described(cache, client.call("GET", cache.path))
    client.call("DELETE", cache.path, 204)
    client.refused("GET", cache.path, 404, "cache_not_found")


def _fork(client: SoakClient, cache: Cache) -> Cache:
    return _copy(cache, client.call("POST", f"{cache.path}/fork", 201))


def _move(client: SoakClient, cache: Cache) -> Cache:
    client.leave(f"GET {cache.path}/export", b"", 0, 100)
    _, file = client.exchange("GET", f"{cache.path}/export", None, 200)
    client.leave("POST /v1/caches/import", file, len(file) // 2, 0)
    return _copy(cache, client.call("POST", "/v1/caches/import", 201, file))


def _truncate(client: SoakClient, cache: Cache) -> None:
    length = client.choose.randint(len(cache.k) // 2, len(cache.k))
    keep = list(range(length, len(cache.k)))[1:9:2]
    described = client.call("POST", f"{cache.path}/truncate", body={"length": length, "keep": keep})
    cache.k, cache.v = (torch.cat([tokens[:length], tokens[keep]]) for tokens in (cache.k, cache.v))
    _require_described(cache, described)


def _retry(client: SoakClient, cache: Cache) -> None:
    """An append that times out has changed nothing, and one that is repeated happens once."""
    fields = _step(client, [cache], client.choose.randint(1, 8))
    hurried = as_safetensors(fields | {"timeout_ms": 10 ** client.choose.uniform(-1, 1)})
    status, content = client.exchange("POST", ATTENTION, hurried, 200, 504)
    if status == 504:
        _require_described(cache, client.call("GET", cache.path))
    else:
        _follow([replace(cache)], fields, safetensors.torch.load(content))
    _follow([cache], fields, client.compute(fields))
    client.refused(
        "POST", ATTENTION, 409, "position_mismatch", as_safetensors(fields | {"positions": [10**6]})
    )


def _append(client: SoakClient, caches: list[Cache], tokens: int) -> None:
    fields = _step(client, caches, tokens)
    _follow(caches, fields, client.compute(fields))


def _step(client: SoakClient, caches: list[Cache], tokens: int) -> dict[str, Any]:
    size, dtype = caches[0].k.shape[2], caches[0].k.dtype
    heads = {"q": 2 * KV_HEADS, "k": KV_HEADS, "v": KV_HEADS}
    return {
        **{name: client.random(len(caches) * tokens, n, size, dtype=dtype) for name, n in heads.items()},
        "layout": "thd",
        "q_lens": [tokens] * len(caches),
        "mask": client.choose.choice(["b", "b", "b:100,0"]),
        "return_lse": True,
        "caches": [cache.id for cache in caches],
        "positions": [len(cache.k) for cache in caches],
    }


def _follow(caches: list[Cache], fields: dict[str, Any], answer: dict[str, Tensor]) -> None:
    for cache, k, v in zip(caches, *(fields[name].split(fields["q_lens"]) for name in "kv"), strict=True):
        cache.k, cache.v = torch.cat([cache.k, k]), torch.cat([cache.v, v])
    whole = {name: value for name, value in fields.items() if name not in ("caches", "positions")}
    whole |= {name: torch.cat([getattr(cache, name) for cache in caches]) for name in "kv"}
    check(answer, whole | {"kv_lens": [len(cache.k) for cache in caches]})


def _copy(cache: Cache, described: dict[str, Any]) -> Cache:
    _require_described(cache, described)
    return replace(cache, id=described["id"])


def _require_described(cache: Cache, described: dict[str, Any]) -> None:
    lengths = described["lengths"]
    require(lengths == [len(cache.k)], f"a cache has the lengths {lengths}, not {[len(cache.k)]}")
