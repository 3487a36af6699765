"""Makes one attnd call for one layer's attention, with the padding removed from its keys."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import attnd_kernels
from attnd.hf import relative, sparse
from attnd.hf.fitting import FittedMask
from attnd.wire.tensors import Array
from attnd_kernels.spec.sdpa import unbroadcast

Attend = Callable[..., Any]  # `Client.attention` or `attnd_kernels.attention`
Result = tuple[torch.Tensor, torch.Tensor | None]  # out [b, sq, h, d] and probs [b, h, sq, sk]


def call(
    attend: Attend, q: torch.Tensor, kv: tuple[torch.Tensor, ...], fit: FittedMask, options: dict[str, Any]
) -> Result:
    """`q` is [b, h, sq, d]. `kv` is the newest keys and values, or empty if a cache has them all."""
    batch, heads, sq, _ = q.shape
    options = options | {"mask": fit.mask, "mask_values": fit.mask_values}
    by_table = relative.as_options(options.get("bias_values"), fit)
    options |= by_table
    if fit.key_ranges is not None:
        options["key_ranges"] = fit.key_ranges.to(q.device)
    if fit.keys is not None and "key_indices" in options:
        options["key_indices"] = sparse.listed_among(options["key_indices"], fit.keys)
    for name in ("mask_values",) if by_table else ("bias_values", "mask_values"):
        if (values := options.get(name)) is not None:
            values = unbroadcast(values).to(q.device)
            options[name] = values if fit.keys is None else _gathered(values, _order(fit.keys, q.device))

    sent = fit.keys[:, fit.keys.shape[1] - kv[0].shape[2] :] if kv and fit.keys is not None else None
    is_packed = sent is not None and not _only_trails(sent)
    if sent is not None and not sent.all():
        counts = sent.sum(1).tolist()
        options["kv_lens"] = counts if is_packed or min(counts) < max(counts) else None
        kv = kv if is_packed else tuple(part[:, :, : max(counts)] for part in kv)
    if is_packed:
        layout, options["q_lens"] = "thd", [sq] * batch
        where = torch.tensor(sent, device=q.device)
        tensors = [q.transpose(1, 2).flatten(0, 1), *(part.transpose(1, 2)[where] for part in kv)]
    elif sq == 1 if attend is attnd_kernels.attention else (kv or (q,))[0].is_contiguous():
        # The fewest copies: a client sends contiguous inputs, while the kernels take any strides, and
        # a model wants `out` as bshd.
        layout, tensors = "bhsd", [q, *kv]
    else:
        layout, tensors = "bshd", [part.transpose(1, 2) for part in (q, *kv)]

    result = attend(*tensors, layout=layout, **options)
    out, probs = result if options.get("return_probs") else (result, None)
    out = out.transpose(1, 2) if layout == "bhsd" else out.reshape(batch, sq, heads, out.shape[-1])
    if probs is not None and fit.keys is not None:
        places = _order(fit.keys, q.device)[:, None, None].expand_as(probs)
        probs = probs.new_zeros(batch, heads, sq, fit.keys.shape[1]).scatter_(3, places, probs)
    return out.contiguous(), None if probs is None else probs.to(q.dtype)


def call_documents(
    attend: Attend,
    tensors: tuple[torch.Tensor, ...],
    mask: str | None,
    lengths: list[int],
    options: dict[str, Any],
) -> Result:
    batch, _, sq, _ = tensors[0].shape
    packed = (tensor.transpose(1, 2).flatten(0, 1) for tensor in tensors)
    return attend(*packed, layout="thd", q_lens=lengths, mask=mask, **options).unflatten(0, (batch, sq)), None


def _only_trails(keys: Array) -> bool:
    """Whether all padding is at the end."""
    return bool((keys[:, :-1] >= keys[:, 1:]).all())


def _order(keys: Array, device: torch.device) -> torch.Tensor:
    """[b, most keys]: each sent key's index among all keys. Shorter rows are filled with padding's."""
    return torch.from_numpy(np.argsort(~keys, axis=1, kind="stable")[:, : keys.sum(1).max()]).to(device)


def _gathered(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    if values.shape[-1] == 1:
        return values
    if bool((order == order[:1]).all()):
        return values[..., order[0]]
    values = values[(None,) * (4 - values.ndim)].expand(len(order), -1, -1, -1)
    return values.gather(3, order[:, None, None].expand(*values.shape[:3], -1))
