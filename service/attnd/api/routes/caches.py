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
    Windows,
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
from attnd_kernels.spec.kv_layout import FP8
from attnd_kernels.spec.layouts import MAX_HEAD_DIM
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
    new_id = cache_ids.new_id(engine.state.replica)
    command = Create(new_id, shape, ttl_seconds, lengths, asked.name, windows=windows_of(asked))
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
        ListedCache.model_validate(
            _fields(engine, cache) | {"tenant": names.get(cache.tenant, ""), "recovered": cache.is_recovered}
        )
        for cache in page.caches
    ]
    return CacheList(caches=caches, next=caches[-1].id if page.has_more else None)


@router.get("/{id}", responses=openapi.errors("cache_not_found"))
async def describe_cache(request: Request, engine: Engine, id: CacheId) -> CacheAnswer:
    """Like every use of a cache, this restarts its idle time. It leaves the cache in its tier."""
    await read_fields(request, engine, options.NOTHING)
    return _as_model(engine, await engine.ask(Describe(id)))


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
    command = Truncate(id, min(asked.length, LENGTH_LIMIT), keep, bool(asked.recovered))
    return _as_model(engine, await engine.ask(command))


def shape_of(asked: CacheRequest) -> CacheShape:
    """Refuses too many layers, and fields that do not go together."""
    if (asked.layers or 1) > MAX_LAYERS:
        raise too_large(f"layers is {shown(asked.layers)}, but a cache may have at most {MAX_LAYERS}")
    head_dim, v_from_k, storage_dtype = asked.head_dim, asked.v_from_k, asked.storage_dtype
    if v_from_k and v_from_k > head_dim:
        raise invalid(f"v_from_k is {v_from_k}, but must be at most head_dim, {head_dim}")
    if v_from_k and asked.v_head_dim not in (None, v_from_k):
        raise invalid(f"v_head_dim is {asked.v_head_dim}, but must be v_from_k, {v_from_k}, or absent")
    if head_dim > MAX_HEAD_DIM and not v_from_k:
        raise invalid(
            f"head_dim is {head_dim}, but must be an integer from 1 to {MAX_HEAD_DIM} without v_from_k"
        )
    if storage_dtype not in (None, asked.dtype, FP8):
        raise invalid(f"storage_dtype is {storage_dtype}, but must be {FP8} or the dtype, {asked.dtype}")
    if storage_dtype == FP8 and asked.dtype == "float64":
        raise invalid(f"storage_dtype is {FP8}, so dtype must not be float64")
    sizes = asked.kv_heads, head_dim, v_from_k or asked.v_head_dim or head_dim
    return CacheShape(*sizes, asked.dtype, v_from_k, FP8 if storage_dtype == FP8 else None)


def windows_of(asked: CacheRequest) -> Windows:
    window = asked.window
    if isinstance(window, list):
        if len(window) != (layers := asked.layers or 1):
            raise invalid(f"window lists {len(window)} counts, but must list {layers}, one for each layer")
        window = window if any(count is not None for count in window) else None
    if window is None and asked.sink_tokens:
        raise invalid("sink_tokens came, but no layer has a window, and so every token is kept: drop it")
    return Windows(window, asked.sink_tokens or 0)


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
    return _as_model(engine, new)


def _as_model(engine: EngineSession, cache: Description) -> CacheAnswer:
    return CacheAnswer(**_fields(engine, cache))


def _fields(engine: EngineSession, cache: Description) -> dict[str, Any]:
    return {
        **cache._asdict(),
        **cache.shape._asdict(),
        **cache.windows._asdict(),
        "layers": len(cache.lengths),
        "storage_dtype": cache.shape.storage_dtype or cache.shape.dtype,
        "durable": engine.state.settings.state_dir is not None,
    }
