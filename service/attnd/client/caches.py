"""The methods of a cache handle, each written once as an `IoCall` for `Cache` and `AsyncCache`."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, Protocol, TypeVar
from urllib.parse import quote, urlencode

from attnd.client import computing
from attnd.client.errors import AttndError, CacheNotFound, InvalidRequest
from attnd.client.io_drivers import Blocking, IoCall, undone_if_cancelled
from attnd.client.options import as_text
from attnd.client.positions import LayerLock, TrackedCache, layout_name
from attnd.client.response import HttpResponse
from attnd.client.streams import Path, Sink
from attnd.client.tensors import Tensor, as_array, plain
from attnd.client.transport import HttpRequest, Transport, is_outage

JSON = "content-type: application/json\r\n"

C = TypeVar("C", bound="BaseCache")


class _Owner(Protocol):
    _transport: Transport

    @property
    def _cache_type(self) -> type[Any]: ...


class BaseCache(TrackedCache):
    def __init__(self, client: _Owner, description: dict[str, Any]) -> None:
        super().__init__(description["id"], description["lengths"], description.get("durable", False))
        self.client = client
        self.layers: int = description["layers"]
        self.kv_heads: int = description["kv_heads"]
        self.head_dim: int = description["head_dim"]
        self.v_head_dim: int = description["v_head_dim"]
        self.dtype: str = description["dtype"]
        self.ttl_seconds: float = description["ttl_seconds"]
        self.name: str | None = description.get("name")  # an older server sends none of these
        self.v_from_k: int | None = description.get("v_from_k")
        self.storage_dtype: str = description.get("storage_dtype", self.dtype)
        self.window: int | list[int | None] | None = description.get("window")
        self.sink_tokens: int = description.get("sink_tokens", 0)
        self.durable: bool = description.get("durable", False)
        self._is_deleted = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.replica}: {self.layers} layers, {max(self._lengths)} tokens>"

    def _call(self, method: str, action: str = "", **fields: Any) -> IoCall[dict[str, Any]]:
        body = [as_text(action[1:], fields).encode()] if fields else []
        request = HttpRequest(method, path_of(self.id) + action, body, self.replica, JSON if body else "")
        response = yield from self._send(request)
        return {} if response.status == 204 else response.json()

    def _send(self, request: HttpRequest) -> IoCall[HttpResponse]:
        return self.client._transport.call(request._replace(waits_for_restart=self._waits_for_restart))


def path_of(cache_id: str) -> str:
    return f"/v1/caches/{quote(cache_id, '')}"


def with_query(path: str, query: dict[str, str]) -> str:
    return f"{path}?{urlencode(query)}" if query else path


def name_field(name: str | None) -> dict[str, str]:
    """Empty for no name. A query string would turn anything into text, so the type is checked here."""
    if name is None:
        return {}
    if not isinstance(name, str) or re.search("[\ud800-\udfff]", name):
        raise InvalidRequest(f"name is {name!r:.60}, but must be text that UTF-8 can encode, or None")
    return {"name": name}


def attention(self: BaseCache, q: Tensor, k: Tensor = None, v: Tensor = None, **options: Any) -> IoCall[Any]:
    """Appends `k` and `v`, if given, to `layer`. Then `q` attends to all of that layer's keys."""
    if "caches" in options:
        raise InvalidRequest("caches came, but this call is for one cache: use client.attention")
    if isinstance(q, list | tuple) and options.get("dtype") is None:
        options["dtype"] = self.dtype
    return computing.attention(self.client._transport, q, k, v, {**options, "caches": [self]})


def append(
    self: BaseCache, k: Tensor, v: Tensor = None, *, layer: int = 0, layout: str | None = None
) -> IoCall[None]:
    """Appends tokens, and computes nothing. A cache with `v_from_k` takes no `v`."""
    k, named = as_array("k", k, self.dtype), layout_name(layout)
    axes = named.replace("t", "s") if named else "s".rjust(k.ndim - 1)
    q = k[tuple(slice(0 if axis == "s" else None) for axis in axes[: k.ndim])]  # a query with zero rows
    lengths = {"q_lens": [0], "kv_lens": k.shape[:1]} if named == "thd" else {}
    v, scale = None if v is None else as_array("v", v, self.dtype), 1 if self.v_from_k else None
    try:
        yield from attention(self, q, k, v, layer=layer, layout=layout, scale=scale, **lengths)
    except InvalidRequest as error:
        error.args = (re.sub(r"\bq\b", "k", str(error)),)  # the user passed no q: ours was cut from k
        raise


def refresh(self: BaseCache) -> IoCall[list[int]]:
    """Replaces `lengths` with the server's, and returns them. It also restarts `ttl_seconds`."""
    with _lock_all_layers(self):
        self._lengths = (yield from self._call("GET"))["lengths"]
    return self.lengths


def describe(self: BaseCache) -> IoCall[dict[str, Any]]:
    """The server's description, with `tier`, `starts` and `bytes`. It also restarts `ttl_seconds`."""
    return self._call("GET")


def fork(self: BaseCache, name: str | None) -> IoCall[Any]:
    return undone_if_cancelled(_fork(self, name), delete)


def _fork(self: BaseCache, name: str | None) -> IoCall[Any]:
    lengths = self.lengths
    description = yield from self._call("POST", "/fork", **name_field(name))
    # Our lengths, not the server's: if a step raised here but was appended, the fork must notice it too.
    return self.client._cache_type(self.client, description | {"lengths": lengths})


def truncate(
    self: BaseCache, length: int, keep: Sequence[int] | Tensor | None = None, *, recovered: bool = False
) -> IoCall[None]:
    """Cuts every layer to at most `length` tokens. Those at the ascending positions `keep` then follow.

    With `recovered`, it takes up a cache that has raised `CacheRecovered`, with the server's `lengths`.
    """
    length, keep = plain(length), plain(keep)
    with _lock_all_layers(self):
        if recovered:
            cut = yield from self._call("POST", "/truncate", length=length, keep=keep, recovered=True)
            self._lengths = cut["lengths"]
            return
        try:
            yield from self._call("POST", "/truncate", length=length, keep=keep)
        except InvalidRequest as error:
            # A retry of a truncate that succeeded is refused, as `keep` is then past the end. Detect that.
            if not (error.status and _was_valid(length, keep, min(self._lengths))):
                raise
            if set((yield from self._call("GET"))["lengths"]) != {length + len(keep)}:
                raise
        length = int(length)  # the server also accepts 2.0
        self._lengths = [length + len(keep) if keep else min(held, length) for held in self._lengths]


def export(self: BaseCache, target: Path | IO[bytes]) -> IoCall[None]:
    """Streams a snapshot to a path or a binary file. A path is replaced atomically, once it is complete."""

    def write(sink: Sink) -> IoCall[Any]:
        request = HttpRequest("GET", f"{path_of(self.id)}/export", replica=self.replica, sink=sink)
        return self._send(request)

    if not isinstance(target, str | os.PathLike):
        yield from write(Sink(target, is_ours=False))
        return
    if os.path.exists(target) and not os.path.isfile(target):  # a pipe or a device must not be replaced
        with (yield Blocking(lambda: open(target, "wb"))) as file:
            yield from write(Sink(file, is_ours=False))
        return
    path = os.path.realpath(target)
    partial = f"{path}.{os.urandom(4).hex()}.part"
    try:
        with open(partial, "xb") as file:
            yield from write(Sink(file, is_ours=True))
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


def delete(self: BaseCache) -> IoCall[None]:
    """Frees the cache on the server. It is no error if the cache is already gone."""
    if not self._is_deleted:
        with contextlib.suppress(CacheNotFound):
            yield from self._call("DELETE")
        self._is_deleted = True


def delete_all(caches: Sequence[BaseCache], raised: BaseException | None = None) -> IoCall[None]:
    """`raised` is an exception in flight, if any. A failure to delete becomes a note on it."""
    try:
        with impatient(caches if is_outage(raised) else ()):
            for cache in caches:
                yield from delete(cache)
    except AttndError as error:
        if raised is None:
            raise
        raised.add_note(f"A cache was not deleted, and stays for its ttl_seconds: {error}")


@contextlib.contextmanager
def impatient(caches: Sequence[BaseCache]) -> Iterator[None]:
    """No call on them waits for a restart inside: for a clean-up after a call that has waited in vain."""
    for cache in caches:
        cache._waits_for_restart = False
    try:
        yield
    finally:
        for cache in caches:
            cache._waits_for_restart = cache.durable


def _lock_all_layers(cache: BaseCache) -> LayerLock:
    return LayerLock((cache, layer) for layer in range(cache.layers))


def _was_valid(length: Any, keep: Any, held: int) -> bool:
    """Whether `length` and `keep` were valid arguments of truncate for a cache of `held` tokens."""
    if not (isinstance(keep, Sequence) and keep and type(length) is int):
        return False
    tokens = [plain(token) for token in keep]
    if set(map(type, tokens)) != {int}:
        return False
    return tokens == sorted(set(tokens)) and 0 <= length <= tokens[0] and tokens[-1] < held
