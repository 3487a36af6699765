"""Parses JSON with simdjson, first normalising what it refuses: other encodings, NaN, huge integers."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

import simdjson

from attnd.errors import ServiceError, invalid, shown, too_large, unreadable
from attnd.wire import foreign

MAX_DEPTH = 32
MAX_MEMBERS = 64  # of one object: simdjson finds a member by linear search
# Limits on an option's value, which becomes Python objects. The longest has an item for each sequence.
MAX_ITEMS, MAX_CONTAINERS = 1 << 22, 1 << 16

_MAX_DIAGNOSED = 1 << 21  # brackets and quotes: with more, locating a syntax error would take too much memory
_RUN_BYTES = 1 << 20
_BREAK = re.compile(rb'[,"]')
_LONG_INTEGER = re.compile(rb"(?<![0-9.eE+-])(?:-[0-9]{19,}+|[0-9]{20,}+)(?![.eE])")
_NUMBER_FAILURES = ("NUMBER_ERROR", "BIGINT_ERROR")


def parse(body: bytes) -> tuple[Any, bytes]:
    """The lazy document, and the strict UTF-8 text that it was parsed from."""
    original = text = _utf8(body)
    failure = ""
    for respell in (bytes, _quote_non_finite, _widen_integers):
        if respell is _widen_integers and not failure.startswith(_NUMBER_FAILURES):
            break
        before, text = text, respell(text)
        if failure and text == before:
            continue
        try:
            return simdjson.Parser().parse(text), text
        except (ValueError, RuntimeError) as error:
            failure = str(error)
            if failure.startswith("DEPTH_ERROR"):
                raise too_deep() from None
    raise _diagnosis(original, failure)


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
    """Converts a lazy value at nesting level `depth` to Python objects. In JSON, 3.0 equals 3."""
    if isinstance(node, simdjson.Array | simdjson.Object):
        text: Any = node.mini
        if text.count(b",") > MAX_ITEMS + MAX_MEMBERS:
            raise too_large(f"{name} has over {MAX_ITEMS} items, which is the most for all but a tensor")
        if text.count(b"[") + text.count(b"{") > MAX_CONTAINERS:
            raise too_large(f"{name} holds over {MAX_CONTAINERS} lists and objects, as only a tensor may")
    return _plain(node, name, depth)


def _plain(node: Any, name: str, depth: int) -> Any:
    if isinstance(node, float) and node.is_integer():
        return int(node)
    if not isinstance(node, simdjson.Array | simdjson.Object):
        return node
    if depth >= MAX_DEPTH:
        raise too_deep()
    if isinstance(node, simdjson.Array):
        return [item if type(item) is int else _plain(item, name, depth + 1) for item in node]
    return {key: _plain(item, name, depth + 1) for key, item in members(node, name).items()}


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

    def respell(piece: bytes) -> bytes:
        return piece.replace(b"Infinity", b'"Infinity"').replace(b'-"Inf', b'"-Inf').replace(b"NaN", b'"NaN"')

    return _outside_strings(text, respell) if b"Infinity" in text or b"NaN" in text else text


def _widen_integers(text: bytes) -> bytes:
    """The parser reads an integer past 64 bits only as a float. JavaScript writes 1e20 as one."""
    return _outside_strings(text, lambda piece: _LONG_INTEGER.sub(rb"\g<0>.0", piece))


def _outside_strings(text: bytes, respell: Callable[[bytes], bytes]) -> bytes:
    # Once escaped quotes are respelled, splitting at quotes puts every second piece outside the strings.
    text = text.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022")
    runs, start, first = [], 0, 0
    while start < len(text):  # in bounded runs, since each piece is a Python object
        stop = found.end() if (found := _BREAK.search(text, start + _RUN_BYTES)) else len(text)
        pieces = text[start:stop].split(b'"')
        if outside := pieces[first::2]:  # one call for all, joined by NUL, which valid JSON never has
            pieces[first::2] = respell(b"\0".join(outside)).split(b"\0", len(outside) - 1)
        runs.append(b'"'.join(pieces))
        start, first = stop, (first + len(pieces) - 1) % 2
    return b"".join(runs)


def _diagnosis(text: bytes, failure: str) -> ServiceError:
    """Locates a syntax error, which simdjson does not, by parsing again with `json` and no numbers kept."""
    if kind := foreign.kind_of(text):
        return unreadable(f"the body is {kind}, but must be JSON or safetensors (with curl, --data-binary)")
    if sum(map(text.count, (b"[", b"{", b'"'))) > _MAX_DIAGNOSED:
        return unreadable("the body is neither safetensors nor JSON: it is cut short or has a syntax error")
    number: Callable[[str], float] = _infinite_or_zero if failure.startswith(_NUMBER_FAILURES) else len
    try:
        document = json.loads(text.decode(), parse_constant=len, parse_int=number, parse_float=number)
    except RecursionError:
        return too_deep()
    except UnicodeDecodeError as error:
        return unreadable(
            f"the body is neither safetensors nor JSON: byte {error.start} is not valid UTF-8; "
            "send a safetensors file as it is (with curl, --data-binary), not compressed or in a form"
        )
    except json.JSONDecodeError as error:
        return unreadable(
            f"the body is neither safetensors nor JSON: {_cause(error)} "
            f"at line {error.lineno}, column {error.colno}"
        )
    if number is len:
        return unreadable(
            "the body is JSON with a broken string: escapes must spell whole Unicode characters"
        )
    where = "the body"
    for name, value in document.items() if isinstance(document, dict) else ():
        try:
            json.dumps(value, allow_nan=False)
        except RecursionError:
            return too_deep()
        except ValueError:
            where = shown(name)
            break
    return invalid(f"{where} holds a number out of the range of float64, which ends at 1.7977e+308")


def _infinite_or_zero(digits: str) -> float:
    return math.inf if math.isinf(float(digits)) else 0


def _cause(error: json.JSONDecodeError) -> str:
    """Names the common mistakes, for which the parser says only what it expected."""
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
