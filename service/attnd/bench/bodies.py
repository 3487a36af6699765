"""Writes request bodies, and reads rows of `out` from responses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from attnd.bench.target import Part
from attnd.wire import safetensors
from attnd.wire.tensors import DTYPES, Array

JSON = "application/json"
LAYOUT = "bshd"  # every request has one sequence; the tensors here leave out that batch axis


def as_safetensors(tensors: Mapping[str, Array], **options: Any) -> tuple[Part, ...]:
    """A file with the options in its metadata. The tensors must be contiguous, and are not copied."""
    metadata = {
        name: value if isinstance(value, str) else orjson.dumps(value).decode()
        for name, value in {"layout": LAYOUT, **options}.items()
    }
    shapes = {name: ((1, *tensor.shape), tensor.dtype.name) for name, tensor in tensors.items()}
    header, entries = safetensors.write_header(shapes, metadata)
    return header, *(tensors[name].reshape(-1).view(np.uint8).data for name in entries)


def as_json(tensors: Mapping[str, Array], **options: Any) -> tuple[Part, ...]:
    lists = {name: tensor.astype(np.float32)[None] for name, tensor in tensors.items()}
    fields = {**lists, "dtype": tensors["q"].dtype.name, "layout": LAYOUT, **options}
    return (orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY),)


def read_rows(response: bytes, rows: Sequence[int]) -> tuple[int, Array]:
    """How many rows `out` has, and the given ones in float64: `[rows, heads, d]`."""
    if safetensors.recognises(response):
        entry = safetensors.read_header(response)[0]["out"]
        data = memoryview(response)[safetensors.data_offset(response) :][entry.start : entry.stop]
        (out,) = np.frombuffer(data, DTYPES[entry.dtype]).reshape(entry.shape)
    else:
        (out,) = orjson.loads(response)["out"]
    return len(out), np.array([out[row] for row in rows]).astype(np.float64)
