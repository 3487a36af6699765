"""Brings the arguments of PyTorch's `scaled_dot_product_attention` to the host, and translates them."""

import sys

import numpy as np

import attnd_kernels
from attnd.client.errors import InvalidRequest
from attnd.client.options import require_flag
from attnd.client.tensors import Tensor, as_array, is_torch
from attnd_kernels.spec import sdpa
from attnd_kernels.spec.sdpa import Translated


def translate(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, is_causal: bool, enable_gqa: bool
) -> Translated:
    require_flag("is_causal", is_causal)
    require_flag("enable_gqa", enable_gqa)
    tensors = {"query": query, "key": key, "value": value}
    q, k, v = (as_array(name, _autocast(tensor)) for name, tensor in tensors.items())
    if attn_mask is not None and not sdpa.is_causal_bias(attn_mask):
        whole = attn_mask if is_torch(attn_mask) else as_array("attn_mask", attn_mask)
        attn_mask = np.broadcast_to(as_array("attn_mask", _autocast(sdpa.unbroadcast(whole))), whole.shape)
    try:
        return sdpa.translate(q, k, v, attn_mask, is_causal, enable_gqa, np.broadcast_to)
    except attnd_kernels.InvalidRequest as error:
        raise InvalidRequest(str(error)) from None


def _autocast(tensor: Tensor) -> Tensor:
    """Under `torch.autocast`, PyTorch's SDPA narrows every float but float64, the mask too."""
    if not (is_torch(tensor) and tensor.is_floating_point() and tensor.itemsize < 8):
        return tensor
    torch, device = sys.modules["torch"], tensor.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
