"""Translates the arguments of PyTorch's `scaled_dot_product_attention` into an attnd request.

It takes NumPy's arrays from the client and torch's tensors in process, so it uses only what both have.
Dynamo traces it, with symbolic sizes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.problem import FLOATS

Array = Any
Shape = tuple[int, ...]
BroadcastTo = Callable[[Array, Shape], Array]


class Translated(NamedTuple):
    q: Array  # [b, h, s, d], as are k and v
    k: Array
    v: Array
    options: dict[str, Any]
    shape: Shape  # of PyTorch's result


def translate(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array,
    is_causal: bool,
    enable_gqa: bool,
    broadcast_to: BroadcastTo,
) -> Translated:
    """`attn_mask` is None, a `CausalBias`, or an array. `broadcast_to` is NumPy's or torch's."""
    shapes = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    rank = max(len(shapes[0]), len(shapes[1]), len(shapes[2]))
    q, k, v = _with_one_rank(shapes, rank, enable_gqa)
    batch = _broadcast(q[:-3], k[:-3], v[:-3])
    heads = q[-3:-2] if enable_gqa else _broadcast(q[-3:-2], k[-3:-2], v[-3:-2])
    if batch is None or heads is None:
        advice = "" if enable_gqa else " (for grouped heads, pass enable_gqa=True)"
        raise InvalidRequest(
            f"query, key and value have shapes {', '.join(str(list(shape)) for shape in shapes)}, "
            f"but all axes before the last two must broadcast{advice}"
        )
    # Broadcast KV heads become grouped-query attention, and are not copied for each query head.
    q_heads, kv_heads = heads[0], k[-3] if k[-3] == v[-3] else math.lcm(k[-3], v[-3])
    if q_heads and (not kv_heads or q_heads % kv_heads):
        raise InvalidRequest(
            f"query has {q_heads} heads, but must have a whole multiple of key's {k[-3]} "
            f"and of value's {v[-3]}"
        )
    scores = (*batch, q_heads, q[-2], k[-2])
    options = _mask(attn_mask, is_causal, scores, rank, broadcast_to)
    shape = (*scores[:-1], v[-1])[-rank:]
    if not q_heads:  # attnd takes an empty batch, but not zero heads
        empty = [_emptied(array, its) for array, its in ((query, q), (key, k), (value, v))]
        return Translated(empty[0], empty[1], empty[2], {}, shape)
    return Translated(
        _fold(query, q, batch, q_heads, broadcast_to),
        _fold(key, k, batch, kv_heads, broadcast_to),
        _fold(value, v, batch, kv_heads, broadcast_to),
        options,
        shape,
    )


def is_causal_bias(attn_mask: object) -> bool:
    """Whether it is from `torch.nn.attention.bias`: a tensor with no values."""
    return type(attn_mask).__name__ == "CausalBias"


def _with_one_rank(shapes: tuple[Shape, ...], rank: int, enable_gqa: bool) -> tuple[Shape, ...]:
    """The shapes with leading 1s, so that all have the same number of axes, and one for the heads."""
    if len(shapes[0]) == len(shapes[1]) == len(shapes[2]) >= 3:
        return shapes
    for name, shape in zip(("query", "key", "value"), shapes, strict=True):
        if len(shape) < (3 if enable_gqa else 2):
            needs = "3 with enable_gqa" if enable_gqa else "2"
            raise InvalidRequest(f"{name} has {len(shape)} axes, but must have at least {needs}")
    return tuple([(1,) * (max(rank, 3) - len(shape)) + shape for shape in shapes])


def _broadcast(q: Shape, k: Shape, v: Shape) -> Shape | None:
    """The shape that three of one rank broadcast to, if there is one."""
    if q == k == v:
        return q
    common = []
    for sizes in zip(q, k, v, strict=True):
        others = [size for size in sizes if size != 1] or [1]
        if any(size != others[0] for size in others):
            return None
        common.append(others[0])
    return tuple(common)


def _mask(
    attn_mask: Array, is_causal: bool, scores: Shape, rank: int, broadcast_to: BroadcastTo
) -> dict[str, Any]:
    options: dict[str, Any] = {"mask": "t"} if is_causal else {}
    if attn_mask is None:
        return options
    if is_causal_bias(attn_mask):
        sizes = attn_mask.seq_len_q, attn_mask.seq_len_kv
        if is_causal or sizes != scores[-2:]:
            raise InvalidRequest(
                f"attn_mask is a CausalBias for {list(sizes)}, but must be for {list(scores[-2:])}, "
                "and without is_causal"
            )
        return {"mask": "b" if attn_mask.variant.name == "LOWER_RIGHT" else "t"}

    shape = tuple(attn_mask.shape)
    if len(shape) > rank or any(n != m and n != 1 for n, m in zip(shape[::-1], scores[::-1], strict=False)):
        raise InvalidRequest(
            f"attn_mask has shape {list(shape)}, but must broadcast to {list(scores[-rank:])}"
        )
    dtype = str(attn_mask.dtype).removeprefix("torch.")
    if dtype != "bool" and dtype not in FLOATS:
        raise InvalidRequest(
            f"attn_mask is {dtype}, but must be bool (true is visible) or a float that is added"
        )
    if all(size != 0 for size in scores):
        values = unbroadcast(attn_mask)
        shape = (1,) * (len(scores) - len(shape)) + tuple(values.shape)
        batch = shape[:-3] if all(size == 1 for size in shape[:-3]) else scores[:-3]
        name = "mask_values" if dtype == "bool" else "bias_values"
        options[name] = _fold(values, shape, batch, shape[-3], broadcast_to)
    return options


def unbroadcast(array: Array) -> Array:
    """Undoes `expand`: each axis of stride 0 gets size 1, so that repeats are neither copied nor sent."""
    strides = array.stride() if hasattr(array, "stride") else array.strides
    if all(stride != 0 for stride in strides):
        return array
    return array[tuple([slice(None if stride != 0 else 1) for stride in strides])]


def _emptied(array: Array, shape: Shape) -> Array:
    return array.reshape(math.prod(shape[:-2]), 1, *shape[-2:])[:0]


def _fold(array: Array, shape: Shape, batch: Shape, heads: int, broadcast_to: BroadcastTo) -> Array:
    """Flattens the batch axes into one, and repeats each head until there are `heads`.

    `shape` is the array's, with any leading 1s that it lacks.
    """
    if shape[:-3] != batch or shape[-3] != heads:
        spread = (*batch, shape[-3], heads // shape[-3], *shape[-2:])
        array = broadcast_to(array.reshape(*shape[:-2], 1, *shape[-2:]), spread)
    elif len(shape) == 4 == array.ndim:
        return array
    return array.reshape(math.prod(batch), heads, *shape[-2:])
