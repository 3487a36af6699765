"""Converts simdjson's lazy arrays to NumPy arrays, without a Python object for each number."""

import math
import re
from typing import Any

import numpy as np
import simdjson

from attnd.errors import ServiceError, invalid, shown
from attnd.wire.json_text import MAX_DEPTH, too_deep
from attnd.wire.tensors import Array, Shape

_SATURATED = 0xFFFFFF  # simdjson's `len` counts no further
_FLOATS_ALLOWED = 'numbers, "-Infinity", "Infinity" and "NaN"'
_INTEGERS_ALLOWED = "true, false and integers"
_NON_FINITE = np.array([0, -np.inf, np.inf, np.nan])
_SPELLINGS = {  # in lower case, each with its index in _NON_FINITE
    b'"-infinity"': b"1",
    b'"-inf"': b"1",
    b'"infinity"': b"2",
    b'"inf"': b"2",
    b'"+infinity"': b"2",
    b'"+inf"': b"2",
    b'"nan"': b"3",
}


def shape_of(name: str, node: simdjson.Array) -> Shape:
    """Infers the shape from the first entry at each depth, and checks every nested list against it.

    Lists hidden among the innermost entries are not seen here: compare `list_count` with the text.
    """
    shape: list[int] = []
    first: Any = node
    while isinstance(first, simdjson.Array):
        shape.append(_length(first))
        first = first[0] if shape[-1] else None
    if len(shape) >= MAX_DEPTH:
        raise too_deep()
    if len(shape) > 1:
        _check_rows(name, node, tuple(shape[1:]), ())
    return tuple(shape)


def list_count(shape: Shape) -> int:
    """How many JSON lists a nested tensor of this shape has."""
    return sum(math.prod(shape[:axis]) for axis in range(len(shape)))


def ragged(name: str) -> ServiceError:
    return invalid(f"{name} is ragged: it has a list where a number belongs")


def floats(name: str, node: simdjson.Array, allowed: str = _FLOATS_ALLOWED) -> Array:
    """The entries as flat float64, non-finite ones spelled as strings included."""
    try:
        return _flat(node, "d")
    except TypeError:
        zeroed = coded = _text(node).lower()
    # Parse twice, with the strings as 0 and as codes. The entries that differ are the non-finite ones.
    for spelling, code in _SPELLINGS.items():
        zeroed, coded = zeroed.replace(spelling, b"0"), coded.replace(spelling, code)
    _refuse_others(name, zeroed, allowed)
    values, codes = _reparsed(zeroed, "d").copy(), _reparsed(coded, "d")
    special = values != codes
    values[special] = _NON_FINITE[codes[special].astype(np.intp)]
    return values


def integers(name: str, node: simdjson.Array) -> Array:
    """The entries as flat int64, with true as 1 and false as 0; or as float64 if any is not an integer."""
    try:
        return _flat(node, "i")
    except (TypeError, ValueError):
        text = _text(node).replace(b"true", b"1").replace(b"false", b"0")
    if b"null" in text:
        _refuse_others(name, text, _INTEGERS_ALLOWED)
    listed: Any = simdjson.Parser().parse(text)
    try:
        return _flat(listed, "i")
    except (TypeError, ValueError):
        return floats(name, listed, _INTEGERS_ALLOWED)


def holds_flag(node: simdjson.Array) -> bool:
    text = _text(node)
    return b"true" in text or b"false" in text


def _length(node: simdjson.Array) -> int:
    length = len(node)
    return length if length < _SATURATED else sum(1 for _ in node)


def _check_rows(name: str, node: simdjson.Array, shape: Shape, path: Shape) -> None:
    length, inner = shape[0], shape[1:]
    measure = len if length < _SATURATED else _length
    for index, row in enumerate(node):
        if type(row) is not simdjson.Array or measure(row) != length:
            where = name + "".join(f"[{i}]" for i in (*path, index))
            if isinstance(row, simdjson.Array):
                found = f"has {_length(row)} entries"
            else:
                found = "is an object" if isinstance(row, simdjson.Object) else f"is {shown(row)}"
            raise invalid(f"{name} is ragged: {where} {found}, but must be a list of {length} like the first")
        if inner:
            _check_rows(name, row, inner, (*path, index))


def _text(node: Any) -> bytes:
    return bytes(node.mini)


def _flat(node: Any, kind: str) -> Array:
    return np.frombuffer(node.as_buffer(of_type=kind), np.float64 if kind == "d" else np.int64)


def _reparsed(text: bytes, kind: str) -> Array:
    return _flat(simdjson.Parser().parse(text), kind)


def _refuse_others(name: str, text: bytes, allowed: str) -> None:
    if other := re.search(rb'["{ntf]', text):
        found = {b'"': "a string", b"{": "an object", b"n": "null"}.get(other[0], "true or false")
        hint = "; JavaScript writes non-finite numbers as null" if found == "null" else ""
        raise invalid(f"{name} holds {found}, but may hold only {allowed}{hint}")
