"""Errands with caches, each of which is followed in plain tensors."""

import time
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from benchmarks.soak.caller import ATTENTION, Caller, as_safetensors, name_of, require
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


def generate(caller: Caller) -> None:
    """A prefill, then steps among forks, cuts and moves."""
    caches = [_create(caller)]
    _append(caller, caches, caller.choose.randint(1, 400))
    for _ in range(caller.choose.randint(3, 12)):
        cache, change = caller.choose.choice(caches), caller.choose.choice([_fork, _truncate, _move, _retry])
        if new := change(caller, cache):
            caches.append(new)
        if len(caches) > MOST_CACHES:
            _delete(caller, caches.pop(0))
        _append(caller, caller.choose.sample(caches, caller.choose.randint(1, len(caches))), 1)
    for cache in caches:
        _delete(caller, cache)


def forget(caller: Caller) -> None:
    """Leaves a cache to expire, and sees that the earlier ones have."""
    cache = _create(caller, ttl_seconds=TTL_SECONDS)
    fields = _step(caller, [cache], 100)
    status, content = caller.exchange(
        "POST", ATTENTION, as_safetensors(fields), 200, 404
    )  # it may have already
    if status == 200:
        _follow([cache], fields, safetensors.torch.load(content))
    caller.expiring.append((time.monotonic() + TTL_SECONDS + 5, cache.path))
    while caller.expiring[0][0] < time.monotonic():
        caller.refused("GET", caller.expiring.pop(0)[1], 404, "cache_not_found")


def _create(caller: Caller, **options: float) -> Cache:
    size, dtype = caller.choose.choice(HEAD_SIZES), caller.choose.choice(DTYPES)
    shape = {"kv_heads": KV_HEADS, "head_dim": size, "dtype": name_of(dtype)}
    empty = torch.empty(0, KV_HEADS, size, dtype=dtype)
    return Cache(caller.call("POST", "/v1/caches", 201, shape | options)["id"], empty, empty)


def _delete(caller: Caller, cache: Cache) -> None:
    _require_described(cache, caller.call("GET", cache.path))
    caller.call("DELETE", cache.path, 204)
    caller.refused("GET", cache.path, 404, "cache_not_found")


def _fork(caller: Caller, cache: Cache) -> Cache:
    return _copy(cache, caller.call("POST", f"{cache.path}/fork", 201))


def _move(caller: Caller, cache: Cache) -> Cache:
    caller.leave(f"GET {cache.path}/export", b"", 0, 100)
    _, file = caller.exchange("GET", f"{cache.path}/export", None, 200)
    caller.leave("POST /v1/caches/import", file, len(file) // 2, 0)
    return _copy(cache, caller.call("POST", "/v1/caches/import", 201, file))


def _truncate(caller: Caller, cache: Cache) -> None:
    length = caller.choose.randint(len(cache.k) // 2, len(cache.k))
    keep = list(range(length, len(cache.k)))[1:9:2]
    described = caller.call("POST", f"{cache.path}/truncate", body={"length": length, "keep": keep})
    cache.k, cache.v = (torch.cat([tokens[:length], tokens[keep]]) for tokens in (cache.k, cache.v))
    _require_described(cache, described)


def _retry(caller: Caller, cache: Cache) -> None:
    """An append that times out has changed nothing, and one that is repeated happens once."""
    fields = _step(caller, [cache], caller.choose.randint(1, 8))
    hurried = as_safetensors(fields | {"timeout_ms": 10 ** caller.choose.uniform(-1, 1)})
    status, content = caller.exchange("POST", ATTENTION, hurried, 200, 504)
    if status == 504:
        _require_described(cache, caller.call("GET", cache.path))
    else:
        _follow([replace(cache)], fields, safetensors.torch.load(content))
    _follow([cache], fields, caller.compute(fields))
    caller.refused(
        "POST", ATTENTION, 409, "position_mismatch", as_safetensors(fields | {"positions": [10**6]})
    )


def _append(caller: Caller, caches: list[Cache], tokens: int) -> None:
    fields = _step(caller, caches, tokens)
    _follow(caches, fields, caller.compute(fields))


def _step(caller: Caller, caches: list[Cache], tokens: int) -> dict[str, Any]:
    size, dtype = caches[0].k.shape[2], caches[0].k.dtype
    heads = {"q": 2 * KV_HEADS, "k": KV_HEADS, "v": KV_HEADS}
    return {
        **{name: caller.random(len(caches) * tokens, n, size, dtype=dtype) for name, n in heads.items()},
        "layout": "thd",
        "q_lens": [tokens] * len(caches),
        "mask": caller.choose.choice(["b", "b", "b:100,0"]),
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
