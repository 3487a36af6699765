"""One layer of a `ServerCache`.

Transformers appends to a cache, and then attends to what the cache returned. The server does both in one
call. So `update` only buffers the new tokens, and returns `RemoteTensor`s for the attention function.
"""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from transformers.cache_utils import CacheLayerMixin

from attnd.client import InvalidRequest
from attnd.hf import packing
from attnd.hf.fitting import fit
from attnd.hf.masks import MaskPattern
from attnd.hf.sequences import KVShape, SequenceCaches
from attnd.wire.tensors import Array

KV_KINDS = ("DynamicLayer", "DynamicSlidingWindowLayer")  # hold nothing but K and V
UPLOAD_BYTES = 2 << 20  # in one request, so that a long prompt stays under the server's --max-body-bytes


class RemoteTensor(torch.Tensor):
    """A placeholder with the shape of a layer's keys or values. The data is on the server."""

    layer: "CacheLayer"
    part: int  # 0 for keys, 1 for values

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layer: "CacheLayer", part: int) -> Self:
        like = layer.empty[part]
        shape = len(layer.stored), like.shape[1], layer.get_seq_length(), like.shape[3]
        stored: Self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        stored.layer, stored.part = layer, part
        return stored

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{('keys', 'values')[self.part]} on the server, in shape {list(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise InvalidRequest(
            f"{operator} was called on keys or values that are on the server. A ServerCache needs "
            'attn_implementation="attnd", and a model that does nothing with its cache but attend to it'
        )

    @classmethod
    def layer_of(cls, k: torch.Tensor, v: torch.Tensor) -> "CacheLayer":
        if not (isinstance(k, cls) and isinstance(v, cls) and k.layer is v.layer and k.part < v.part):
            raise InvalidRequest("the model mixes a ServerCache's tensors with others: use a DynamicCache")
        return k.layer


class CacheLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """It counts every token, even in a sliding-window layer: the mask applies the window."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, sequences: SequenceCaches, index: int) -> None:
        self._sequences, self._index = sequences, index
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.stored: Array = np.zeros((0, 0), bool)  # [b, tokens]: False for padding, which is never sent
        self.empty: tuple[torch.Tensor, ...] = ()  # k and v with zero tokens, for their shape and dtype
        self.new: tuple[torch.Tensor, ...] = ()  # the k and v of `update`, until `attend` has sent them
        self.shape: KVShape | None = None  # of the server's caches that hold this layer

    def adopt(self, shape: KVShape, stored: Array) -> None:
        """Takes on tokens that are on the server already."""
        heads, dims = shape.kv_heads, (shape.head_dim, shape.v_head_dim)
        self.empty = tuple(torch.empty(0, heads, 0, dim, dtype=shape.dtype) for dim in dims)
        self.shape, self.stored, self.is_initialized = shape, stored, True

    def upload(self, k: torch.Tensor, v: torch.Tensor, stored: Array) -> None:
        """Fills an empty layer. If `k` and `v` are only the last tokens, zeros stand for the earlier ones."""
        shape = KVShape(k.shape[1], k.shape[3], v.shape[3], v.dtype)  # under autocast, k may be wider
        for row, cache in enumerate(self._sequences.of(shape, len(stored))):
            padding, real = (0, 0, stored.shape[1] - k.shape[2], 0), torch.from_numpy(stored[row])
            parts = [torch.nn.functional.pad(part[row].detach(), padding)[:, real] for part in (k, v)]
            token_bytes = shape.kv_heads * (shape.head_dim + shape.v_head_dim) * v.element_size()
            count = max(UPLOAD_BYTES // token_bytes, 1)
            for keys, values in zip(*(part.to(v.dtype).split(count, 1) for part in parts), strict=True):
                cache.append(keys, values, layer=self._index, layout="hsd")
        self.adopt(shape, stored)

    @property
    def keys(self) -> RemoteTensor | None:  # type: ignore[override]
        return RemoteTensor(self, 0) if self.is_initialized else None

    @property
    def values(self) -> RemoteTensor | None:  # type: ignore[override]
        return RemoteTensor(self, 1) if self.is_initialized else None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.empty = tuple(
            part.new_empty(0, part.shape[1], 0, part.shape[3]) for part in (key_states, value_states)
        )
        self.stored, self.is_initialized = np.zeros((len(key_states), 0), bool), True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.require_no_pending()
        if key_states.ndim != 4 or key_states.shape[:3] != value_states.shape[:3]:
            raise InvalidRequest(
                f"the model caches shapes {list(key_states.shape)} and {list(value_states.shape)}, but a "
                "ServerCache holds keys and values as [b, h, s, d]: use a DynamicCache"
            )
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if len(key_states) != len(self.stored):
            raise InvalidRequest(
                f"the batch has {len(key_states)} sequences, but the cache has {len(self.stored)}: "
                "call its batch_repeat_interleave() or reset()"
            )
        self.new = key_states, value_states
        return RemoteTensor(self, 0), RemoteTensor(self, 1)

    def require_no_pending(self) -> None:
        if self.new:
            raise InvalidRequest(
                f"a forward pass failed in layer {self._index}, so the cache holds a part of it: call reset()"
            )

    def get_seq_length(self) -> int:
        return int(self.stored.shape[1]) + (self.new[0].shape[2] if self.new else 0)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def attend(self, q: torch.Tensor, pattern: MaskPattern, options: dict[str, Any]) -> packing.Result:
        (batch, old), sk = self.stored.shape, self.get_seq_length()
        if (window := self._sequences.windows.get(self._index)) and old >= window:
            pattern = _within_window(pattern, self.stored.shape[0], sk, old - (window - 1))
        stored = np.ones((batch, sk), bool)
        if pattern.keys is not None and pattern.is_padding:
            stored[:, old:] = pattern.keys[:, old:]
        stored[:, :old] = self.stored
        fitted = fit(pattern, batch, q.shape[2], sk, stored)
        if fitted.mask_values is not None and fitted.keys is not None:
            _require_hidden(fitted.mask_values, ~stored)

        k, v = self.new or self.empty
        shape = KVShape(k.shape[1], k.shape[3], v.shape[3], q.dtype)
        if old and shape != self.shape:
            raise InvalidRequest(
                f"the model computes layer {self._index} as {shape}, but the cache holds {self.shape}: "
                "use the model and the dtype that filled it"
            )
        caches = self._sequences.of(shape, batch)
        options = options | {"caches": caches, "layer": self._index}
        new = tuple(part.to(q.dtype) for part in self.new)
        result = packing.call(self._sequences.client.attention, q, new, fitted, options)
        self.stored, self.new, self.shape = stored, (), shape
        return result


def on_server(layers: list[Any]) -> dict[int, CacheLayer]:
    """By index. The other layers of a `ServerCache` are Transformers' own."""
    return {index: layer for index, layer in enumerate(layers) if isinstance(layer, CacheLayer)}


def _within_window(pattern: MaskPattern, batch: int, sk: int, first: int) -> MaskPattern:
    """Moshi's mask is plainly causal: it counts on its cache to have dropped the keys before `first`."""
    rule = pattern.rule
    if not rule or (rule.left, rule.right, rule.chunk) != (None, 0, None):
        return pattern
    keys = np.ones((batch, sk), bool) if pattern.keys is None else pattern.keys
    if pattern.shift == sk - 1:  # for one row, that is a sliding window
        return replace(pattern, rule=rule._replace(left=pattern.shift - first), visible=None)
    return replace(pattern, keys=keys & (np.arange(sk) >= first), visible=None)


def _require_hidden(visible: torch.Tensor, absent: Array) -> None:
    if (visible.any(2).any(1).cpu().numpy() & absent).any():
        raise InvalidRequest(
            "attention_mask shows a token that was padding when it came, and so is not in the ServerCache: "
            "pass the whole mask with every step"
        )
