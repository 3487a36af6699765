"""NumPy arrays and torch tensors to safetensors and back. A contiguous one on the CPU is never copied."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import orjson

from attnd.client.connection import Part
from attnd.client.errors import InvalidRequest
from attnd.client.response import HttpResponse
from attnd.errors import ServiceError
from attnd.wire import safetensors
from attnd.wire.safetensors import PREFIX_BYTES
from attnd.wire.tensors import DTYPES, Array, Shape, converted

Tensor = Any  # a NumPy array, a torch tensor or nested lists. Naming torch's type would import it.
Device = Any  # a torch device, or None for NumPy

_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # `dtype.name` takes microseconds
_BFLOAT16 = DTYPES["bfloat16"]


@dataclass(frozen=True, eq=False)
class Resident:
    """A handle to a tensor that the server keeps. It holds a copy, to resend if the server lost it."""

    id: str
    shape: Shape
    dtype: str
    array: Array = field(repr=False)
    device: Device = field(repr=False)  # of the uploaded tensor


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")  # if torch was never imported, no value can be a torch tensor
    return torch is not None and isinstance(value, torch.Tensor)


def device_of(value: Tensor) -> Device:
    return value.device if isinstance(value, Resident) or is_torch(value) else None


def dtype_of(array: Array) -> str:
    return _NAMES[array.dtype]


def as_array(name: str, value: Tensor, lists: str | None = "float32") -> Array:
    """A host array, with any strides. `lists` is the dtype for nested lists; None lets NumPy infer it."""
    if type(value) is not np.ndarray:
        value = _from_torch(name, value) if is_torch(value) else _from_other(name, value, lists)
    if value.dtype not in _NAMES:
        if value.dtype.newbyteorder() not in _NAMES:
            raise _wrong_dtype(name, value.dtype)
        value = value.astype(value.dtype.newbyteorder())
    return value  # type: ignore[no-any-return]


def plain(value: Any) -> Any:
    """Converts a NumPy or torch scalar or vector to Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def encode(arrays: Mapping[str, Array], metadata: dict[str, str]) -> list[Part]:
    members, order = _described(*[(name, array.shape, array.dtype) for name, array in arrays.items()])
    try:
        text = b'{"__metadata__":%b%b}' % (orjson.dumps(metadata), members)
    except orjson.JSONEncodeError:
        name = next(
            name for name, value in metadata.items() if value.encode(errors="ignore").decode() != value
        )
        raise InvalidRequest(f"{name} holds a lone surrogate, but must be valid Unicode") from None
    text += b" " * (-(PREFIX_BYTES + len(text)) % 16)  # keeps the tensors aligned
    parts: list[Part] = [len(text).to_bytes(PREFIX_BYTES, "little") + text]
    for name, bits in order:
        parts.append(np.ascontiguousarray(arrays[name].view(bits)).data.cast("B"))
    return parts


@lru_cache(256)  # a decode loop repeats its shapes
def _described(*tensors: tuple[str, Shape, Any]) -> tuple[bytes, list[tuple[str, Any]]]:
    """The header's JSON members for these tensors, and the non-empty tensors in the file's order."""
    header, entries = safetensors.write_header(
        {name: (shape, _NAMES[dtype]) for name, shape, dtype in tensors}
    )
    members = b"," + header[PREFIX_BYTES:].rstrip()[1:-1] if entries else b""
    # Sent as integers: NumPy copies bfloat16 one element at a time, and exposes no buffer for it.
    return members, [
        (name, np.dtype(f"u{DTYPES[entry.dtype].itemsize}"))
        for name, entry in entries.items()
        if entry.stop > entry.start
    ]


def decode(response: HttpResponse, *names: str) -> list[Array]:
    """The named tensors of a safetensors response, as views of its body."""
    body = response.body
    try:
        data = safetensors.data_offset(body)
        places = _places(bytes(body[PREFIX_BYTES:data]), len(body) - data, names)
    except (ServiceError, KeyError, ValueError):
        raise response.unexpected(f"a safetensors file with {' and '.join(names)}") from None
    return [np.ndarray(shape, dtype, body, data + start) for shape, dtype, start in places]


@lru_cache(256)
def _places(header: bytes, size: int, names: tuple[str, ...]) -> list[tuple[Shape, Any, int]]:
    """Each tensor's shape and dtype, and where it starts in the `size` bytes of data."""
    entries = safetensors.read_entries(safetensors.parse_header(header)[0])
    if max(entry.stop for entry in entries.values()) != size:
        raise ValueError
    return [(entries[name].shape, DTYPES[entries[name].dtype], entries[name].start) for name in names]


def deliver(array: Array, device: Device) -> Tensor:
    if device is None:
        return array
    return to_torch(array) if device.type == "cpu" else to_torch(array).to(device)


def to_torch(array: Array) -> Tensor:
    """With no copy. bfloat16 goes as int16, since neither library knows the other's."""
    torch = sys.modules.get("torch") or import_module("torch")
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> Array:
    return as_array("tensor", tensor)


def _from_torch(name: str, tensor: Tensor) -> Array:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidRequest(f"{name} requires a gradient, which attnd does not compute: use torch.no_grad()")
    if tensor.is_nested:
        raise InvalidRequest(f'{name} is a nested tensor, but must be dense: use layout "thd" with q_lens')
    if tensor.layout != torch.strided:
        raise InvalidRequest(f"{name} is {tensor.layout}, but must be dense: use to_dense()")
    if not tensor.is_cpu:
        if tensor.is_meta:
            raise InvalidRequest(f"{name} is on the meta device, but must hold data")
        tensor = tensor.contiguous().cpu()
    if tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_BFLOAT16)  # type: ignore[no-any-return]
    try:
        return tensor.numpy()  # type: ignore[no-any-return]
    except TypeError:
        raise _wrong_dtype(name, tensor.dtype) from None


def _from_other(name: str, value: Tensor, lists: str | None) -> Array:
    is_list = isinstance(value, list | tuple | float | int)
    if isinstance(value, np.ma.MaskedArray) or not (is_list or hasattr(value, "__array__")):
        raise InvalidRequest(
            f"{name} is a {type(value).__name__}, but must be a NumPy array, a torch tensor or nested lists"
        )
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidRequest(f"{name} is ragged, but its lists must have one length at each depth") from None
    except (TypeError, RuntimeError) as error:  # raised by torch, for tensors inside a list
        raise InvalidRequest(f"{name} must be one tensor, or lists of numbers: {error}") from None
    if is_list and not lists and not array.size:  # NumPy takes an empty list for floats
        return array.astype(np.int64)
    if not (is_list and lists and array.dtype.kind in "iuf"):
        return array
    try:
        return converted(name, array, lists)
    except ServiceError as error:
        raise InvalidRequest(error.message) from None


def _wrong_dtype(name: str, dtype: object) -> InvalidRequest:
    return InvalidRequest(f"{name} has dtype {dtype}, but must have one of {', '.join(DTYPES)}")
