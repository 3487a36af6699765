"""Decodes a step of generation from memory of one like it.

Such steps differ only in their tensors' bytes and in `caches`, `layer` and `positions`. Any header or option
that is new, odd or wrong takes the long way, through `decode`, which words the refusals.
"""

from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import orjson

from attnd.api.contents import MASK, QUICK_MASK_BYTES, as_bool
from attnd.api.decode import Decoded, Step
from attnd.api.schemas import MAX_ID_LENGTH
from attnd.engine.arena import Arena, Block, Slot
from attnd.wire.safetensors import PREFIX_BYTES

_VARYING = {b"caches": "caches", b"layer": "layer", b"positions": "positions"}
_METADATA_FIRST = b'{"__metadata__":'
_ESCAPES = (b"%5B", b"["), (b"%5D", b"]"), (b"%22", b'"'), (b"%2C", b","), (b"+", b" ")

# Together these bound the memory at some tens of megabytes.
_MAX_STEPS = 512
_MAX_TEXT_BYTES = 32 << 10
_MAX_PROBLEM_BYTES = 64 << 10


class Sighting(NamedTuple):
    """A safetensors body that names caches."""

    key: tuple[Any, ...]  # all that it says but the fields below
    text: bytes  # its header
    data: int  # where they begin in the arena
    caches: list[str]
    layer: int
    positions: list[int] | None

    @property
    def names(self) -> dict[str, Any]:
        """Of its tensors."""
        return {name: entry for name, entry in orjson.loads(self.text).items() if name != "__metadata__"}


class Steps:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._known: dict[tuple[Any, ...], tuple[Step, Decoded, int]] = {}  # with the `data` that each had

    def sight(self, body: Block, query: bytes) -> Sighting | None:
        memory, start = self._arena.memory, body.offset + PREFIX_BYTES
        length = int.from_bytes(memory[body.offset : start], "little")
        size = body.size - PREFIX_BYTES - length
        if size < 0 or length + len(query) > _MAX_TEXT_BYTES:
            return None
        text = memory[start : start + length]
        if b"caches" not in text and b"caches" not in query:
            return None
        try:
            metadata, tensors = _metadata_apart(text)
            # `+` refuses a value that is not text, even if the query string overrides it.
            texts = {name: metadata.pop(name) + "" for name in _VARYING.values() if name in metadata}
            others = _split(query, texts) if query else ()
            caches = orjson.loads(texts["caches"])
            layer = orjson.loads(texts["layer"]) if "layer" in texts else 0
            positions = orjson.loads(texts["positions"]) if "positions" in texts else None
            if not _plain(caches, layer, positions) or (positions is None and "positions" in texts):
                return None
            # The safetensors library writes metadata in a new order each time.
            described = orjson.dumps(metadata, option=orjson.OPT_SORT_KEYS)
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        key = tensors, described, others, size, len(caches)
        return Sighting(key, text, start + length, caches, layer, positions)

    def recall(self, seen: Sighting) -> Decoded | None:
        if (known := self._known.get(seen.key)) is None:
            return None
        step, job, data = known
        shift = seen.data - data
        inputs = {
            name: Slot(offset + shift, size, shape, dtype)
            for name, (offset, size, shape, dtype) in job.inputs.items()
        }
        if MASK in inputs:
            as_bool(MASK, self._arena.array(inputs[MASK]))
        return Decoded(Step(step.problem, step.dtype, *seen[3:]), inputs, *job[2:])

    def remember(self, seen: Sighting, job: Decoded) -> None:
        """`job` is what `decode` made of it. It is not kept if the tensors' bytes had a part in that."""
        step, mask = job.problem, job.inputs.get(MASK)
        if (
            isinstance(step, Step)
            and len(step.problem) <= _MAX_PROBLEM_BYTES
            and seen.names.keys() == job.inputs.keys()  # no lengths came as tensors
            and not job.refs.keys() & job.inputs.keys()
            and (not mask or (seen.names[MASK]["dtype"] == "BOOL" and mask.size <= QUICK_MASK_BYTES))
        ):
            if len(self._known) >= _MAX_STEPS:
                del self._known[next(iter(self._known))]
            self._known[seen.key] = step, job, seen.data


def _metadata_apart(text: bytes) -> tuple[Any, bytes]:
    """A header's metadata, and text that stands for the rest. Writers put the metadata first."""
    if text.startswith(_METADATA_FIRST):
        end = text.find(b'"},') + 2
        rest = text[end:].rstrip(b" ")
        if b"\\" not in rest and b"__metadata__" not in rest:  # which could be a second one
            try:
                return orjson.loads(text[len(_METADATA_FIRST) : end]), rest
            except ValueError:  # that brace was inside a string
                pass
    header = orjson.loads(text)
    return header.pop("__metadata__", {}), orjson.dumps(header, option=orjson.OPT_SORT_KEYS)


def _split(query: bytes, texts: dict[str, Any]) -> tuple[bytes, ...]:
    """Moves the varying options to `texts`, and returns the others. `parse_qsl` would take too long."""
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
    texts.update(found)
    return tuple(others)


def _plain(caches: Any, layer: Any, positions: Any) -> bool:
    """Whether `decode` would take the three just as they are."""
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
