"""The server-side caches behind one Transformers cache: one for each sequence of the batch."""

import contextlib
import logging
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from attnd.client import AttndError, Cache, Client, InvalidRequest
from attnd.client.caches import impatient
from attnd.client.clients import Caches

log = logging.getLogger("attnd.hf")

ROLLBACK_TOKENS = 128  # kept beyond a window, so that assisted generation can take back its drafts


class KVShape(NamedTuple):
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: torch.dtype


class SequenceCaches:
    """Owns the server's caches, and deletes any that are left when it is garbage collected."""

    def __init__(
        self,
        client: Client,
        layers: int,
        windows: dict[int, int],
        ttl_seconds: float | None,
        drops_tokens: bool = False,
    ) -> None:
        self.client, self.layers, self.ttl_seconds = client, layers, ttl_seconds
        self.windows = windows  # by layer, where Transformers' own cache would drop the older tokens
        self.drops_tokens = drops_tokens  # whether the server's caches have those windows too
        self.by_shape: dict[KVShape, list[Cache]] = {}  # several only if the layers differ in shape
        self._owed: dict[Cache, list[int]] = {}  # lengths that a rollback has yet to restore on the server
        weakref.finalize(self, _collect, self.by_shape, os.getpid())

    def of(self, shape: KVShape, batch: int) -> list[Cache]:
        if shape not in self.by_shape:
            kv_heads, head_dim, v_head_dim, dtype = shape
            self.by_shape[shape] = self.client.create_caches(
                batch,
                layers=self.layers,
                kv_heads=kv_heads,
                head_dim=head_dim,
                v_head_dim=v_head_dim,
                dtype=dtype,
                ttl_seconds=self.ttl_seconds,
                window=self._server_windows(),
            )
        return self.by_shape[shape]

    def _server_windows(self) -> list[int | None] | None:
        """Transformers counts a row's own token in its window, and the server does not."""
        if not (self.drops_tokens and self.windows):
            return None
        return [
            self.windows[n] - 1 + ROLLBACK_TOKENS if n in self.windows else None for n in range(self.layers)
        ]

    def adopt(self, cache: Cache) -> KVShape:
        """Takes over `cache`, as the next sequence of its shape."""
        shape = KVShape(cache.kv_heads, cache.head_dim, cache.v_head_dim, getattr(torch, cache.dtype))
        self.drops_tokens |= cache.window is not None
        self.by_shape.setdefault(shape, []).append(cache)
        return shape

    def select(self, source: "SequenceCaches", indices: Sequence[int]) -> None:
        """Selects the sequences of `source` (which may be `self`) by index. On an error, nothing changes."""
        chosen: dict[KVShape, list[Cache]] = {}
        with Caches() as forks:
            for shape, caches in source.by_shape.items():
                chosen[shape], free = [], set(range(len(caches)) if source is self else ())
                for index in indices:
                    if index not in free:
                        forks.append(caches[index].fork())
                    chosen[shape].append(caches[index] if index in free else forks[-1])
                    free.discard(index)
            forks.clear()  # success: keep the `with` from deleting them
        unused = set(_each(self.by_shape)).difference(_each(chosen))
        self.by_shape.update(chosen)
        _delete(unused)

    def truncate(self, lengths: Sequence[int]) -> None:
        pairs = (pair for caches in self.by_shape.values() for pair in zip(caches, lengths, strict=True))
        cuts = [(cache, length) for cache, length in pairs if max(cache.lengths) > length]
        for cache, length in cuts:
            if cache.window is not None and length:
                self._require_window(cache.describe()["starts"], length)
        for cache, length in cuts:
            cache.truncate(length)

    def _require_window(self, starts: list[int], length: int) -> None:
        for layer, window in self.windows.items():
            if starts[layer] and length - (window - 1) < starts[layer]:
                raise InvalidRequest(
                    f"that leaves {length} tokens, but layer {layer} starts at {starts[layer]}, "
                    f"too late for its window of {window}: make the cache without windows=True"
                )

    def recover(self, filled: dict[KVShape, list[int]]) -> list[int]:
        """Takes up the caches after a crash. Returns each sequence's shortest `filled` layer."""
        self._owed.clear()
        for cache in _each(self.by_shape):
            cache.truncate(max(cache.lengths), recovered=True)
        by_shape = [
            [min(cache.lengths[layer] for layer in layers) for cache in self.by_shape[shape]]
            for shape, layers in filled.items()
        ]
        return [min(lengths) for lengths in zip(*by_shape, strict=True)]

    def lengths(self) -> dict[Cache, list[int]]:
        return {cache: cache.lengths for cache in _each(self.by_shape)}

    def roll_back(self, lengths: dict[Cache, list[int]]) -> None:
        """Goes back to an earlier result of `lengths`. What the server cannot do now is left to `settle`."""
        self._owed = dict(lengths)
        for shape in [shape for shape, caches in self.by_shape.items() if not lengths.keys() >= set(caches)]:
            _delete(self.by_shape.pop(shape))
        with contextlib.suppress(AttndError), impatient(list(lengths)):
            self.settle()

    def settle(self) -> None:
        """Finishes a rollback, or raises. It cuts every cache: an append that raised may have happened."""
        for cache, lengths in list(self._owed.items()):
            cache.truncate(max(lengths))
            if cache.lengths != lengths:
                raise InvalidRequest(
                    "a forward pass failed, and a cache whose layers differ in length cannot be rolled back: "
                    "call reset()"
                )
            del self._owed[cache]

    def clear(self) -> None:
        self._owed.clear()
        caches = list(_each(self.by_shape))
        self.by_shape.clear()
        _delete(caches)


def _delete(caches: Iterable[Cache]) -> None:
    """A failure only holds server memory until the TTL, so it is logged and generation goes on."""
    try:
        for cache in caches:
            cache.delete()
    except AttndError as error:
        log.warning("caches were not deleted, and stay for their ttl_seconds: %s", error)


def _each(by_shape: dict[KVShape, list[Cache]]) -> Iterable[Cache]:
    return (cache for caches in by_shape.values() for cache in caches)


def _collect(by_shape: dict[KVShape, list[Cache]], owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not delete its parent's caches
        with impatient(caches := list(_each(by_shape))):  # or a program's exit could hang
            _delete(caches)
