"""The in-process call."""

from typing import Any

import torch

from attnd_kernels import eager, ops
from attnd_kernels.eager import Lengths
from attnd_kernels.spec.parsing import Spec
from attnd_kernels.spec.sparse import BlockSize


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None = None,
    *,
    mask: Spec | None = None,
    bias: Spec | None = None,
    bias_values: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    mask_values: torch.Tensor | None = None,
    sink_logits: torch.Tensor | None = None,
    key_ranges: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    block_size: BlockSize | None = None,
    key_indices: torch.Tensor | None = None,
    token_positions: torch.Tensor | None = None,
    v_from_k: int | None = None,
    layout: str | None = None,
    v_layout: str | None = None,
    q_lens: Lengths | None = None,
    kv_lens: Lengths | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    return_probs: bool = False,
    backend: str | None = None,
) -> Any:
    """Computes attention on the device of `q`. Arguments mean what they do in `POST /v1/attention`.

    Returns `out`; or a tuple of `out`, then `lse` and `probs` as asked for. `backend` insists on the
    back end of that name. Raises `InvalidRequest` where the service would answer 422.
    """
    inputs = {"q": q, "k": k}
    if v is not None:
        inputs["v"] = v
    if bias_values is not None:
        inputs["bias_values"] = bias_values
    if alibi_slopes is not None:
        inputs["alibi_slopes"] = alibi_slopes
    if mask_values is not None:
        inputs["mask_values"] = mask_values
    if sink_logits is not None:
        inputs["sink_logits"] = sink_logits
    if key_ranges is not None:
        inputs["key_ranges"] = key_ranges
    if block_mask is not None:
        inputs["block_mask"] = block_mask
    if key_indices is not None:
        inputs["key_indices"] = key_indices
    if token_positions is not None:
        inputs["token_positions"] = token_positions
    compute = ops.compute if ops.is_observed(q) else eager.compute
    results = compute(
        inputs,
        mask,
        bias,
        layout,
        v_layout,
        q_lens,
        kv_lens,
        scale,
        softcap,
        return_lse,
        return_probs,
        backend,
        block_size,
        v_from_k,
    )
    return tuple(results) if len(results) > 1 else results[0]
