"""Tracks each cache's lengths on the client, to fill in the `positions` that make appends idempotent.

Lengths advance only when a call succeeds. So a step that raised, and may or may not have been appended, is
safe to retry: the server recognises the repeat. A different step would get a 409, never a wrong result.
"""

from collections.abc import Iterable
from typing import Any, Self

from attnd.client.errors import InvalidRequest, WrongReplica
from attnd.client.tensors import plain


class TrackedCache:
    def __init__(self, cache_id: str, lengths: list[int], is_durable: bool = False) -> None:
        self.id = cache_id
        self._waits_for_restart = is_durable
        self.replica = cache_id.partition(".")[0]
        self._lengths = lengths
        self._locks: dict[int, object] = {}  # the `LayerLock` that holds each layer, by layer index

    @property
    def lengths(self) -> list[int]:
        """The tokens in each layer, after the calls that have succeeded."""
        return list(self._lengths)


class LayerLock:
    """Two concurrent appends to a layer would use the same position, so the second raises, not waits."""

    def __init__(self, places: Iterable[tuple[TrackedCache, int]]) -> None:
        self._places = list(places)

    def __enter__(self) -> Self:
        for cache, layer in self._places:
            if cache._locks.setdefault(layer, self) is not self:  # atomic under the GIL
                self.__exit__()
                raise InvalidRequest(
                    f"another call is changing layer {layer} of the cache {cache.id}: let that one end first"
                )
        return self

    def __exit__(self, *_: object) -> None:
        for cache, layer in self._places:
            if cache._locks.get(layer) is self:
                del cache._locks[layer]


class AppendLock(LayerLock):
    """Locks the layer of an attention call. On entry it puts cache ids and `positions` in the options."""

    def __init__(self, options: dict[str, Any], replica: str | None, appends: bool) -> None:
        for name in "positions", "q_lens", "kv_lens":
            if isinstance(options.get(name), str):  # the server would parse it as JSON, but `advance` cannot
                raise InvalidRequest(f"{name} is text, but must be a list of integers")
        self._options, self._caches = options, _listed(options["caches"])
        self._layer = layer = plain(options.get("layer", 0))
        self.replica = replica
        self.waits_for_restart = any(cache._waits_for_restart for cache in self._caches)
        for cache in self._caches:
            if type(layer) is not int or not 0 <= layer < len(cache._lengths):
                raise InvalidRequest(
                    f"layer is {layer!r}, but must be an integer from 0 to {len(cache._lengths) - 1}, "
                    f"the last layer of the cache {cache.id}"
                )
            self.replica = self.replica or cache.replica
            if cache.replica != self.replica:
                raise WrongReplica(
                    f"the cache {cache.id} is not on {self.replica}, where this call goes: make the caches "
                    "of one call with create_caches, or with replica="
                )
        super().__init__((cache, layer) for cache in self._caches if appends)

    def __enter__(self) -> Self:
        super().__enter__()
        self._options["caches"] = [cache.id for cache in self._caches]
        self._options.setdefault("positions", [cache._lengths[self._layer] for cache in self._caches])
        return self

    def advance(self, k: tuple[int, ...] | None) -> None:
        """Advances the lengths, given k's shape. Call it only after the server has accepted the request."""
        if k is None:
            return
        options = self._options
        counts = options.get("kv_lens", options.get("q_lens"))
        if counts is None:
            layout = layout_name(options.get("layout"))
            counts = [k[layout.index("s") if layout else -2]] * len(self._caches)
        for cache, position, count in zip(self._caches, options["positions"], counts, strict=True):
            cache._lengths[self._layer] = int(position) + int(count)


def layout_name(layout: Any) -> str | None:
    """Normalises `layout` as the server does: surrounding spaces are dropped, and "null" means absent."""
    return layout.strip() if isinstance(layout, str) and layout.strip() != "null" else None


def _listed(caches: Any) -> list[TrackedCache]:
    if not isinstance(caches, list | tuple):
        raise InvalidRequest(f"caches is a {type(caches).__name__}, but must be a list of caches")
    for cache in caches:
        if not isinstance(cache, TrackedCache):
            raise InvalidRequest(
                f"caches holds a {type(cache).__name__}, but must hold caches: client.cache(id) gives one"
            )
    return list(caches)
