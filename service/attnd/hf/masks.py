"""The mask function that Transformers calls. It builds no [sq, sk] tensor unless the model needs one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from attnd.hf import rules
from attnd.hf.rules import MaskRule
from attnd.wire.tensors import Array


@dataclass(frozen=True)
class MaskPattern:
    """Which keys each row sees. Positions count from the first key."""

    rule: MaskRule | None  # None if the mask has no known structure: then use `visible`
    shift: int  # the first row's position
    keys: Array | None  # [b, sk]: false for those that no row sees
    visible: Callable[[slice], torch.Tensor] | None  # some rows as bool, which broadcasts to [b, h, rows, sk]
    is_padding: bool = True  # whether the hidden keys are padding, which no later step will see either
    # What the first layer of a forward pass has worked out from it, for the others.
    fitted: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def from_row(self, first: int) -> "MaskPattern":
        visible = self.visible
        assert visible
        return replace(
            self,
            shift=self.shift + first,
            visible=lambda rows: visible(slice(first + rows.start, first + rows.stop)),
        )


class LazyMask(torch.Tensor):
    """To a model, eager attention's additive mask. Its values are built only if an operator reads them."""

    pattern: MaskPattern
    values: torch.Tensor | None  # type: ignore[assignment]
    whole: "tuple[LazyMask, int] | None"  # if it is some rows of another: that one, and the first of them

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, pattern: MaskPattern, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Self:
        mask: Self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.pattern, mask.values, mask.whole = pattern, None, None
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask({self.pattern.rule}, shape={list(self.shape)})"

    def is_built(self) -> bool:
        return self.whole[0].is_built() if self.whole else self.values is not None

    def sliced(
        self, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> "LazyMask | None":
        """That slice, still lazy, if it is a run of whole rows. Gemma 4's last layers take only a few."""
        kept = range(self.shape[axis])[start:stop:step]
        if self.is_built() or step != 1 or (axis % 4 != 2 and len(kept) < self.shape[axis]):
            return None
        rows = kept if axis % 4 == 2 else range(self.shape[2])
        shape = *self.shape[:2], len(rows), self.shape[3]
        part = LazyMask(self.pattern.from_row(rows.start), shape, self.dtype, self.device)
        part.whole = self, rows.start
        return part

    def built(self) -> torch.Tensor:
        if self.whole:  # a view, so that a change to either shows in both
            return self.whole[0].built().narrow(2, self.whole[1], self.shape[2])
        if self.values is None:
            assert self.pattern.visible
            hidden = ~self.pattern.visible(slice(0, self.shape[2])).expand(self.shape)
            self.values = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.values.masked_fill_(hidden, torch.finfo(self.dtype).min)
        return self.values

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_view = operator in (torch.ops.aten.alias.default, torch.ops.aten.slice.Tensor)
        if is_view and (part := args[0].sliced(*args[1:])) is not None:
            return part
        args, kwargs = tree_map_only(cls, cls.built, (args, kwargs or {}))
        return operator(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> LazyMask | None:
    q_offset, kv_offset = int(q_offset), int(kv_offset)  # a static cache passes tensors that it later mutates
    rule, keys = rules.read(mask_function, slice(q_offset, q_offset + q_length)), None
    if rule and rule.origins is not None:
        rule = rule._replace(origins=rule.origins - kv_offset)
    if attention_mask is not None and attention_mask.ndim == 2:
        given = attention_mask[:, kv_offset : kv_offset + kv_length].cpu().numpy()
        keys = np.zeros((batch_size, kv_length), bool)
        keys[:, : given.shape[1]] = given
    elif attention_mask is not None:
        rule = None
    if allow_is_bidirectional_skip and rule and rule.is_full and (keys is None or keys.all()):
        return None  # as for eager attention

    def visible(rows: slice) -> torch.Tensor:
        values: torch.Tensor = masking_utils.sdpa_mask(  # type: ignore[assignment]
            batch_size=batch_size,
            q_length=rows.stop - rows.start,
            kv_length=kv_length,
            q_offset=q_offset + rows.start,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        return values

    pattern = MaskPattern(rule, q_offset - kv_offset, keys, visible)
    dtype = dtype if dtype.is_floating_point else torch.float32
    return LazyMask(pattern, (batch_size, 1, q_length, kv_length), dtype, device)


def read_mask(mask: torch.Tensor, batch: int, sq: int, sk: int) -> tuple[MaskPattern, torch.Tensor | None]:
    """Splits any mask tensor into a pattern and, if it holds more than 0 and -inf, an additive bias."""
    if isinstance(mask, LazyMask):
        if not mask.is_built() and mask.shape == (batch, 1, sq, sk):  # else the model may have changed it
            return mask.pattern, None
        mask = mask.built()
    mask = mask[(None,) * (4 - mask.ndim)][..., :sk]
    if mask.is_floating_point():
        visible = mask == 0
        if not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
            return MaskPattern(MaskRule(), 0, None, None), mask
    else:
        visible = mask.bool()

    def some_rows(rows: slice) -> torch.Tensor:
        return visible[:, :, rows] if visible.shape[2] == sq else visible

    if visible.shape[0] in (1, batch) and visible.shape[2:] in ((1, sk), (sq, sk)):
        keys = visible.any(2, keepdim=True).any(1, keepdim=True)
        causal = torch.ones(sq, sk, dtype=torch.bool, device=mask.device).tril_(sk - sq)
        for rule, wanted in (MaskRule(), keys), (rules.CAUSAL, keys & causal):
            if (visible == wanted).all():
                seen = np.broadcast_to(keys[:, 0, 0].cpu().numpy(), (batch, sk))
                return MaskPattern(rule, sk - sq, seen, some_rows, is_padding=False), None
    return MaskPattern(None, sk - sq, None, some_rows), None
