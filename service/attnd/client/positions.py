"""What the client believes of its caches' lengths.

They move only when a call succeeds. So a step that raised, and may or may not have been appended, is safe to
make again: the server takes it for a repeat. Any other step would then get a 409, and never a wrong answer.
"""

from collections.abc import Iterable
from typing import Any, Self

from attnd.client.errors import InvalidRequest, WrongReplica
from attnd.client.options import layout_name, plain


class Tracked:
    def __init__(self, cache_id: str, lengths: list[int]) -> None:
        self.id = cache_id
        self.replica = cache_id.partition(".")[0]
        self._lengths = lengths
        self._users: dict[int, object] = {}  # by layer

    @property
    def lengths(self) -> list[int]:
        """The tokens in each layer, after the calls that have succeeded."""
        return list(self._lengths)


class Claim:
    """Two calls that change one layer at once would take the same position. The second is refused."""

    def __init__(self, places: Iterable[tuple[Tracked, int]]) -> None:
        self._places = list(places)

    def __enter__(self) -> Self:
        for cache, layer in self._places:
            if cache._users.setdefault(layer, self) is not self:  # atomic
                self.__exit__()
                raise InvalidRequest(
                    f"another call is changing layer {layer} of the cache {cache.id}: let that one end first"
                )
        return self

    def __exit__(self, *_: object) -> None:
        for cache, layer in self._places:
            if cache._users.get(layer) is self:
                del cache._users[layer]


class Appending(Claim):
    """Inside, the options name the caches by their ids, and have `positions`."""

    def __init__(self, options: dict[str, Any], replica: str | None, appends: bool) -> None:
        for name in "positions", "q_lens", "kv_lens":
            if isinstance(options.get(name), str):  # the server would read it as JSON, and we would not
                raise InvalidRequest(f"{name} is text, but must be a list of integers")
        self._options, self._caches = options, _listed(options["caches"])
        self._layer = layer = plain(options.get("layer", 0))
        self.replica = replica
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
        """Call it with k's shape once the server has taken the step, and so has found the options right."""
        if k is None:
            return
        options = self._options
        counts = options.get("kv_lens", options.get("q_lens"))
        if counts is None:
            layout = layout_name(options.get("layout"))
            counts = [k[layout.index("s") if layout else -2]] * len(self._caches)
        for cache, position, count in zip(self._caches, options["positions"], counts, strict=True):
            cache._lengths[self._layer] = int(position) + int(count)


def _listed(caches: Any) -> list[Tracked]:
    if not isinstance(caches, list | tuple):
        raise InvalidRequest(f"caches is a {type(caches).__name__}, but must be a list of caches")
    for cache in caches:
        if not isinstance(cache, Tracked):
            raise InvalidRequest(
                f"caches holds a {type(cache).__name__}, but must hold caches: client.cache(id) gives one"
            )
    return list(caches)
