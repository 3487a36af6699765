"""The ids of resident tensors.

An id is the hex of: a SHA-256 of the tensor's description and bytes; that description; a CRC-32 of both.
So a request that names a resident tensor can be validated without asking the engine for its shape.
"""

import hashlib
import math
import re
import zlib

from attnd.wire.tensors import MAX_AXES, MAX_EXTENT, Shape

# A dtype's code is its index here, so add new ones at the end.
_DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
_HASH_BYTES, _CHECK_BYTES = 32, 4
_SPELLING = re.compile(r"(?:[0-9a-f]{2}){38,400}")


def identify(shape: Shape, dtype: str, data: bytes | memoryview) -> str:
    description = _description(shape, dtype)
    digest = hashlib.sha256(description)
    digest.update(data)
    return _checked(digest.digest() + description).hex()


def describe(tensor_id: str) -> tuple[Shape, str] | None:
    """The shape and dtype of the tensor with this id, or None if no tensor has it."""
    if not _SPELLING.fullmatch(tensor_id):
        return None
    raw = bytes.fromhex(tensor_id)
    code, axes, *digits = raw[_HASH_BYTES:-_CHECK_BYTES]
    shape, size, shift = [], 0, 0
    for digit in digits:
        size, shift = size | (digit & 0x7F) << shift, shift + 7
        if digit < 0x80:
            shape.append(size)
            size = shift = 0
    if raw != _checked(raw[:-_CHECK_BYTES]) or code >= len(_DTYPES) or not len(shape) == axes <= MAX_AXES:
        return None
    return None if math.prod(n or 1 for n in shape) > MAX_EXTENT else (tuple(shape), _DTYPES[code])


def _description(shape: Shape, dtype: str) -> bytes:
    """The dtype, the number of axes, and each size in LEB128."""
    text = bytearray((_DTYPES.index(dtype), len(shape)))
    for size in shape:
        while size >= 0x80:
            text.append(size & 0x7F | 0x80)
            size >>= 7
        text.append(size)
    return bytes(text)


def _checked(raw: bytes) -> bytes:
    return raw + zlib.crc32(raw).to_bytes(_CHECK_BYTES, "little")
