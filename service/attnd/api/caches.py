"""The routes that make, describe, cut and delete caches."""

from itertools import pairwise
from typing import Any

from attnd.api import cache_ids, options
from attnd.api.connection import connection_of
from attnd.api.exchange import Exchange
from attnd.api.schemas import CacheRequest
from attnd.engine.commands import MAX_LAYERS, Create, Delete, Describe, Description, Fork, Truncate
from attnd.errors import invalid, shown, too_large
from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.ranges import LENGTH_LIMIT

DEFAULT_TTL_SECONDS = 600.0


async def create(exchange: Exchange) -> None:
    exchange.service.require_staying()
    asked = await exchange.fields(options.CREATE)
    shape, lengths = shape_of(asked), [0] * (asked.layers or 1)
    new_id = cache_ids.new_id(exchange.service.replica)
    command = Create(new_id, shape, asked.ttl_seconds or DEFAULT_TTL_SECONDS, lengths)
    await hand_over(exchange, await exchange.ask(command))


async def describe(exchange: Exchange) -> None:
    cache_id = exchange.cache_id()
    await exchange.fields(options.NOTHING)
    await exchange.answer(200, _as_json(await exchange.ask(Describe(cache_id))))


async def delete(exchange: Exchange) -> None:
    cache_id = exchange.cache_id()
    await exchange.fields(options.NOTHING)
    await exchange.ask(Delete(cache_id))
    await exchange.answer(204)


async def fork(exchange: Exchange) -> None:
    cache_id = exchange.cache_id()
    await exchange.fields(options.NOTHING)
    await hand_over(exchange, await exchange.ask(Fork(cache_id, cache_ids.new_id(exchange.service.replica))))


async def truncate(exchange: Exchange) -> None:
    cache_id = exchange.cache_id()
    asked = await exchange.fields(options.TRUNCATE)
    keep = asked.keep or []
    if keep and keep[0] < asked.length:
        raise invalid(
            f"keep holds {shown(keep[0])}, but must start at length, {shown(asked.length)}, or later"
        )
    for before, token in pairwise(keep):
        if token <= before:
            raise invalid(f"keep holds {shown(token)} after {shown(before)}, but must be strictly ascending")
    if keep and keep[-1] >= LENGTH_LIMIT:
        raise invalid(f"keep holds {shown(keep[-1])}, but must list tokens that every layer holds")
    command = Truncate(cache_id, min(asked.length, LENGTH_LIMIT), keep)
    await exchange.answer(200, _as_json(await exchange.ask(command)))


def shape_of(asked: CacheRequest) -> CacheShape:
    """Refuses too many layers."""
    if (asked.layers or 1) > MAX_LAYERS:
        raise too_large(f"layers is {shown(asked.layers)}, but a cache may have at most {MAX_LAYERS}")
    return CacheShape(asked.kv_heads, asked.head_dim, asked.v_head_dim or asked.head_dim, asked.dtype)


async def hand_over(exchange: Exchange, new: Description) -> None:
    """Answers with a new cache; or deletes it, if nobody is left to learn its id."""
    if connection_of(exchange.scope).lost:
        await exchange.discard(new.id)
        exchange.require_caller()
    await exchange.answer(201, _as_json(new))


def _as_json(cache: Description) -> dict[str, Any]:
    seconds = float(cache.ttl_seconds)
    return {
        "id": cache.id,
        "layers": len(cache.lengths),
        **cache.shape._asdict(),
        "ttl_seconds": int(seconds) if seconds.is_integer() and seconds < 2**53 else seconds,
        "lengths": cache.lengths,
    }
