"""`Client`, `AsyncClient` and their cache handles. Each method runs an `IoCall` of `core` or `caches`."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, Self, TypeVar, Unpack, cast

from attnd.client import caches, core, listing
from attnd.client.io_drivers import IoCall, run, run_async
from attnd.client.options import AsyncAttend, Attend

P = ParamSpec("P")
R = TypeVar("R")

MAX_CALLS = 256  # concurrent calls of one client on one event loop: `ulimit -n` is often 1,024


def _blocking(call: Callable[P, IoCall[R]]) -> Callable[P, R]:
    @functools.wraps(call)
    def method(*arguments: P.args, **keywords: P.kwargs) -> R:
        return run(call(*arguments, **keywords))

    return method


def _awaited(call: Callable[P, IoCall[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
    @functools.wraps(call)
    async def method(*arguments: P.args, **keywords: P.kwargs) -> R:
        owner: Any = arguments[0]
        semaphore = getattr(owner, "client", owner)._semaphore()  # `owner` is a cache or a client
        await semaphore.acquire()
        try:
            return await run_async(call(*arguments, **keywords))
        finally:
            semaphore.release()

    return method


class Cache(caches.BaseCache):
    """One sequence's keys and values on the server. As a context manager, it is deleted at the end."""

    client: "Client"
    attention = cast(Attend, _blocking(caches.attention))
    append = _blocking(caches.append)
    truncate = _blocking(caches.truncate)
    export = _blocking(caches.export)
    refresh = _blocking(caches.refresh)
    describe = _blocking(caches.describe)
    delete = _blocking(caches.delete)

    def fork(self, *, name: str | None = None) -> "Cache":
        """A new cache with the same tokens. The two share memory until either writes."""
        return cast(Cache, run(caches.fork(self, name)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        run(caches.delete_all([self], raised))


class AsyncCache(caches.BaseCache):
    """Like `Cache`, for an `AsyncClient`."""

    client: "AsyncClient"
    attention = cast(AsyncAttend, _awaited(caches.attention))
    append = _awaited(caches.append)
    truncate = _awaited(caches.truncate)
    export = _awaited(caches.export)
    refresh = _awaited(caches.refresh)
    describe = _awaited(caches.describe)
    delete = _awaited(caches.delete)

    async def fork(self, *, name: str | None = None) -> "AsyncCache":
        """A new cache with the same tokens. The two share memory until either writes."""
        return cast(AsyncCache, await _awaited(caches.fork)(self, name))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, raised: BaseException | None, __: object) -> None:
        await run_async(caches.delete_all([self], raised))


class ListedCache(listing.BaseListedCache, Cache):
    """A cache that `list_caches` found. Another process may own it, so only `delete` deletes it."""

    def __exit__(self, *_: object) -> None:
        pass


class AsyncListedCache(listing.BaseListedCache, AsyncCache):
    """Like `ListedCache`, for an `AsyncClient`."""

    async def __aexit__(self, *_: object) -> None:
        pass


class Caches(list[Cache]):
    """A list of caches. As a context manager, it deletes the caches that are in it on exit."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        run(caches.delete_all(self, raised))


class AsyncCaches(list[AsyncCache]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, raised: BaseException | None, __: object) -> None:
        await run_async(caches.delete_all(self, raised))


class Client(core.BaseClient[Cache]):
    """A client of one attnd server, or of a proxy. Threads and forked processes may share it."""

    _cache_type = Cache

    attention = cast(Attend, _blocking(core.attention))
    scaled_dot_product_attention = _blocking(core.scaled_dot_product_attention)
    merge = _blocking(core.merge)
    explain = _blocking(core.explain)
    draw = _blocking(core.draw)
    info = _blocking(core.info)
    is_ready = _blocking(core.is_ready)
    replicas = _blocking(core.replicas)
    upload = _blocking(core.upload)
    drop = _blocking(core.drop)
    create_cache = _blocking(core.create_cache)
    cache = _blocking(core.cache)
    import_cache = _blocking(core.import_cache)

    def create_caches(
        self, count: int, *, replica: str | None = None, **fields: Unpack[core.NewCache]
    ) -> Caches:
        """All or none, and on one replica, so that one call can use them together."""
        return Caches(run(core.create_caches(self, count, replica, fields)))

    def list_caches(self, *, name: str | None = None, replica: str | None = None) -> list[ListedCache]:
        """The tenant's named caches, or with the admin key all caches. It restarts no idle time.

        It asks every replica unless one is named. If only some of them fail, it raises `IncompleteListing`.
        """
        return run(core.list_caches(self, ListedCache, name, replica))

    def close(self) -> None:
        """Closes the idle connections. A later call opens a new one."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(core.BaseClient[AsyncCache]):
    """Like `Client`, for asyncio. It may be used from several event loops."""

    _cache_type = AsyncCache

    attention = cast(AsyncAttend, _awaited(core.attention))
    scaled_dot_product_attention = _awaited(core.scaled_dot_product_attention)
    merge = _awaited(core.merge)
    explain = _awaited(core.explain)
    draw = _awaited(core.draw)
    info = _awaited(core.info)
    is_ready = _awaited(core.is_ready)
    replicas = _awaited(core.replicas)
    upload = _awaited(core.upload)
    drop = _awaited(core.drop)
    create_cache = _awaited(core.create_cache)
    cache = _awaited(core.cache)
    import_cache = _awaited(core.import_cache)

    async def create_caches(
        self, count: int, *, replica: str | None = None, **fields: Unpack[core.NewCache]
    ) -> AsyncCaches:
        """All or none, and on one replica, so that one call can use them together."""
        return AsyncCaches(await _awaited(core.create_caches)(self, count, replica, fields))

    async def list_caches(
        self, *, name: str | None = None, replica: str | None = None
    ) -> list[AsyncListedCache]:
        """Like `Client.list_caches`."""
        return await _awaited(core.list_caches)(self, AsyncListedCache, name, replica)

    async def close(self) -> None:
        """Closes the idle connections. A later call opens a new one."""
        self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _semaphore(self) -> asyncio.Semaphore:
        local = vars(self).get("_local") or vars(self).setdefault("_local", threading.local())
        if getattr(local, "loop", None) is not (loop := asyncio.get_running_loop()):
            local.loop, local.semaphore = loop, asyncio.Semaphore(MAX_CALLS)
        return cast(asyncio.Semaphore, local.semaphore)
