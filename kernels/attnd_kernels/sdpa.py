"""PyTorch's `scaled_dot_product_attention` on our kernels: as a function, and as a flash implementation."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnd_kernels.functional import attention
from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.sdpa import is_causal_bias, translate, unbroadcast

FLASH_NAME = "attnd"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, so `is_causal` is aligned top-left.

    It follows `torch.autocast`. It computes no gradients, and `dropout_p` must be 0.
    """
    _refuse_dropout(dropout_p)
    for name, tensor in ("query", query), ("key", key), ("value", value), ("attn_mask", attn_mask):
        if not isinstance(tensor, Tensor):
            if name != "attn_mask" or tensor is not None:
                raise InvalidRequest(f"{name} is a {type(tensor).__name__}, but must be a torch tensor")
        elif tensor.is_nested:
            raise InvalidRequest(
                f'{name} is a nested tensor, but must be dense: use attention with layout "thd"'
            )
    for name, flag in ("is_causal", is_causal), ("enable_gqa", enable_gqa):
        if not isinstance(flag, bool):
            raise InvalidRequest(f"{name} is a {type(flag).__name__}, but must be True or False")
    device = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and not query.is_meta:
        dtype = torch.get_autocast_dtype(device)
        query, key, value = _autocast(query, dtype), _autocast(key, dtype), _autocast(value, dtype)
        if attn_mask is not None and not is_causal_bias(attn_mask):
            attn_mask = _autocast(unbroadcast(attn_mask), dtype).expand(attn_mask.shape)
    q, k, v, options, shape = translate(
        query, key, value, attn_mask, is_causal, enable_gqa, torch.broadcast_to
    )
    if _has_heads_inside_rows(q):
        out: Tensor = attention(*_swapped(q, k, v), layout="bshd", scale=scale, **options).transpose(1, 2)
    else:
        out = attention(q, k, v, scale=scale, **options)
    return out if out.shape == shape else out.reshape(shape)


def register_flash_attention() -> None:
    """Offers the kernels to `torch.nn.attention.activate_flash_attention_impl`, under the name "attnd"."""
    torch.nn.attention.register_flash_attention_impl(FLASH_NAME, register_fn=_override_flash)


@dataclass
class _Override:
    library: torch.library.Library

    def remove(self) -> None:
        self.library._destroy()


def _override_flash() -> _Override:
    library = torch.library.Library("aten", "IMPL", "CUDA")
    library.impl("_scaled_dot_product_flash_attention", flash_forward, "CUDA")
    return _Override(library)


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """The kernel of `aten::_scaled_dot_product_flash_attention`, whose `is_causal` is aligned bottom-right.

    Compiled code relies on the strides of PyTorch's own results, and its backward pass on their values.
    """
    _refuse_dropout(dropout_p)
    if return_debug_mask:
        raise InvalidRequest("return_debug_mask is true, but attnd has no dropout and so no such mask")
    options: dict[str, Any] = {"mask": "b" if is_causal else None, "scale": scale, "return_lse": True}
    with torch.no_grad():  # autograd has already recorded the call
        if _has_heads_inside_rows(query):
            out, lse = _swapped(*attention(*_swapped(query, key, value), layout="bshd", **options))
        else:
            out, lse = attention(query, key, value, **options)
        if out.stride() != query.stride():
            out = torch.empty_like(query).copy_(out)
        rows, keys = query.shape[2], key.shape[2]
        if is_causal and rows > keys:
            lse[:, :, : rows - keys] = math.inf  # FlashAttention's mark of a row that sees no key
        seed, offset = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
        return out, lse.contiguous(), None, None, rows, keys, seed, offset, query.new_empty(0)


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise InvalidRequest(f"dropout_p is {dropout_p}, but must be 0: attnd computes inference only")


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Under `torch.autocast`, PyTorch's SDPA narrows every float but float64, the mask too."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _has_heads_inside_rows(q: Tensor) -> bool:
    """Whether q is a transposed `bshd`. PyTorch's result then is too, which spares a model a copy."""
    return q.stride(1) < q.stride(2) and q.shape[2] > 1


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]
