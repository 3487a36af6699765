"""Creating, listing, describing, forking, truncating and deleting caches."""

import math
from itertools import pairwise
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from attnd.api import cache_ids, openapi
from attnd.api.http.connection import connection_of
from attnd.api.routes.dependencies import CacheId, Engine, EngineSession, engine_router, read_fields
from attnd.errors import invalid, shown, too_large
from attnd.ipc.commands import (
    MAX_LAYERS,
    Create,
    Delete,
    Describe,
    Description,
    Fork,
    ListCaches,
    Listing,
    Truncate,
)
from attnd.parsing import options
from attnd.parsing.schemas import (
    CacheAnswer,
    CacheList,
    CacheRequest,
    ListedCache,
    ListOptions,
    NameOptions,
    TruncateRequest,
)
from attnd.settings import Settings
from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.ranges import LENGTH_LIMIT

DEFAULT_TTL_SECONDS = 600.0
DEFAULT_LIMIT = 100

router = engine_router(prefix="/v1/caches", tags=["Caches"])


@router.post(
    "",
    status_code=201,
    responses=openapi.errors("name_taken", "cache_full"),
    openapi_extra=openapi.request(CacheRequest, CacheRequest),
)
async def create_cache(request: Request, engine: Engine) -> CacheAnswer:
    """Makes an empty cache for one sequence's keys and values in every layer."""
    engine.state.require_not_retiring()
    asked = await read_fields(request, engine, options.CREATE)
    shape, lengths = shape_of(asked), [0] * (asked.layers or 1)
    ttl_seconds = ttl_of(asked, engine.state.settings)
    command = Create(cache_ids.new_id(engine.state.replica), shape, ttl_seconds, lengths, asked.name)
    return await respond_created(request, engine, await engine.ask(command))


@router.get(
    "",
    openapi_extra=openapi.ADMIN_TOO
    | {"parameters": openapi.query_options(ListOptions, ListOptions.model_fields)},
)
async def list_caches(request: Request, engine: Engine) -> CacheList:
    """Your tenant's named caches here; with the admin key, all caches. It restarts no idle time."""
    asked = await read_fields(request, engine, options.LIST)
    if asked.after is not None:
        cache_ids.require_local(engine.state.replica, [asked.after])
        if not asked.after.startswith(f"{engine.state.replica}."):
            raise invalid(f"after is {shown(asked.after)}, but must be the next of an earlier page")
    page: Listing = await engine.ask(ListCaches(asked.name, asked.after or "", asked.limit or DEFAULT_LIMIT))
    names = dict(enumerate(engine.state.tenants.names))  # a reload may have yet to reach this worker
    caches = [
        ListedCache.model_validate(_fields(cache) | {"tenant": names.get(cache.tenant, "")})
        for cache in page.caches
    ]
    return CacheList(caches=caches, next=caches[-1].id if page.has_more else None)


@router.get("/{id}", responses=openapi.errors("cache_not_found"))
async def describe_cache(request: Request, engine: Engine, id: CacheId) -> CacheAnswer:
    """Like every use of a cache, this restarts its idle time."""
    await read_fields(request, engine, options.NOTHING)
    return _as_model(await engine.ask(Describe(id)))


@router.delete(
    "/{id}", status_code=204, responses=openapi.errors("cache_not_found"), openapi_extra=openapi.ADMIN_TOO
)
async def delete_cache(request: Request, engine: Engine, id: CacheId) -> None:
    """Frees the pages that no fork shares."""
    await read_fields(request, engine, options.NOTHING)
    await engine.ask(Delete(id))


@router.post(
    "/{id}/fork",
    status_code=201,
    responses=openapi.errors("cache_not_found", "name_taken", "cache_full"),
    openapi_extra=openapi.request(NameOptions, NameOptions, required=False),
)
async def fork_cache(request: Request, engine: Engine, id: CacheId) -> CacheAnswer:
    """Makes a cache that shares this one's pages until either writes."""
    asked = await read_fields(request, engine, options.NAME)
    fork = await engine.ask(Fork(id, cache_ids.new_id(engine.state.replica), name=asked.name))
    return await respond_created(request, engine, fork)


@router.post(
    "/{id}/truncate",
    responses=openapi.errors("cache_not_found", "cache_full"),
    openapi_extra=openapi.request(TruncateRequest, TruncateRequest),
)
async def truncate_cache(request: Request, engine: Engine, id: CacheId) -> CacheAnswer:
    """Cuts every layer to at most length tokens; then those at keep follow."""
    asked = await read_fields(request, engine, options.TRUNCATE)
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
    return _as_model(await engine.ask(Truncate(id, min(asked.length, LENGTH_LIMIT), keep)))


def shape_of(asked: CacheRequest) -> CacheShape:
    """Refuses too many layers."""
    if (asked.layers or 1) > MAX_LAYERS:
        raise too_large(f"layers is {shown(asked.layers)}, but a cache may have at most {MAX_LAYERS}")
    return CacheShape(asked.kv_heads, asked.head_dim, asked.v_head_dim or asked.head_dim, asked.dtype)


def ttl_of(asked: CacheRequest, settings: Settings) -> float:
    most = settings.max_ttl_seconds or math.inf
    if asked.ttl_seconds and asked.ttl_seconds > most:
        raise invalid(f"ttl_seconds is {asked.ttl_seconds:g}, but --max-ttl-seconds is {most:g}")
    return asked.ttl_seconds or min(DEFAULT_TTL_SECONDS, most)


async def respond_created(request: Request, engine: EngineSession, new: Description) -> CacheAnswer:
    """Deletes the new cache instead if the client has left, since nobody else could learn its id."""
    if connection_of(request.scope).lost:
        await engine.discard(new.id)
        raise ClientDisconnect
    return _as_model(new)


def _as_model(cache: Description) -> CacheAnswer:
    return CacheAnswer(**_fields(cache))


def _fields(cache: Description) -> dict[str, Any]:
    return cache._asdict() | cache.shape._asdict() | {"layers": len(cache.lengths)}
