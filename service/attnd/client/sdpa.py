"""Translates the arguments of PyTorch's `scaled_dot_product_attention` into an attnd request."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from attnd.client.errors import InvalidRequest
from attnd.client.options import require_flag
from attnd.client.tensors import Tensor, as_array, dtype_of, is_torch, unbroadcast
from attnd.wire.tensors import FLOATS, Array, Shape


class Translated(NamedTuple):
    q: Array  # [b, h, s, d], as are k and v
    k: Array
    v: Array
    options: dict[str, Any]
    shape: Shape  # of PyTorch's result


def translate(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, is_causal: bool, enable_gqa: bool
) -> Translated:
    require_flag("is_causal", is_causal)
    require_flag("enable_gqa", enable_gqa)
    arrays = {"query": query, "key": key, "value": value}
    for name, tensor in arrays.items():
        arrays[name] = array = as_array(name, _autocast(tensor))
        if array.ndim < 2 + enable_gqa:
            needs = "3 with enable_gqa" if enable_gqa else "2"
            raise InvalidRequest(f"{name} has {array.ndim} axes, but must have at least {needs}")
    rank = max(array.ndim for array in arrays.values())
    q, k, v = (_with_rank(array, max(rank, 3)) for array in arrays.values())
    try:
        batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        heads = q.shape[-3] if enable_gqa else np.broadcast_shapes(*(a.shape[-3] for a in (q, k, v)))[0]
    except ValueError:
        shapes = ", ".join(str(list(array.shape)) for array in arrays.values())
        advice = "" if enable_gqa else " (for grouped heads, pass enable_gqa=True)"
        raise InvalidRequest(
            f"query, key and value have shapes {shapes}, "
            f"but all axes before the last two must broadcast{advice}"
        ) from None
    # Broadcast KV heads are sent as grouped-query attention, not copied for each query head.
    kv_heads = math.lcm(k.shape[-3], v.shape[-3])
    if heads and (not kv_heads or heads % kv_heads):
        raise InvalidRequest(
            f"query has {heads} heads, but must have a whole multiple of key's {k.shape[-3]} "
            f"and of value's {v.shape[-3]}"
        )
    scores = (*batch, heads, q.shape[-2], k.shape[-2])
    options = _mask(attn_mask, is_causal, scores, rank)
    shape = (*scores[:-1], v.shape[-1])[-rank:]
    if not heads:  # the service accepts an empty batch, but not zero heads
        q, k, v = (np.empty((0, 1, *array.shape[-2:]), array.dtype) for array in (q, k, v))
        return Translated(q, k, v, {}, shape)
    return Translated(
        _fold(q, batch, heads), _fold(k, batch, kv_heads), _fold(v, batch, kv_heads), options, shape
    )


def _mask(attn_mask: Tensor, is_causal: bool, scores: Shape, rank: int) -> dict[str, Any]:
    options: dict[str, Any] = {"mask": "t"} if is_causal else {}
    if attn_mask is None:
        return options
    if type(attn_mask).__name__ == "CausalBias":  # from torch.nn.attention.bias: a tensor with no values
        sizes = attn_mask.seq_len_q, attn_mask.seq_len_kv
        if is_causal or sizes != scores[-2:]:
            raise InvalidRequest(
                f"attn_mask is a CausalBias for {list(sizes)}, but must be for {list(scores[-2:])}, "
                "and without is_causal"
            )
        return {"mask": "b" if attn_mask.variant.name == "LOWER_RIGHT" else "t"}

    tensor = attn_mask if is_torch(attn_mask) else as_array("attn_mask", attn_mask)
    sizes = tuple(tensor.shape)
    if len(sizes) > rank or any(n not in (1, m) for n, m in zip(sizes[::-1], scores[::-1], strict=False)):
        raise InvalidRequest(
            f"attn_mask has shape {list(sizes)}, but must broadcast to {list(scores[-rank:])}"
        )
    values = _with_rank(as_array("attn_mask", _autocast(unbroadcast(tensor))), len(scores))
    if (dtype := dtype_of(values)) not in ("bool", *FLOATS):
        raise InvalidRequest(
            f"attn_mask is {dtype}, but must be bool (true is visible) or a float that is added"
        )
    if math.prod(scores):
        batch = values.shape[:-3] if math.prod(values.shape[:-3]) == 1 else scores[:-3]
        options["mask_values" if dtype == "bool" else "bias_values"] = _fold(values, batch, values.shape[-3])
    return options


def _autocast(tensor: Tensor) -> Tensor:
    """Under `torch.autocast`, PyTorch's SDPA narrows every float but float64, the mask too."""
    if not (is_torch(tensor) and tensor.is_floating_point() and tensor.itemsize < 8):
        return tensor
    torch, device = sys.modules["torch"], tensor.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _with_rank(array: Array, rank: int) -> Array:
    return array[(np.newaxis,) * (rank - array.ndim)]


def _fold(array: Array, batch: Shape, heads: int) -> Array:
    """Flattens the batch axes into one, and repeats the heads until there are `heads` of them."""
    if array.shape[-3] != heads:
        array = array.repeat(heads // array.shape[-3], axis=-3)
    if array.shape[:-3] != batch:
        array = np.broadcast_to(array, (*batch, *array.shape[-3:]))
    return array.reshape(math.prod(batch), *array.shape[-3:])
