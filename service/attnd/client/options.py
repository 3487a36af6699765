"""The options of attention: their types, and their text. The server checks them."""

import json
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from attnd.client.errors import InvalidRequest
from attnd.client.tensors import Resident, Tensor

if TYPE_CHECKING:
    from attnd.client.positions import Tracked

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
    layout: str | None
    v_layout: str | None
    q_lens: Sequence[int] | Tensor | None
    kv_lens: Sequence[int] | Tensor | None
    scale: float | None
    softcap: float | None
    dtype: str | None
    timeout_ms: float | None
    refs: Mapping[str, str] | None
    caches: "Sequence[Tracked] | None"
    layer: int | None
    positions: Sequence[int] | None
    mask_span: Literal["new"] | None
    replica: str | None  # behind a proxy, the one to send it to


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


def plain(value: Any) -> Any:
    """NumPy's and torch's numbers and vectors as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def layout_name(layout: Any) -> str | None:
    """As the server reads it: spaces around it do not count, and "null" is absent."""
    return layout.strip() if isinstance(layout, str) and layout.strip() != "null" else None


def require_flag(name: str, value: Any) -> None:
    if plain(value) not in (False, True):
        raise InvalidRequest(f"{name} is a {type(value).__name__}, but must be True or False")


def as_text(name: str, value: Any) -> str:
    """As in a query string. Not orjson, which would turn NaN into null, and that means absent."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if type(value) is list:  # two quick ways, for `positions` and `caches`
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
    """Of torch's dtype, NumPy's, or a name."""
    return getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
