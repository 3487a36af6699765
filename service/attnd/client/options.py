"""The types of attention's options, and their encoding as text. The server validates them."""

import json
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from attnd.client.errors import InvalidRequest
from attnd.client.positions import TrackedCache
from attnd.client.tensors import Resident, Tensor, plain

T = TypeVar("T")
Spec = str | int | Mapping[str, Any]


class Options(TypedDict, total=False):
    """Each means what it does in `POST /v1/attention`. None means absent."""

    mask: Spec | None
    bias: Spec | None
    bias_values: Tensor | Resident | None
    alibi_slopes: Tensor | Resident | None
    mask_values: Tensor | Resident | None
    sink_logits: Tensor | Resident | None
    key_ranges: Tensor | Resident | None
    block_mask: Tensor | Resident | None
    block_size: int | Sequence[int] | None
    key_indices: Tensor | Resident | None
    token_positions: Tensor | Resident | None
    v_from_k: int | None
    layout: str | None
    v_layout: str | None
    q_lens: Sequence[int] | Tensor | None
    kv_lens: Sequence[int] | Tensor | None
    scale: float | None
    softcap: float | None
    dtype: str | None
    timeout_ms: float | None
    refs: Mapping[str, str] | None
    caches: Sequence[TrackedCache] | None
    layer: int | None
    positions: Sequence[int] | None
    mask_span: Literal["new"] | None
    replica: str | None  # behind a proxy: the replica that must get the request


class Attend(Protocol):
    @overload
    def __call__(
        self, q: Resident | list[Any] | None, k: Tensor = ..., v: Tensor = ..., **options: Any
    ) -> Any: ...
    @overload
    def __call__(self, q: T, k: Tensor = ..., v: Tensor = ..., **options: Unpack[Options]) -> T: ...
    @overload
    def __call__(
        self,
        q: Tensor,
        k: Tensor = ...,
        v: Tensor = ...,
        *,
        return_lse: bool = ...,
        return_probs: bool = ...,
        **options: Unpack[Options],
    ) -> Any: ...


class AsyncAttend(Protocol):
    @overload
    async def __call__(
        self, q: Resident | list[Any] | None, k: Tensor = ..., v: Tensor = ..., **options: Any
    ) -> Any: ...
    @overload
    async def __call__(self, q: T, k: Tensor = ..., v: Tensor = ..., **options: Unpack[Options]) -> T: ...
    @overload
    async def __call__(
        self,
        q: Tensor,
        k: Tensor = ...,
        v: Tensor = ...,
        *,
        return_lse: bool = ...,
        return_probs: bool = ...,
        **options: Unpack[Options],
    ) -> Any: ...


def require_flag(name: str, value: Any) -> None:
    if plain(value) not in (False, True):
        raise InvalidRequest(f"{name} is a {type(value).__name__}, but must be True or False")


def as_text(name: str, value: Any) -> str:
    """Encodes an option as in a query string. Not with orjson: it writes NaN as null, meaning absent."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if type(value) is list:  # fast paths for `positions` and `caches`, which every decode step has
        kinds = set(map(type, value))
        if kinds == {int}:
            return str(value).replace(" ", "")
        if kinds == {str}:
            return f"[{','.join(map(encode_basestring_ascii, value))}]"
    try:
        return _encode(value)
    except TypeError as error:
        raise InvalidRequest(
            f"{name} holds {error}, but must be made of numbers, text, lists and dicts"
        ) from None


def _simpler(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"a {type(value).__name__}")


_encode = json.JSONEncoder(separators=(",", ":"), default=_simpler).encode


def dtype_name(dtype: Any) -> Any:
    """The name of a torch or NumPy dtype. A name is returned as it is."""
    return getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
