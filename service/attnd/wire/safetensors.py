"""The safetensors format: a length, a JSON header, then the tensors' bytes end to end.

Written by hand, and only for headers, so that tensors stay where they were received: the library copies.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

from attnd.errors import invalid, shown, too_large, unreadable
from attnd.wire.tensors import DTYPES, Shape, byte_size, check_extent, is_shape

MEDIA_TYPE = "application/x-safetensors"
PREFIX_BYTES = 8
MAX_HEADER_BYTES = 16 << 20
MAX_TENSORS = 1024  # in a file that is read whole

_CODES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float64": "F64",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in _CODES.items()}


class Entry(NamedTuple):
    shape: Shape
    dtype: str
    start: int  # bytes from the end of the header
    stop: int


def recognises(body: bytes | memoryview) -> bool:
    """Whether a body is safetensors. Bytes 4 to 7 of its length are zero, as in no JSON, even UTF-32."""
    return body[4:PREFIX_BYTES] == b"\0\0\0\0"


def data_offset(body: bytes | memoryview) -> int:
    """Where the header ends and the tensors begin."""
    length = int.from_bytes(body[:PREFIX_BYTES], "little")
    if length > len(body) - PREFIX_BYTES:
        raise unreadable(
            f"the safetensors header claims {length} bytes, but the body has {len(body)}: send all of it"
        )
    if length > MAX_HEADER_BYTES:
        raise too_large(f"the safetensors header has {length} bytes, but may have {MAX_HEADER_BYTES}")
    return PREFIX_BYTES + length


def read_header(body: bytes | memoryview) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors of a whole file, checked to cover its data exactly; and its metadata."""
    offset = data_offset(body)
    fields, metadata = parse_header(body[PREFIX_BYTES:offset])
    if len(fields) > MAX_TENSORS:
        raise too_large(
            f"the body holds {len(fields)} tensors, but may hold {MAX_TENSORS}: send them in parts"
        )
    entries = read_entries(fields)
    described, came = max((entry.stop for entry in entries.values()), default=0), len(body) - offset
    if described != came:
        raise unreadable(f"the safetensors header describes {described} bytes of data, but {came} came")
    return entries, metadata


def parse_header(text: bytes | memoryview) -> tuple[dict[str, Any], dict[str, str]]:
    """What a header says of each tensor, for `read_entries`; and its metadata."""
    try:
        header = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise unreadable(f"the safetensors header is not JSON: {error}") from None
    if not isinstance(header, dict):
        raise unreadable(f"the safetensors header is {shown(header)}, but must be a JSON object")

    metadata = header.pop("__metadata__", None)
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(text, str) for text in metadata.values()):
        raise unreadable("the safetensors __metadata__ must be an object whose values are all strings")
    return header, metadata


def read_entries(header: Mapping[str, Any]) -> dict[str, Entry]:
    """Parses the tensors' entries, and checks that their data is contiguous."""
    entries = {name: _entry(name, fields) for name, fields in header.items()}
    _check_coverage(entries)
    return entries


def write_header(
    tensors: Mapping[str, tuple[Shape, str]], metadata: dict[str, str] | None = None
) -> tuple[bytes, dict[str, Entry]]:
    """All that precedes the data of a file with these shapes and dtypes, and where each tensor goes."""
    entries, start = {}, 0
    # The format allows no gaps: widest first keeps every tensor aligned.
    for name, (shape, dtype) in sorted(tensors.items(), key=lambda item: -DTYPES[item[1][1]].itemsize):
        entries[name] = Entry(shape, dtype, start, start + byte_size(shape, dtype))
        start = entries[name].stop
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    for name, entry in entries.items():
        header[name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": entry[2:]}
    text = orjson.dumps(header)
    text += b" " * (-(PREFIX_BYTES + len(text)) % 16)
    return len(text).to_bytes(PREFIX_BYTES, "little") + text, entries


def _entry(name: str, fields: Any) -> Entry:
    if not (
        isinstance(fields, dict)
        and isinstance(code := fields.get("dtype"), str)
        and is_shape(fields.get("shape"))
        and is_shape(fields.get("data_offsets"))
        and len(fields["data_offsets"]) == 2
    ):
        raise unreadable(
            f"the safetensors entry {shown(name)} must have a dtype, a shape of whole numbers "
            "and two data_offsets"
        )
    if code not in _NAMES:
        raise invalid(f"{shown(name)} has dtype {shown(code)}, but must have one of {', '.join(_NAMES)}")
    entry = Entry(tuple(fields["shape"]), _NAMES[code], *fields["data_offsets"])
    if entry.stop - entry.start != byte_size(entry.shape, entry.dtype):
        raise unreadable(
            f"{shown(name)} has {entry.stop - entry.start} bytes, which is not the size of "
            f"{entry.dtype} in shape {list(entry.shape)}"
        )
    if entry.start == entry.stop:
        check_extent(shown(name), entry.shape)
    return entry


def _check_coverage(entries: dict[str, Entry]) -> None:
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1][2:]):
        if entry.start != end:
            raise unreadable(
                f"{shown(name)} starts at byte {entry.start} of the safetensors data, but must start at "
                f"{end}: tensors may neither overlap nor leave gaps"
            )
        end = entry.stop
