"""Reads a JSON body: one object of tensors and options."""

import binascii
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import orjson
import simdjson

from attnd.errors import invalid, shown, unreadable
from attnd.wire import json_lists, json_text
from attnd.wire.tensors import DTYPES, FLOATS, Array, Shape, byte_size, check_extent, converted, is_shape

MEDIA_TYPE = "application/json"
MAX_BYTES = 256 << 20

Form = Literal["nested", "flat", "base64"]


@dataclass(slots=True)
class Document:
    tensors: dict[str, Array] = field(default_factory=dict)  # nested lists come as float64 or int64
    forms: dict[str, Form] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def read(
    body: bytes,
    floats: Container[str],
    integers: Container[str],
    check_option: Callable[[str], None],
    example: str = '{"q": ..., "k": ..., "v": ...}',
    indices: Container[str] = (),
) -> Document:
    """`floats` and `integers` name the tensors; `check_option` may refuse another name before it is read.

    A nested list whose name is in both holds integers if it starts with true or false. `indices` names
    those among `integers` whose lists may not hold true or false.
    """
    root, text = json_text.parse(body)
    if not isinstance(root, simdjson.Object):
        raise unreadable(f"the body is JSON but no object: send {example}")

    reader = ListReader()
    document = Document()
    for name, node in json_text.members(root, "the body").items():
        if node is None:
            continue
        if name in floats or name in integers:
            if name in indices and isinstance(node, simdjson.Array) and json_lists.holds_flag(node):
                raise invalid(f"{name} holds true or false, but may hold only integers")
            as_floats = name in floats and not (name in integers and _starts_with_flag(node))
            document.tensors[name], document.forms[name] = reader.tensor(name, node, as_floats)
        else:
            check_option(name)
            document.options[name] = json_text.plain(node, name)
            reader.lists += lists_in(document.options[name])
    reader.require_flat(text)
    return document


class ListReader:
    def __init__(self) -> None:
        self.lists = 0  # how many JSON lists the values read so far account for
        self._read: list[tuple[str, Any, Shape]] = []

    def tensor(self, name: str, node: Any, as_floats: bool) -> tuple[Array, Form]:
        if isinstance(node, simdjson.Object):
            return self._typed(name, json_text.members(node, name))
        if isinstance(node, simdjson.Array):
            return self._listed(name, node, as_floats), "nested"
        alone: Any = simdjson.Parser().parse(orjson.dumps([node]))
        return (json_lists.floats if as_floats else json_lists.integers)(name, alone).reshape(()), "nested"

    def require_flat(self, text: bytes) -> None:
        """Refuses a list nested among a tensor's numbers. Counting "[" in the text usually rules it out."""
        if np.count_nonzero(np.frombuffer(text, np.uint8) == ord("[")) != self.lists:
            for name, node, shape in self._read:
                if node.mini.count(b"[") != json_lists.list_count(shape):
                    raise json_lists.ragged(name)

    def values(self, name: str, data: simdjson.Array, shape: Shape, dtype: str, may_nest: bool) -> Array:
        """Reads the `data` list of a tensor whose shape and dtype are stated."""
        values = self._listed(f"{name}.data", data, dtype in FLOATS)
        if values.shape != (math.prod(shape),) and not (may_nest and values.shape == shape):
            raise invalid(
                f"{name}.data has shape {list(values.shape)}, but must be a flat list of "
                f"{math.prod(shape)} numbers for shape {list(shape)}"
            )
        if dtype not in FLOATS and values.dtype.kind == "f":
            raise invalid(f"{name}.data holds floats or numbers past 2^63, but its dtype is {dtype}")
        return converted(name, values, dtype).reshape(shape)

    def _listed(self, name: str, node: simdjson.Array, as_floats: bool) -> Array:
        shape = json_lists.shape_of(name, node)
        values = (json_lists.floats if as_floats else json_lists.integers)(name, node)
        if values.size != math.prod(shape):
            raise json_lists.ragged(name)
        self.lists += json_lists.list_count(shape)
        self._read.append((name, node, shape))
        return values.reshape(shape)

    def _typed(self, name: str, fields: dict[str, Any]) -> tuple[Array, Form]:
        if fields.keys() != {"dtype", "shape", "data"}:
            raise invalid(f"{name} has the fields {shown(list(fields))}, but must have dtype, shape and data")
        dtype, axes = json_text.plain(fields["dtype"], name, 2), json_text.plain(fields["shape"], name, 2)
        if not isinstance(dtype, str) or dtype not in DTYPES:
            raise invalid(f"{name}.dtype is {shown(dtype)}, but must be one of {', '.join(DTYPES)}")
        if not is_shape(axes):
            raise invalid(f"{name}.shape is {shown(axes)}, but must be a short list of integers from 0 up")
        shape, data = tuple(axes), fields["data"]
        check_extent(name, shape)
        self.lists += 1

        if isinstance(data, str):
            return _from_base64(name, data, shape, dtype), "base64"
        if not isinstance(data, simdjson.Array):
            found = shown(json_text.plain(data, name, 2))
            raise invalid(f"{name}.data is {found}, but must be a flat list or a base64 string")
        return self.values(name, data, shape, dtype, may_nest=False), "flat"


def _from_base64(name: str, text: str, shape: Shape, dtype: str) -> Array:
    try:
        # `base64` and MIME encoders wrap their lines.
        data = binascii.a2b_base64(text.encode().translate(None, b" \t\r\n"), strict_mode=True)
    except binascii.Error as error:
        raise invalid(f"{name}.data is not standard, padded base64: {str(error).lower()}") from None
    if len(data) != byte_size(shape, dtype):
        raise invalid(
            f"{name}.data has {len(data)} bytes, but {dtype} in shape {list(shape)} "
            f"takes {byte_size(shape, dtype)}"
        )
    return np.frombuffer(data, DTYPES[dtype]).reshape(shape)


def _starts_with_flag(node: Any) -> bool:
    while isinstance(node, simdjson.Array):
        node = next(iter(node), None)
    return isinstance(node, bool)


def lists_in(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(lists_in, value.values()))
    return int(isinstance(value, list))
