"""Writes tensors as strict JSON."""

import base64
import math
from collections.abc import Mapping

import numpy as np
import orjson

from attnd.wire.json_lists import list_count
from attnd.wire.json_reader import Form
from attnd.wire.tensors import Array, Shape, byte_size

_FIELD_BYTES = 256  # a name, a dtype, a shape and their punctuation


def write(tensors: Mapping[str, Array], form: Form) -> bytes:
    """One object with the given float tensors."""
    return b"{%b}" % b",".join(b'"%b":%b' % (name.encode(), _tensor(t, form)) for name, t in tensors.items())


def size_bound(shape: Shape, dtype: str, form: Form) -> int:
    """The most bytes that `write` takes for one tensor."""
    if form == "base64":
        return _FIELD_BYTES + byte_size(shape, dtype) * 4 // 3
    number = 25 if dtype == "float64" else 17  # the longest spelling, and a comma
    return _FIELD_BYTES + math.prod(shape) * number + (3 * list_count(shape) if form == "nested" else 0)


def _tensor(tensor: Array, form: Form) -> bytes:
    if form == "nested":
        return numbers(tensor)
    flat = tensor.reshape(-1)
    data = numbers(flat) if form == "flat" else b'"%b"' % base64.b64encode(flat.view(np.uint8).data)
    return b'{"dtype":"%b","shape":%b,"data":%b}' % (
        tensor.dtype.name.encode(),
        orjson.dumps(tensor.shape),
        data,
    )


def numbers(tensor: Array) -> bytes:
    if not tensor.ndim:  # which orjson refuses
        return numbers(tensor.reshape(1))[1:-1]
    if tensor.itemsize < 4:
        tensor = tensor.astype(np.float32)
    text = orjson.dumps(tensor, option=orjson.OPT_SERIALIZE_NUMPY)
    finite = np.isfinite(tensor)
    if finite.all():
        return text
    # orjson writes each non-finite number as null, in order.
    special = tensor[~finite]
    spellings = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)
    return text.replace(b"null", b"%b") % tuple(spellings[(special > 0) + 2 * (special < 0)])
