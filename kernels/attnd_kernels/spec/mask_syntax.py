"""Reads mask strings and objects."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnd_kernels.spec.errors import InvalidRequest, quoted, shown
from attnd_kernels.spec.masks import FAR, NO_MASK, Align, Chunked, Generic, Mask, Prefix, Window
from attnd_kernels.spec.parsing import INTEGER, Parser, as_integer, object_type, parse_integer

_WORDS: dict[str, Mask] = {
    **dict.fromkeys(("0", "n", "none"), NO_MASK),
    **dict.fromkeys(("1", "t"), Window("top_left")),
    **dict.fromkeys(("2", "b"), Window("bottom_right")),
    "causal": Window(None),
}
_WRITTEN = re.compile(rf"(x?[tb]|g)\s*:{INTEGER}(?:,{INTEGER})?(?:,{INTEGER})?")
_CANONICAL = re.compile(rf"([tbg])\s*\({INTEGER}:{INTEGER}(?::{INTEGER})?\)")

_FIELDS = {
    "causal": ("align",),
    "window": ("left", "right", "sink_tokens", "align"),
    "generic": ("y", "x"),
    "prefix": ("length", "align"),
    "chunked": ("size", "align"),
}


def _from_string(text: str) -> Mask:
    plain = text.strip().lower()
    if plain in _WORDS:
        return _WORDS[plain]
    if found := _WRITTEN.fullmatch(plain) or _CANONICAL.fullmatch(plain):
        kind, *parts = found.groups()
        align: Align = "top_left" if kind.endswith("t") else "bottom_right"
        match kind, [parse_integer(part) for part in parts if part]:
            case "t" | "b", [left, right]:
                return Window(align, left, right)
            case "t" | "b", [left, right, sinks] if sinks >= 0:
                return Window(align, left, right, sinks)
            case "xt" | "xb", [width]:
                return Window(align, width // 2, width - 1 - width // 2) if width > 0 else Window(align)
            case "g", [y, x]:
                return Generic(align, y, x)
    raise InvalidRequest(
        f"invalid mask value: {shown(text)} (the forms are n, causal, t, b, t:l,r, b:l,r, t:l,r,n, b:l,r,n, "
        "xt:w, xb:w and g:y,x; prefix and chunked masks are objects)"
    )


def _from_object(fields: Mapping[str, Any]) -> Mask:
    kind = object_type("mask", fields, _FIELDS)
    align = fields.get("align")
    if align is not None and not (isinstance(align, str) and align in ("top_left", "bottom_right")):
        raise InvalidRequest(f'mask.align is {quoted(align)}, but must be "top_left" or "bottom_right"')
    match kind:
        case "causal":
            return Window(fields.get("align"))
        case "window":
            sinks = 0 if fields.get("sink_tokens") is None else _integer(fields, "sink_tokens", least=0)
            return Window(fields.get("align"), _side(fields, "left"), _side(fields, "right"), sinks)
        case "generic":
            return Generic("bottom_right", _integer(fields, "y"), _integer(fields, "x"))
        case "prefix":
            return Prefix(fields.get("align"), _prefix_length(fields))
        case _:
            return Chunked(fields.get("align"), _integer(fields, "size", least=1))


def _integer(fields: Mapping[str, Any], name: str, least: int | None = None) -> int:
    if name not in fields:
        raise InvalidRequest(f"mask.{name} is missing, but type {fields['type']} needs it as an integer")
    return as_integer(f"mask.{name}", fields[name], least)


def _side(fields: Mapping[str, Any], name: str) -> int:
    if name not in fields:
        raise InvalidRequest(
            f"mask.{name} is missing, but a window states both sides: -1 or null is unbounded"
        )
    return -1 if fields[name] is None else _integer(fields, name)


def _prefix_length(fields: Mapping[str, Any]) -> int | tuple[int, ...]:
    length = fields.get("length")
    if isinstance(length, list | tuple) or (isinstance(length, np.ndarray) and length.ndim == 1):
        if set(map(type, length)) == {int} and 0 <= min(length) <= max(length) <= FAR:
            return tuple(length)
        return tuple(as_integer(f"mask.length[{index}]", n, least=0) for index, n in enumerate(length))
    return _integer(fields, "length", least=0)


_parse = Parser("mask", _from_string, _from_object)


def parse_mask(spec: object) -> Mask:
    return NO_MASK if spec is None else _parse(spec)
