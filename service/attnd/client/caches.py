"""The calls on a cache, for both twins."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from attnd.client import computing
from attnd.client.errors import AttndError, CacheNotFound, InvalidRequest
from attnd.client.options import as_text, layout_name, plain
from attnd.client.positions import Claim, Tracked
from attnd.client.streams import Path, Sink
from attnd.client.tensors import Tensor, as_array
from attnd.client.transport import Request
from attnd.client.waits import Blocking, Steps

if TYPE_CHECKING:
    from attnd.client.core import Core

JSON = "content-type: application/json\r\n"

C = TypeVar("C", bound="CacheCore")


class CacheCore(Tracked):
    def __init__(self, client: "Core[Any]", description: dict[str, Any]) -> None:
        super().__init__(description["id"], description["lengths"])
        self.client = client
        self.layers: int = description["layers"]
        self.kv_heads: int = description["kv_heads"]
        self.head_dim: int = description["head_dim"]
        self.v_head_dim: int = description["v_head_dim"]
        self.dtype: str = description["dtype"]
        self.ttl_seconds: float = description["ttl_seconds"]
        self._is_deleted = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.replica}: {self.layers} layers, {max(self._lengths)} tokens>"

    def _call(self, method: str, action: str = "", **fields: Any) -> Steps[dict[str, Any]]:
        body = [as_text(action[1:], fields).encode()] if fields else []
        request = Request(method, path_of(self.id) + action, body, self.replica, JSON if body else "")
        answer = yield from self.client._transport.call(request)
        return {} if answer.status == 204 else answer.json()


def path_of(cache_id: str) -> str:
    return f"/v1/caches/{quote(cache_id, '')}"


def attention(self: CacheCore, q: Tensor, k: Tensor = None, v: Tensor = None, **options: Any) -> Steps[Any]:
    """Appends `k` and `v`, if they come, to `layer`. Then `q` attends to all of that layer."""
    if "caches" in options:
        raise InvalidRequest("caches came, but this call is for one cache: use client.attention")
    if isinstance(q, list | tuple) and options.get("dtype") is None:
        options["dtype"] = self.dtype
    return computing.attention(self.client._transport, q, k, v, {**options, "caches": [self]})


def append(
    self: CacheCore, k: Tensor, v: Tensor, *, layer: int = 0, layout: str | None = None
) -> Steps[None]:
    """Appends tokens, and computes nothing."""
    k, named = as_array("k", k, self.dtype), layout_name(layout)
    axes = named.replace("t", "s") if named else "s".rjust(k.ndim - 1)
    q = k[tuple(slice(0 if axis == "s" else None) for axis in axes[: k.ndim])]  # with no rows
    lengths = {"q_lens": [0], "kv_lens": k.shape[:1]} if named == "thd" else {}
    try:
        yield from attention(self, q, k, as_array("v", v, self.dtype), layer=layer, layout=layout, **lengths)
    except InvalidRequest as refusal:
        refusal.args = (re.sub(r"\bq\b", "k", str(refusal)),)  # the caller gave no q, and ours is like k
        raise


def refresh(self: CacheCore) -> Steps[list[int]]:
    """Takes the server's lengths for its own, and returns them. It also restarts `ttl_seconds`."""
    with _whole(self):
        self._lengths = (yield from self._call("GET"))["lengths"]
    return self.lengths


def fork(self: C) -> Steps[C]:
    """A new cache with the same tokens. The two share memory until either writes."""
    lengths = self.lengths
    description = yield from self._call("POST", "/fork")
    # If this one holds a step that raised, so does the fork, and neither may pass over it.
    return type(self)(self.client, description | {"lengths": lengths})


def truncate(self: CacheCore, length: int, keep: Sequence[int] | Tensor | None = None) -> Steps[None]:
    """Cuts every layer to at most `length` tokens. Those at the ascending positions `keep` then follow."""
    length, keep = plain(length), plain(keep)
    with _whole(self):
        try:
            yield from self._call("POST", "/truncate", length=length, keep=keep)
        except InvalidRequest as refusal:
            # Once tokens have moved, the last of `keep` is past the end. So a repeat is always refused.
            if not (refusal.status and _fits(length, keep, min(self._lengths))):
                raise
            if set((yield from self._call("GET"))["lengths"]) != {length + len(keep)}:
                raise
        length = int(length)  # the server takes 2.0 too
        self._lengths = [length + len(keep) if keep else min(held, length) for held in self._lengths]


def export(self: CacheCore, target: Path | IO[bytes]) -> Steps[None]:
    """Streams a snapshot to a path or a binary file. A path is replaced only by a whole one."""

    def write(sink: Sink) -> Steps[Any]:
        request = Request("GET", f"{path_of(self.id)}/export", replica=self.replica, sink=sink)
        return self.client._transport.call(request)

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


def delete(self: CacheCore) -> Steps[None]:
    """Frees it on the server. That it is gone already is no error."""
    if not self._is_deleted:
        with contextlib.suppress(CacheNotFound):
            yield from self._call("DELETE")
        self._is_deleted = True


def delete_all(caches: Sequence[CacheCore], raised: BaseException | None = None) -> Steps[None]:
    """A failure to delete does not hide an exception that is being `raised`."""
    try:
        for cache in caches:
            yield from delete(cache)
    except AttndError as error:
        if raised is None:
            raise
        raised.add_note(f"A cache was not deleted, and stays for its ttl_seconds: {error}")


def _whole(cache: CacheCore) -> Claim:
    return Claim((cache, layer) for layer in range(cache.layers))


def _fits(length: Any, keep: Any, held: int) -> bool:
    """Whether the server would have taken these from a cache that holds so many tokens."""
    if not (isinstance(keep, Sequence) and keep and type(length) is int):
        return False
    tokens = [plain(token) for token in keep]
    if set(map(type, tokens)) != {int}:
        return False
    return tokens == sorted(set(tokens)) and 0 <= length <= tokens[0] and tokens[-1] < held
