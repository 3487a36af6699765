"""Recognises the position bias of T5 and its kin, so that a request can carry its small table instead."""

from typing import Any, NamedTuple

import numpy as np
import torch

from attnd.hf.fitting import FittedMask, alignment, fit_once
from attnd.hf.masks import MaskPattern
from attnd_kernels import InvalidRequest
from attnd_kernels.reference import t5_buckets
from attnd_kernels.spec.relative import Relative


class BiasTable(NamedTuple):
    values: torch.Tensor  # [buckets, heads]
    settings: Relative
    shift: int  # the first row's position


def recognise(module: Any, bias: torch.Tensor | None, shift: int) -> torch.Tensor | None:
    """Returns the bias, or None if it is the zeros that such a model makes for its cross-attention.

    Only a stack's first layer has the table, and it hands the bias on to the others. So what is found is
    noted on the tensor, for them and for `as_options`.
    """
    if bias is None or not hasattr(module, "has_relative_attention_bias"):
        return bias
    noted: Any = bias
    if not hasattr(bias, "attnd_table"):
        noted.attnd_table = _table(module, bias, shift) if module.has_relative_attention_bias else None
        noted.attnd_is_zero = not (noted.attnd_table or bias.any())
    return None if noted.attnd_is_zero else bias


def fit_beside(bias: torch.Tensor | None, pattern: MaskPattern, batch: int, sq: int, sk: int) -> FittedMask:
    """As `fit_once`, but padding is masked, and not removed, where only that lets the bias go as a table."""
    removed = fit_once(pattern, batch, sq, sk)
    if removed.keys is None or not getattr(bias, "attnd_table", None) or as_options(bias, removed):
        return removed
    masked = fit_once(pattern, batch, sq, sk, all_keys=True)
    return masked if as_options(bias, masked) else removed


def as_options(bias: torch.Tensor | None, fitted: FittedMask) -> dict[str, Any]:
    """The options that say the same as that bias with its table. There are none if it has no table, or if
    removing the padding would change a distance.
    """
    table: BiasTable | None = getattr(bias, "attnd_table", None)
    if bias is None or table is None:
        return {}
    sq, sk = bias.shape[2:]
    keys = np.ones((1, sk), bool) if fitted.keys is None else fitted.keys
    first, counts = keys.argmax(1), keys.sum(1)
    if (sk - keys[:, ::-1].argmax(1) - first != counts).any():
        return {}
    # The mask's alignment places the bias too.
    align = alignment(table.shift - first, sq, counts)
    if not align or (fitted.mask and not (isinstance(fitted.mask, str) and fitted.mask.startswith(align))):
        return {}
    return {
        "mask": fitted.mask or ("t:-1,-1" if align == "t" else None),
        "bias": {"type": "relative", **table.settings._asdict()},
        "bias_values": table.values,
    }


def _table(module: Any, bias: torch.Tensor, shift: int) -> BiasTable | None:
    """The layer's table, if attnd makes that very bias of it. A model may have added to it, as UDOP does."""
    try:
        values = module.relative_attention_bias.weight.detach()
        settings = Relative(module.relative_attention_max_distance, not getattr(module, "is_decoder", True))
        settings.check_buckets(len(values))
    except (AttributeError, InvalidRequest):
        return None
    if bias.shape[:-2] != (1, values.shape[1]) or not bias.numel() or bias.dtype != values.dtype:
        return None
    sq, sk = bias.shape[2:]
    for first_row in dict.fromkeys((sk - sq, shift)):  # they differ under a static cache
        distances = torch.arange(1 - first_row - sq, sk - first_row, device=values.device)
        diagonals = values[t5_buckets(distances, len(values), *settings)].T
        if torch.equal(diagonals.unfold(1, sk, 1).flip(1), bias[0]):
            return BiasTable(values, settings, first_row)
    return None
