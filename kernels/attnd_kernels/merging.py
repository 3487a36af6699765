"""Joins attention computed over disjoint sets of keys."""

import math

import torch

from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.merging import check_merge
from attnd_kernels.spec.problem import TensorInfo


def merge(out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As `POST /v1/merge`: the parts are stacked on the first axis, and `d` is the last of `out`."""
    for name, tensor in ("out", out), ("lse", lse):
        if not isinstance(tensor, torch.Tensor):
            raise InvalidRequest(f"{name} is a {type(tensor).__name__}, but must be a torch tensor")
    if lse.device != out.device:
        raise InvalidRequest(f"lse is on {lse.device}, but must be on {out.device} with out")
    merged: tuple[torch.Tensor, torch.Tensor] = torch.ops.attnd.merge.default(out, lse)
    return merged


def _merge(out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = {"out": out, "lse": lse}
    check_merge(
        {n: TensorInfo(tuple(t.shape), str(t.dtype).removeprefix("torch.")) for n, t in tensors.items()}
    )
    if out.shape[0] == 0:
        return out.new_zeros(out.shape[1:]), lse.new_full(lse.shape[1:], -math.inf)

    wide = torch.float64 if torch.float64 in (out.dtype, lse.dtype) else torch.float32
    logits = lse.to(wide)
    empty = logits == -math.inf
    peak = logits.amax(0)
    weights = (logits - peak).exp().masked_fill(empty, 0)
    total = weights.sum(0)
    # Filled, not multiplied by 0: an empty part's `out` may hold anything.
    shares = (out.to(wide) * (weights / total)[..., None]).masked_fill(empty[..., None], 0)
    return shares.sum(0).to(out.dtype), (peak + total.log()).to(lse.dtype)


# The operator is a composite of torch's own, so that torch derives its fake kernel and its gradient from
# them, and a compiler may fuse them.
torch.library.define(
    "attnd::merge", "(Tensor out, Tensor lse) -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag]
)
torch.library.impl("attnd::merge", "CompositeImplicitAutograd", _merge)
