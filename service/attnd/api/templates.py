"""A worker's one cache of repeated requests: from a body's header to its checked template.

A full parse takes about 256 µs, and a lookup here 10. Decode steps differ only in their tensors' bytes and in
`caches`, `layer` and `positions`, so the key leaves those out. Any header that is new, odd or wrong is a
miss, and goes to `attnd.parsing`, which words the errors.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import orjson

from attnd.ipc.arena import Arena, Block
from attnd.ipc.messages import MAX_TEMPLATE_BYTES
from attnd.parsing.body import INLINE_MASK_BYTES, MASKS, as_bool
from attnd.parsing.requests import ParsedRequest, RequestTemplate
from attnd.parsing.schemas import MAX_ID_LENGTH
from attnd.wire.safetensors import PREFIX_BYTES

_VARYING = {b"caches": "caches", b"layer": "layer", b"positions": "positions"}
_METADATA_FIRST = b'{"__metadata__":'
_ESCAPES = (b"%5B", b"["), (b"%5D", b"]"), (b"%22", b'"'), (b"%2C", b","), (b"+", b" ")

# With MAX_TEMPLATE_BYTES, these bound the cache at some tens of megabytes.
_MAX_TEMPLATES = 512
_MAX_TEXT_BYTES = 32 << 10


class HeaderKey(NamedTuple):
    key: Hashable  # all that the header and the query string say, but for the last three fields
    header: bytes  # the JSON that lists the body's tensors
    base: int  # where those start in the arena
    caches: list[str] | None
    layer: int
    positions: list[int] | None


class TemplateCache:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._templates: dict[Hashable, RequestTemplate] = {}  # the oldest first

    def key_of_step(self, body: Block, query: bytes) -> HeaderKey | None:
        """None unless the body is safetensors that names caches."""
        memory, start = self._arena.memory, body.offset + PREFIX_BYTES
        length = int.from_bytes(memory[body.offset : start], "little")
        size = body.size - PREFIX_BYTES - length
        if size < 0 or length + len(query) > _MAX_TEXT_BYTES:
            return None
        header = memory[start : start + length]
        if b"caches" not in header and b"caches" not in query:
            return None
        try:
            metadata, tensors = _split_header(header)
            # `+` refuses a value that is not text, even if the query string overrides it.
            varying = {name: metadata.pop(name) + "" for name in _VARYING.values() if name in metadata}
            others = _split_query(query, varying) if query else ()
            caches = orjson.loads(varying["caches"])
            layer = orjson.loads(varying["layer"]) if "layer" in varying else 0
            positions = orjson.loads(varying["positions"]) if "positions" in varying else None
            if not _are_valid(caches, layer, positions) or (positions is None and "positions" in varying):
                return None
            # The safetensors library writes metadata in a new order each time.
            fixed = orjson.dumps(metadata, option=orjson.OPT_SORT_KEYS)
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        key = tensors, fixed, others, size, len(caches)
        return HeaderKey(key, header, start + length, caches, layer, positions)

    def key_of_whole(self, body: Block, query: bytes) -> HeaderKey | None:
        """For a /v2 body whose tensors are all in shared memory, which tends to come again byte for byte."""
        if body.size + len(query) > _MAX_TEXT_BYTES:
            return None
        return HeaderKey((bytes(self._arena.view(body)), query), b"{}", 0, None, 0, None)

    def get(self, found: HeaderKey) -> ParsedRequest | None:
        if (template := self._templates.get(found.key)) is None:
            return None
        request = ParsedRequest(template, found.base, found.caches, found.layer, found.positions)
        for name in MASKS:
            if name in template.inputs:  # the one check that reads a tensor's bytes
                as_bool(name, self._arena.array(request.inputs[name]))
        return request

    def put(self, found: HeaderKey, request: ParsedRequest) -> None:
        """Keeps the request's template, unless the bytes of its tensors had a part in making it."""
        template, entries = request.template, orjson.loads(found.header)
        masks = {name: template.inputs[name].size for name in MASKS if name in template.inputs}
        if (
            len(template.for_engine) <= MAX_TEMPLATE_BYTES
            and (request.caches, request.base) == (found.caches, found.base if template.inputs else 0)
            and entries.keys() - {"__metadata__"} == template.inputs.keys()  # no lengths came as tensors
            and not template.refs.keys() & template.inputs.keys()  # no tensor was hashed
            and all(entries[name]["dtype"] == "BOOL" for name in masks)
            and sum(masks.values()) <= INLINE_MASK_BYTES
        ):
            if len(self._templates) >= _MAX_TEMPLATES:
                del self._templates[next(iter(self._templates))]
            self._templates[found.key] = template


def _split_header(text: bytes) -> tuple[Any, bytes]:
    """A header's metadata, and bytes that stand for the rest. Most writers put the metadata first."""
    if text.startswith(_METADATA_FIRST):
        end = text.find(b'"},') + 2
        rest = text[end:].rstrip(b" ")
        if b"\\" not in rest and b"__metadata__" not in rest:  # either could hide a second `__metadata__`
            try:
                return orjson.loads(text[len(_METADATA_FIRST) : end]), rest
            except ValueError:  # that brace was inside a string
                pass
    header = orjson.loads(text)
    return header.pop("__metadata__", {}), orjson.dumps(header, option=orjson.OPT_SORT_KEYS)


def _split_query(query: bytes, varying: dict[str, Any]) -> tuple[bytes, ...]:
    """Moves the varying options to `varying`, and returns the others. `parse_qsl` would take too long."""
    for escape, character in _ESCAPES:
        query = query.replace(escape, character)
    others, found = [], {}
    for pair in query.split(b"&"):
        name, _, value = pair.partition(b"=")
        if b"%" in name or _VARYING.get(name) in found:
            raise ValueError("a name is escaped or repeated")
        if name in _VARYING:
            found[_VARYING[name]] = unquote_to_bytes(value) if b"%" in value else value
        else:
            others.append(pair)
    varying.update(found)
    return tuple(others)


def _are_valid(caches: Any, layer: Any, positions: Any) -> bool:
    """Whether a full parse would accept the three just as they are."""
    if type(caches) is not list or type(layer) is not int or layer < 0:
        return False
    for cache_id in caches:  # for one cache, loops are quicker than `all` or `map`
        if type(cache_id) is not str or len(cache_id) > MAX_ID_LENGTH:
            return False
    if positions is not None:
        if type(positions) is not list or len(positions) != len(caches):
            return False
        for position in positions:
            if type(position) is not int or position < 0:
                return False
    return len(caches) == 1 or 0 < len(set(caches)) == len(caches)
