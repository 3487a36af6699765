"""Uploads one of Transformers' own caches into the layers of a `ServerCache`."""

from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from attnd.client import InvalidRequest
from attnd.hf import local_state
from attnd.hf.cache_layer import KV_KINDS, CacheLayer
from attnd.wire.tensors import Array


def upload(cache: DynamicCache, layers: list[Any], attention_mask: torch.Tensor | None) -> int:
    """Returns the length that `crop` must leave: 0, unless a sliding window has dropped tokens."""
    sources: list[Any] = cache.layers
    if sources and len(sources) != len(layers):  # one made with no config has no layers until it is used
        raise InvalidRequest(f"cache has {len(sources)} layers, but config has {len(layers)}")
    shortest = 0
    for index, (source, layer) in enumerate(zip(sources, layers, strict=False)):
        kind, is_remote = type(source).__name__, isinstance(layer, CacheLayer)
        if kind not in (KV_KINDS if is_remote else [type(layer).__name__]):
            raise InvalidRequest(f"layer {index} of cache is a {kind}, which does not fit config")
        if not is_remote:
            layers[index] = local_state.copied(source)
            continue
        if source.keys is None or not (length := source.get_seq_length()):
            continue
        layer.upload(source.keys, source.values, _stored(attention_mask, len(source.keys), length))
        if source.keys.shape[2] < length:
            shortest = length
    return shortest


def _stored(attention_mask: torch.Tensor | None, batch: int, length: int) -> Array:
    if attention_mask is None:
        return np.ones((batch, length), bool)
    if (shape := list(getattr(attention_mask, "shape", ()))) != [batch, length]:
        raise InvalidRequest(
            f"attention_mask has shape {shape}, but must be a tensor that covers the cache: {[batch, length]}"
        )
    return torch.as_tensor(attention_mask).cpu().numpy() != 0  # type: ignore[no-any-return]
