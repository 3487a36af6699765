"""The dtypes and shapes that may cross the wire."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnd.errors import invalid, too_large

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for name in (*FLOATS, *INTEGERS, "bool")
}

MAX_AXES = 32
MAX_EXTENT = 1 << 56  # elements; strides in bytes must fit 64 bits even when an axis is empty


def is_shape(value: object) -> bool:
    return (
        isinstance(value, list) and len(value) <= MAX_AXES and all(type(n) is int and n >= 0 for n in value)
    )


def check_extent(name: str, shape: Shape) -> None:
    if math.prod(n or 1 for n in shape) > MAX_EXTENT:
        raise too_large(f"{name} has shape {list(shape)}, but its axes may multiply to at most 2^56")


def byte_size(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * DTYPES[dtype].itemsize


def rounded(values: Array, dtype: str) -> Array | None:
    """`values` in a float dtype, or None if a finite number would become infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(DTYPES[dtype], copy=False)
        infinite = np.isinf(result)
    return None if infinite.any() and np.isfinite(values[infinite]).any() else result


def converted(name: str, values: Array, dtype: str) -> Array:
    """`values` in `dtype`, which must have the range for them."""
    if dtype in FLOATS:
        result = rounded(values, dtype)
        if result is not None:
            return result
        top = float(ml_dtypes.finfo(DTYPES[dtype]).max)  # type: ignore[no-untyped-call]
        raise invalid(f"{name} holds a number out of the range of {dtype}, which ends at {top:.5g}")
    result = values.astype(DTYPES[dtype], copy=False)
    if not np.array_equal(result, values):
        raise invalid(f"{name} holds a number out of the range of {dtype}: name a wider dtype")
    return result
