"""JSON as people and their libraries write it, brought to the one fast parser."""

import json
from typing import Any

import simdjson

from attnd.errors import ServiceError, invalid, shown, too_large, unreadable

MAX_DEPTH = 32
MAX_MEMBERS = 64  # of one object: each look-up is a linear search


def parse(body: bytes) -> tuple[Any, bytes]:
    """The lazy document, and the strict UTF-8 text that it was parsed from."""
    text = _utf8(body)
    for respell in (bytes, _quote_non_finite, _rewrite):
        strict = respell(text)
        try:
            return simdjson.Parser().parse(strict), strict
        except (ValueError, RuntimeError) as error:
            if str(error).startswith("DEPTH_ERROR"):
                raise too_deep() from None
    raise unreadable("the body is JSON with a broken string: escapes must spell whole Unicode characters")


def members(node: simdjson.Object, where: str) -> dict[str, Any]:
    """An object's members, still lazy. A repeated name is refused, since one value would be ignored."""
    found: dict[str, Any] = {}
    for name in node:
        if name in found:
            raise invalid(f"{shown(name)} appears twice in {where}, but may appear once")
        if "\0" in name:  # the look-up would stop there, and find another member or none
            raise invalid(f"{shown(name)} in {where} is not a known name: it holds a NUL character")
        if len(found) == MAX_MEMBERS:
            raise invalid(f"{where} has {len(node)} members, far more than there are names for")
        found[name] = node.get(name)
    return found


def plain(node: Any, name: str, depth: int = 1) -> Any:
    """A lazy value, found `depth` levels down, as Python objects. To JSON, 3.0 is the integer 3."""
    if isinstance(node, float) and node.is_integer():
        return int(node)
    if not isinstance(node, simdjson.Array | simdjson.Object):
        return node
    if depth >= MAX_DEPTH:
        raise too_deep()
    if isinstance(node, simdjson.Array):
        return [plain(item, name, depth + 1) for item in node]
    return {key: plain(item, name, depth + 1) for key, item in members(node, name).items()}


def too_deep() -> ServiceError:
    return too_large(f"the JSON nests more than {MAX_DEPTH} levels deep, but a tensor needs only four")


def _utf8(body: bytes) -> bytes:
    encoding = json.detect_encoding(body)
    if encoding == "utf-8":
        return body
    try:
        return body.decode(encoding).encode()
    except UnicodeError as error:
        raise unreadable(f"the body starts as {encoding} text, but has {error.args[-1]}") from None


def _quote_non_finite(text: bytes) -> bytes:
    """Turns the bare `Infinity`, `-Infinity` and `NaN` that Python writes into strings."""
    # With escaped quotes spelled another way, every second piece lies outside the strings.
    pieces = text.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022").split(b'"')
    pieces[::2] = [
        piece.replace(b"Infinity", b'"Infinity"').replace(b'-"Inf', b'"-Inf').replace(b"NaN", b'"NaN"')
        for piece in pieces[::2]
    ]
    return b'"'.join(pieces)


def _rewrite(text: bytes) -> bytes:
    """The slow last resort: it reads integers past 64 bits, and can say where a syntax error is."""
    try:
        document = json.loads(
            text.decode(),
            parse_constant=str,
            parse_int=lambda digits: int(digits) if len(digits) < 19 else float(digits),
            object_pairs_hook=without_repeats,
        )
    except RecursionError:
        raise too_deep() from None
    except UnicodeDecodeError as error:
        raise unreadable(
            f"the body is neither safetensors nor JSON: byte {error.start} is not valid UTF-8; "
            "send a safetensors file as it is (with curl, --data-binary), not compressed or in a form"
        ) from None
    except json.JSONDecodeError as error:
        raise unreadable(
            f"the body is neither safetensors nor JSON: {_cause(error)} "
            f"at line {error.lineno}, column {error.colno}"
        ) from None
    if not isinstance(document, dict):
        return b"[]"
    parts = []
    for name, value in document.items():
        try:
            parts.append(f"{json.dumps(name)}:{json.dumps(value, allow_nan=False)}")
        except RecursionError:
            raise too_deep() from None
        except ValueError:
            raise invalid(
                f"{shown(name)} holds a number out of the range of float64, which ends at 1.7977e+308"
            ) from None
    return f"{{{','.join(parts)}}}".encode()


def _cause(error: json.JSONDecodeError) -> str:
    """Names the usual slips, for which the parser says only what it expected."""
    ahead = error.doc[error.pos : error.pos + 8]
    if not ahead:
        return "it ends early"
    if ahead.startswith(("//", "/*", "#")):
        return "it has a comment"
    if ahead.startswith("```"):
        return "it has a Markdown fence"
    if ahead.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
        return "it has a trailing comma"
    if ahead.startswith(("inf", "-inf", "nan", "True", "False", "None")):
        return "it has Python's spelling of Infinity, NaN, true, false or null"
    return error.msg.removesuffix(" at").lower()


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise invalid(f"{shown(name)} appears twice in one object, but may appear once")
        found[name] = value
    return found
