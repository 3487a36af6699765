"""Named prompts: one sequence on the server, which any process of the tenant can find and fork.

The server holds keys and values and nothing else, so only a cache that needs nothing else can be one.
"""

from typing import Any

import numpy as np

from attnd.client import Cache, CacheNotFound, InvalidRequest
from attnd.hf import local_state
from attnd.hf.cache_layer import on_server
from attnd.hf.sequences import SequenceCaches


def publish(name: str, sequences: SequenceCaches, layers: list[Any]) -> Cache:
    _check(name, layers)
    filled: list[Any] = [layer for layer in on_server(layers).values() if layer.get_seq_length()]
    if (batch := len(filled[0].stored) if filled else 0) != 1:
        raise InvalidRequest(f"the cache has {batch} sequences, but a named prompt must have one")
    if not all(layer.stored.all() for layer in filled):
        raise InvalidRequest("the cache has padding, but a named prompt must have none")
    if len({(layer.shape, layer.get_seq_length()) for layer in filled}) > 1:
        raise InvalidRequest("the cache's layers differ in shape or length, but a named prompt's must not")
    return sequences.by_shape[filled[0].shape][0].fork(name=name)


def fork(name: str, replica: str | None, sequences: SequenceCaches, layers: list[Any]) -> None:
    """Fills `sequences` and `layers`, which are empty."""
    _check(name, layers)
    if not (found := sequences.client.list_caches(name=name, replica=replica)):
        raise CacheNotFound(f"no cache has the name {name!r}: it was never published, or has expired")
    if len({each.tenant for each in found}) > 1:
        raise InvalidRequest(
            f"several tenants have a cache named {name!r}: use the key of one, not the admin's"
        )
    shape = sequences.adopt(cache := found[0].fork())
    if len(lengths := cache.refresh()) != len(layers):
        raise InvalidRequest(f"the cache {name!r} has {len(lengths)} layers, but config has {len(layers)}")
    if {lengths[index] for index in on_server(layers)} != {max(lengths)} or not max(lengths):
        raise InvalidRequest(f"the cache {name!r} is no whole prompt: its layers have the lengths {lengths}")
    for layer in on_server(layers).values():
        layer.adopt(shape, np.ones((1, max(lengths)), bool))


def _check(name: object, layers: list[Any]) -> None:
    if any(map(local_state.holds_state, layers)):
        raise InvalidRequest(
            "a hybrid model has state that is not on the server, so it has no named prompts: use save()"
        )
    if not (isinstance(name, str) and name):  # to the client, None means no name, or any
        raise InvalidRequest(f"name is {name!r:.60}, but must be text that is not empty")
