"""Masks for a model that `torch.compile` or `torch.export` traces, with the kernels in this process.

A traced model cannot read its mask on the host, so padding is not removed. It stays on the device as
`mask_values`, whose empty tiles the kernels skip.
"""

from typing import Any

import torch
from transformers import masking_utils

from attnd.hf import masks


def make_mask(*, dtype: torch.dtype = torch.float32, **arguments: Any) -> torch.Tensor | None:
    """As `masks.make_mask`; but where a traced model is to take it, eager attention's mask as a plain tensor.

    Its attribute `attnd_options` says the same as options of `attention`. Unless the model reads the tensor
    itself, the compiler drops it.
    """
    # `generate` makes the mask of a static cache's step outside the forward pass that it compiles.
    is_static_step = arguments["q_length"] == 1 and arguments.get("allow_is_causal_skip") is False
    if not (torch.compiler.is_compiling() or is_static_step):
        lazy: torch.Tensor | None = masks.make_mask(dtype=dtype, **arguments)
        return lazy
    visible = masking_utils.sdpa_mask(**{**arguments, "allow_is_causal_skip": False})
    if visible is None:
        return None
    dtype = dtype if dtype.is_floating_point else torch.float32
    mask: Any = torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
    mask.attnd_options = {"mask": "b"} if _is_causal(**arguments) else {"mask_values": visible}
    return mask  # type: ignore[no-any-return]


def read_mask(mask: torch.Tensor, sq: int, sk: int) -> tuple[dict[str, Any], torch.Tensor | None]:
    """Splits any mask tensor into options of `attention` and an additive bias, without reading its values."""
    if mask.shape[-2:] == (sq, sk) and hasattr(mask, "attnd_options"):
        return mask.attnd_options, None
    mask = mask[..., :sk]
    return ({}, mask) if mask.is_floating_point() else ({"mask_values": mask.bool()}, None)


def _is_causal(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    **_: Any,
) -> bool:
    """Whether the mask is causal, aligned bottom-right, and has no padding."""
    if (
        attention_mask is not None
        or isinstance(q_offset, torch.Tensor)
        or isinstance(kv_offset, torch.Tensor)
    ):
        return False
    return (
        mask_function is masking_utils.causal_mask_function and q_offset + q_length == kv_offset + kv_length
    )
