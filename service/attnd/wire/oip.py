"""The Open Inference Protocol's inference request and response: a JSON header, then binary tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson
import simdjson

from attnd.errors import invalid, shown, unreadable
from attnd.wire import json_text, json_writer
from attnd.wire.json_reader import ListReader, lists_in
from attnd.wire.tensors import Array, Shape, byte_size, check_extent, is_shape

MODEL, VERSION = "attention", "1"
HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_NAME_LENGTH = 256  # of a request's id, and of a shared-memory region's name

DATATYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float64": "FP64",
    "bool": "BOOL",
    **{f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_SHARED = "shared_memory_region", "shared_memory_offset", "shared_memory_byte_size"
_MOST_ENTRIES = 16  # of inputs or outputs: more than there are names for


class Span(NamedTuple):
    """A byte range of a registered shared-memory region."""

    region: str
    offset: int
    size: int


class Input(NamedTuple):
    shape: Shape
    dtype: str
    place: Array | int | Span  # JSON values, an offset into the binary data, or a shared-memory span


Place = bool | Span  # of an output: True for binary, False for JSON, or a shared-memory span


@dataclass(slots=True)
class Request:
    id: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Input] = field(default_factory=dict)
    outputs: dict[str, Place] = field(default_factory=dict)  # only those that the request lists
    is_binary: bool = False  # the default for outputs that it does not list


class Output(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    place: Place


def read(header: bytes, binary_bytes: int, check_input: Callable[[str], None], model: str = MODEL) -> Request:
    """`binary_bytes` follow the header. `check_input` may refuse an input's name before it is read."""
    root, text = json_text.parse(header)
    naming = {"model_name": model, "model_version": VERSION}  # KServe repeats the path in the body
    fields = _fields(root, "the request", ("id", "parameters", "inputs", "outputs", *naming))
    for key, wanted in naming.items():
        if (found_name := _name(fields.get(key, wanted), key)) not in (wanted, ""):
            raise invalid(f'{key} is {shown(found_name)}, but must be "{wanted}", as in the path')
    request, reader, start = Request(), ListReader(), 0
    if "id" in fields:
        request.id = _name(fields["id"], "id")
    request.parameters = _parameters(fields, "the request")
    request.is_binary = _flag(request.parameters.pop("binary_data_output", False), "binary_data_output")
    reader.lists += lists_in(request.parameters) + len(fields.keys() & {"inputs", "outputs"})
    if "inputs" not in fields:
        raise invalid('inputs is missing, but must list tensors, each as {"name", "shape", "datatype", ...}')

    for name, entry in _entries(fields, "inputs", ("name", "shape", "datatype", "parameters", "data")):
        check_input(name)
        found = request.inputs[name] = _input(name, entry, reader, start)
        start += byte_size(found.shape, found.dtype) if type(found.place) is int else 0
    if start != binary_bytes:
        raise unreadable(
            f"the inputs' binary_data_size add up to {start}, but {binary_bytes} bytes follow the JSON, "
            f"whose length {HEADER_LENGTH} must give"
        )
    for name, entry in _entries(fields, "outputs", ("name", "parameters")):
        request.outputs[name] = _output(f"the output {shown(name)}", entry, request.is_binary)
    reader.require_flat(text)
    return request


def write_header(
    request_id: str | None, outputs: Sequence[Output], data: dict[str, Array], model: str = MODEL
) -> bytes:
    """`data` holds the outputs that go as JSON."""
    entries = []
    for name, shape, dtype, place in outputs:
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[dtype], "shape": shape}
        if isinstance(place, Span):
            span = place._replace(size=byte_size(shape, dtype))
            # Triton's C++ client fails on parameters that have no binary_data_size.
            entry["parameters"] = dict(zip(_SHARED, span, strict=True), binary_data_size=0)
        elif place:
            entry["parameters"] = {"binary_data_size": byte_size(shape, dtype)}
        else:
            entry["data"] = orjson.Fragment(json_writer.numbers(data[name].reshape(-1)))
        entries.append(entry)
    named = {} if request_id is None else {"id": request_id}
    return orjson.dumps({"model_name": model, "model_version": VERSION, **named, "outputs": entries})


def header_bound(outputs: Sequence[Output]) -> int:
    """The most bytes that `write_header` takes."""
    names = (1 + len(outputs)) * (6 * MAX_NAME_LENGTH + 512)
    return names + sum(json_writer.size_bound(o.shape, o.dtype, "flat") for o in outputs if not o.place)


def _input(name: str, entry: dict[str, Any], reader: ListReader, start: int) -> Input:
    datatype, axes = (json_text.plain(entry.get(key), name, 3) for key in ("datatype", "shape"))
    if not isinstance(datatype, str) or datatype not in _DTYPES:
        raise invalid(f"{name}.datatype is {shown(datatype)}, but must be one of {', '.join(_DTYPES)}")
    if not is_shape(axes):
        raise invalid(f"{name}.shape is {shown(axes)}, but must be a short list of integers from 0 up")
    shape, dtype = tuple(axes), _DTYPES[datatype]
    check_extent(name, shape)
    reader.lists += 1

    parameters = _parameters(entry, name, ("binary_data_size", *_SHARED))
    span, size = _span(name, parameters), byte_size(shape, dtype)
    if ("data" in entry) + ("binary_data_size" in parameters) + (span is not None) != 1:
        raise invalid(f"{name} must have just one of data, binary_data_size and shared_memory_region")
    if "data" in entry:
        if not isinstance(entry["data"], simdjson.Array):
            found = shown(json_text.plain(entry["data"], name, 3))
            raise invalid(f"{name}.data is {found}, but must be a list of {math.prod(shape)} values")
        return Input(shape, dtype, reader.values(name, entry["data"], shape, dtype, may_nest=True))
    key = "shared_memory_byte_size" if span else "binary_data_size"
    if _count(parameters[key], f"{name}.{key}") != size:
        raise invalid(
            f"{name}.{key} is {shown(parameters[key])}, but {datatype} in shape {axes} takes {size}"
        )
    return Input(shape, dtype, span or start)


def _output(where: str, entry: dict[str, Any], is_binary: bool) -> Place:
    parameters = _parameters(entry, where, ("binary_data", *_SHARED))
    span = _span(where, parameters)
    asked = _flag(parameters.get("binary_data", is_binary and not span), f"binary_data of {where}")
    if span and asked:
        raise invalid(f"{where} has both binary_data and shared_memory_region, but may have one")
    return span or asked


def _span(where: str, parameters: dict[str, Any]) -> Span | None:
    if parameters.keys().isdisjoint(_SHARED):
        return None
    region, offset, size = _SHARED
    return Span(
        _name(parameters.get(region), f"{region} of {where}"),
        _count(parameters.get(offset, 0), f"{offset} of {where}"),
        _count(parameters.get(size), f"{size} of {where}"),
    )


def _entries(fields: dict[str, Any], key: str, known: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
    listed = fields.get(key, ())
    if key in fields and not (isinstance(listed, simdjson.Array) and len(listed) <= _MOST_ENTRIES):
        raise invalid(f"{key} must be a list of at most {_MOST_ENTRIES} objects, one for each tensor")
    entries = {}
    for index, node in enumerate(listed):
        entry = _fields(node, f"{key}[{index}]", known)
        name = _name(entry.get("name"), f"{key}[{index}].name")
        if name in entries:
            raise invalid(f"{shown(name)} appears twice in {key}, but may appear once")
        entries[name] = entry
    return list(entries.items())


def _fields(node: Any, where: str, known: Sequence[str] | None) -> dict[str, Any]:
    """An object's members, without those that are null. `known` lists the allowed names."""
    if not isinstance(node, simdjson.Object):
        raise invalid(
            f"{where} must be an object" + (f" with the fields {', '.join(known)}" if known else "")
        )
    fields = {name: value for name, value in json_text.members(node, where).items() if value is not None}
    for name in fields:
        if known and name not in known:
            raise invalid(f"{shown(name)} in {where} is not a known name: the names are {', '.join(known)}")
    return fields


def _parameters(fields: dict[str, Any], where: str, known: Sequence[str] | None = None) -> dict[str, Any]:
    if "parameters" not in fields:
        return {}
    found = _fields(fields["parameters"], f"the parameters of {where}", known)
    return {name: json_text.plain(value, shown(name), 2) for name, value in found.items()}


def _name(value: Any, where: str) -> str:
    if not (isinstance(value, str) and len(value) <= MAX_NAME_LENGTH):
        found = shown(json_text.plain(value, where))
        raise invalid(f"{where} is {found}, but must be text of at most {MAX_NAME_LENGTH} characters")
    return value


def _count(value: Any, where: str) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise invalid(f"{where} is {shown(value)}, but must be a number of bytes, from 0 up")
    return value


def _flag(value: Any, where: str) -> bool:
    if not isinstance(value, bool):
        raise invalid(f"{where} is {shown(value)}, but must be true or false")
    return value
