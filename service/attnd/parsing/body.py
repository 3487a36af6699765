"""Reads the tensors and options of a body, in JSON or safetensors, for any route."""

from collections.abc import Callable, Container
from typing import Any, Generic, NamedTuple

import numpy as np

from attnd.errors import invalid, ref_not_found, shown, too_large, unreadable
from attnd.ipc.arena import Arena, Block, TensorRef
from attnd.parsing import options
from attnd.parsing.options import M, RouteSchema
from attnd.parsing.schemas import MAX_ID_LENGTH
from attnd.wire import json_reader, json_text, safetensors, tensor_ids
from attnd.wire.json_reader import Form
from attnd.wire.tensors import FLOATS, INTEGERS, Array, converted, rounded
from attnd_kernels.spec.lengths import MAX_SEQUENCE_HEADS
from attnd_kernels.spec.problem import TensorInfo

MASK = "mask_values"
MASKS = (MASK, "block_mask")  # bool, or integers 0 and 1
INDICES = ("key_ranges", "key_indices", "token_positions")  # integers
_LENGTHS = ("q_lens", "kv_lens")
_SCORES = ("bias_values", "alibi_slopes", "sink_logits", "lse")  # never narrowed to the others' dtype
_LEADS = ("q", "out", "k", "v")  # the first to come has the request's dtype
_ALIGNMENT = 64

# The most that is parsed on the event loop: about a millisecond of work each.
INLINE_TEXT_BYTES = 128 << 10
INLINE_MASK_BYTES = 2 << 20
INLINE_HASH_BYTES = 512 << 10
INLINE_SEQUENCES = 1 << 14

PARSE_FACTOR = 17  # bytes of memory that parsing takes for each byte of JSON, at worst


class NeedsOffload(Exception):
    """Parsing the body would block the event loop. Nothing has been changed."""


class BodySource(NamedTuple):
    arena: Arena
    body: Block
    query: bytes
    take: Callable[[int], Block]  # allocates room for the tensors of a JSON body
    is_inline: bool  # on a worker's event loop, so it must raise NeedsOffload rather than take long


def room_needed(arena: Arena, body: Block) -> int:
    """The most bytes of the arena that the body's tensors can take besides the body itself."""
    if safetensors.recognises(arena.view(body)):
        return 0
    return room_for_json(body.size)


def json_of(arena: Arena, body: Block) -> Block:
    """The part of a body that is JSON: all of it, or a safetensors file's header."""
    if safetensors.recognises(arena.view(body)):
        return Block(body.offset, safetensors.data_offset(arena.view(body)))
    return body


def room_for_json(size: int) -> int:
    return 4 * size + _ALIGNMENT * json_text.MAX_MEMBERS  # at worst, the bytes "0," become a float64


class ParsedBody(Generic[M]):
    """Making one writes nothing. Check its `tensors` and its options, `checked`, then call `inputs`."""

    def __init__(self, source: BodySource, schema: RouteSchema[M]) -> None:
        self._source, self._schema = source, schema
        self._arrays: dict[str, Array] = {}  # from JSON, not yet in the arena
        self._in_arena: dict[str, TensorRef] = {}  # from safetensors, where they came
        self.forms: dict[str, Form] = {}
        overrides = options.from_text(options.query_pairs(source.query), schema) if source.query else {}
        self.given = self._read(overrides)
        self.checked = options.validate(self.given, schema)
        self.refs = self._read_refs()

        self.tensors = {
            name: TensorInfo(tensor.shape, tensor.dtype) for name, tensor in self._in_arena.items()
        }
        self._resident = {
            name: TensorInfo(*found) for name, ref in self.refs.items() if (found := tensor_ids.describe(ref))
        }
        unsent = [name for name in self.refs if name not in self._in_arena and name not in self._arrays]
        if any(name not in self._resident for name in unsent):
            # It lists all that may be missing. The engine knows which of them are.
            raise ref_not_found(list(dict.fromkeys(self.refs[name] for name in unsent)))
        self.tensors |= {name: self._resident[name] for name in unsent}
        for name in sorted(self._arrays, key=lambda name: name in _SCORES):  # last, as they follow q's dtype
            if self.forms[name] == "nested":
                self._arrays[name] = self._typed(name, self._arrays[name])
            self.tensors[name] = TensorInfo(self._arrays[name].shape, self._arrays[name].dtype.name)

    def require_dtype(self, name: str) -> None:
        """Refuses a `dtype` option that would be ignored."""
        dtype, tensor = self.given.get("dtype"), self.tensors.get(name)
        if tensor and dtype not in (None, tensor.dtype):
            raise invalid(f"dtype is {dtype}, but {name} came as {tensor.dtype}: dtype is for nested lists")

    def place(self, hashed: Container[str]) -> tuple[dict[str, TensorRef], dict[str, str]]:
        """Puts the tensors that were sent in the arena, with masks as bool. Also identifies `hashed`."""
        arena = self._source.arena
        sizes = {name: array.nbytes for name, array in self._arrays.items()}
        sizes |= {name: tensor.size for name, tensor in self._in_arena.items()}
        masks = [name for name in sizes if _is_mask(name, self.tensors[name].dtype)]
        if self._source.is_inline and (
            sum(sizes[name] for name in masks) > INLINE_MASK_BYTES
            or sum(size for name, size in sizes.items() if name in hashed) > INLINE_HASH_BYTES
        ):
            raise NeedsOffload

        placed = self._copy_arrays() if self._arrays else self._in_arena
        for name in masks:
            mask = placed[name]
            visible = as_bool(name, arena.array(mask))
            beside_integers = name in self._resident and self._resident[name].dtype in INTEGERS
            if mask.dtype != "bool" and not beside_integers:  # no larger, so it takes the integers' place
                placed[name] = TensorRef(mask.offset, visible.size, mask.shape, "bool")
                arena.array(placed[name])[...] = visible
        ids = {
            name: tensor_ids.identify(
                tensor.shape, tensor.dtype, arena.view(Block(tensor.offset, tensor.size))
            )
            for name, tensor in placed.items()
            if name in hashed
        }
        return placed, ids

    def inputs(self) -> dict[str, TensorRef]:
        """As `place`, where a tensor that came beside its ref must be the one that the ref names."""
        placed, ids = self.place(self.refs)
        for name, found in ids.items():
            if found != self.refs[name]:
                raise invalid(
                    f"refs.{name} is {shown(self.refs[name])}, but the {name} beside it has the id "
                    f"{shown(found)}: send the tensor that was uploaded, or drop the ref"
                )
        return placed

    def _read(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Finds the tensors, and returns the options."""
        is_binary = safetensors.recognises(self._source.arena.view(self._source.body))
        return (self._read_safetensors() if is_binary else self._read_json()) | overrides

    def _read_json(self) -> dict[str, Any]:
        source, schema = self._source, self._schema
        if source.is_inline and source.body.size > INLINE_TEXT_BYTES:
            raise NeedsOffload
        floats = _Names(lambda name: name not in MASKS + INDICES and schema.is_tensor(name))
        # An upload's names are free, so there any tensor may turn out to be a mask.
        flags = _Names(
            lambda name: schema.is_tensor(name) and (name in MASKS + INDICES or not schema.tensors)
        )
        document = json_reader.read(
            bytes(source.arena.view(source.body)),
            floats,
            flags,
            lambda name: options.check_name(name, schema),
            schema.example,
            INDICES,
        )
        self._arrays, self.forms = document.tensors, document.forms
        return document.options

    def _read_safetensors(self) -> dict[str, Any]:
        arena, body = self._source.arena, self._source.body
        data = safetensors.data_offset(arena.view(body))
        if self._source.is_inline and data > INLINE_TEXT_BYTES:
            raise NeedsOffload
        entries, metadata = safetensors.read_header(arena.view(body))
        metadata.pop("format", None)
        given = options.from_text(metadata.items(), self._schema)
        for name, (shape, dtype, start, stop) in entries.items():
            tensor = TensorRef(body.offset + data + start, stop - start, shape, dtype)
            if self._schema.is_tensor(name):
                self._in_arena[name] = tensor
            else:
                given[name] = self._lengths(name, arena.array(tensor), given)
        return given

    def _lengths(self, name: str, values: Array, others: Container[str], home: str = "metadata") -> Any:
        """Reads `q_lens` or `kv_lens` from a tensor. The `others` are the options that came in `home`."""
        options.check_name(name, self._schema)
        if name not in _LENGTHS:
            raise invalid(
                f"{name} came as a tensor, but is an option: put it in the {home} or the query string"
            )
        if name in others:
            raise invalid(f"{name} came both as a tensor and in the {home}, but may come once")
        if values.dtype.name not in INTEGERS or values.ndim != 1:
            found = f"{values.dtype.name} in shape {list(values.shape)}"
            raise invalid(f"{name} is {found}, but must be integers on one axis")
        if len(values) > MAX_SEQUENCE_HEADS:
            raise too_large(f"{name} lists {len(values)} lengths, but may list at most {MAX_SEQUENCE_HEADS}")
        if self._source.is_inline and len(values) > INLINE_SEQUENCES:
            raise NeedsOffload
        return values.tolist()

    def _read_refs(self) -> dict[str, str]:
        refs = {name: ref for name, ref in (self.given.get("refs") or {}).items() if ref is not None}
        for name, ref in refs.items():
            if name in self._schema.option_names:
                raise invalid(f"refs names {name}, but only tensors can be resident: send {name} itself")
            if not self._schema.is_tensor(name):
                raise options.unknown_name(name, self._schema.tensors or (), where=" in refs")
            if len(ref) > MAX_ID_LENGTH:
                raise invalid(
                    f"refs.{name} has {len(ref)} characters, but must be an id from POST /v1/tensors"
                )
        return refs

    def _typed(self, name: str, values: Array) -> Array:
        """A nested list's values, which were read as float64 or int64, in the dtype to compute with."""
        resident = self._resident[name].dtype if name in self._resident else None
        if name == MASK and values.dtype.kind == "f":
            return values  # `check` refuses it
        if name in INDICES and values.dtype.kind != "f":
            return converted(name, values, resident) if resident in INTEGERS else values
        if values.dtype.kind != "f":
            visible = as_bool(name, values)
            return visible.astype(resident) if resident in INTEGERS else visible
        dtype = self.given.get("dtype")
        if name not in _SCORES:
            return converted(name, values, dtype or (resident if resident in FLOATS else "float32"))
        if resident in FLOATS:  # the dtype that it was uploaded in, or its id would differ
            return converted(name, values, resident)
        lead = next((self.tensors[name].dtype for name in _LEADS if name in self.tensors), None)
        if dtype and not lead:
            return converted(name, values, dtype)
        # Scores are float32 for every narrower q; float64 is kept for the numbers past its range.
        narrow = None if lead == "float64" else rounded(values, "float32")
        return values if narrow is None else narrow

    def _copy_arrays(self) -> dict[str, TensorRef]:
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in self._arrays.values()]
        offset, placed = self._source.take(sum(sizes)).offset, {}
        for (name, array), size in zip(self._arrays.items(), sizes, strict=True):
            placed[name] = TensorRef(offset, array.nbytes, *self.tensors[name])
            self._source.arena.array(placed[name])[...] = array
            offset += size
        return placed


class _Names:
    def __init__(self, holds: Callable[[str], bool]) -> None:
        self._holds = holds

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._holds(name)


def _is_mask(name: str, dtype: str) -> bool:
    return dtype == "bool" or (name in MASKS and dtype in INTEGERS)


def as_bool(name: str, mask: Array) -> Array:
    numbers = mask.view(np.uint8) if mask.dtype == np.bool_ else mask  # a bool's byte may be anything
    if numbers.size and (numbers.min() < 0 or numbers.max() > 1):
        called = name if name in MASKS else shown(name)
        raise invalid(f"{called} holds integers other than 0 and 1: use bias_values to weight keys")
    return mask.astype(np.bool_, copy=False)


def parse_fields(body: bytes, overrides: dict[str, Any], schema: RouteSchema[M]) -> M:
    """For a route that takes no tensors. `overrides` come from the query string."""
    if safetensors.recognises(body):
        raise unreadable(f"the body is safetensors, but this route takes JSON: send {schema.example}")
    if not body.strip():
        if not overrides and any(field.is_required() for field in schema.model.model_fields.values()):
            raise unreadable(f"the body is empty, but must be JSON: send {schema.example}")
        body = b"{}"
    document = json_reader.read(body, (), (), lambda name: options.check_name(name, schema), schema.example)
    return options.validate(document.options | overrides, schema)


def parse_fields_offloaded(_: Arena, body: bytes, overrides: dict[str, Any], schema: RouteSchema[M]) -> M:
    return parse_fields(body, overrides, schema)
