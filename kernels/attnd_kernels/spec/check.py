"""The one entry to every shape, dtype and option rule, for the service and the in-process call alike."""

import math
import sys
from collections.abc import Mapping
from numbers import Real

import numpy as np

from attnd_kernels.spec.errors import InvalidRequest, quoted, shown
from attnd_kernels.spec.extras import check_extras, resolve_bias
from attnd_kernels.spec.layouts import check_agreement, read_sizes, resolve_layouts
from attnd_kernels.spec.lengths import Lens, packed_lengths, padded_lengths
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.parsing import Spec
from attnd_kernels.spec.problem import FLOATS, Problem, TensorInfo

TENSOR_NAMES = ("q", "k", "v", "bias_values", "alibi_slopes", "mask_values", "sink_logits")

# Normal numbers only: a GPU flushes smaller ones to 0, which would turn a softcap off.
_FLOAT32_TINY, _FLOAT32_MAX = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def check(
    tensors: Mapping[str, TensorInfo],
    *,
    mask: Spec | None = None,
    bias: Spec | None = None,
    layout: str | None = None,
    v_layout: str | None = None,
    q_lens: Lens | None = None,
    kv_lens: Lens | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    return_probs: bool = False,
) -> Problem:
    """Says what a request asks for, or raises `InvalidRequest` or `TooLarge`. Options may be of any type."""
    dtype = _shared_dtype(tensors)
    layout, v_layout = resolve_layouts(layout, v_layout, len(tensors["q"].shape))
    q = read_sizes("q", tensors["q"], layout)
    k = read_sizes("k", tensors["k"], layout)
    v = read_sizes("v", tensors["v"], v_layout)
    check_agreement(q, k, v)

    packed = layout == "thd"
    batch, sq, sk, rows, keys = (packed_lengths if packed else padded_lengths)(q, k, q_lens, kv_lens)
    probs = (batch,) * (packed or "b" in layout) + (q.heads,) * ("h" in layout) + (rows, keys)
    the_mask, the_bias = parse_mask(mask), resolve_bias(bias, tensors)
    if len(tensors) > 3:
        check_extras(tensors, the_bias, probs, batch, q.heads)

    scale = 1 / math.sqrt(q.dim) if scale is None else _number("scale", scale, dtype)
    softcap = 0.0 if softcap is None else _number("softcap", softcap, dtype)
    if softcap < 0:
        raise InvalidRequest(f"softcap is {softcap}, but must not be negative")

    shape, d_axis = tensors["q"].shape, layout.index("d")
    before, after = shape[:d_axis], shape[d_axis + 1 :]
    wide = "float64" if dtype == "float64" else "float32"
    outputs = {"out": TensorInfo((*before, v.dim, *after), dtype)}
    if _flag("return_lse", return_lse):
        outputs["lse"] = TensorInfo((*before, *after), wide)
    if _flag("return_probs", return_probs):
        outputs["probs"] = TensorInfo(probs, wide)

    return Problem(
        dtype=dtype,
        layout=layout,
        v_layout=v_layout,
        batch=batch,
        heads=q.heads,
        kv_heads=k.heads,
        head_dim=q.dim,
        v_head_dim=v.dim,
        rows=rows,
        keys=keys,
        ranges=the_mask.ranges(sq, sk, batch),
        scale=scale,
        softcap=softcap,
        bias=the_bias.kind,
        relative=the_bias.relative,
        outputs=outputs,
    )


def _shared_dtype(tensors: Mapping[str, TensorInfo]) -> str:
    for name in tensors:
        if name not in TENSOR_NAMES:
            raise InvalidRequest(f"{quoted(name)} is not one of the tensors {', '.join(TENSOR_NAMES)}")
    for name in "qkv":
        if name not in tensors:
            raise InvalidRequest(f"{name} is missing, but q, k and v are all required")
    if (dtype := tensors["q"].dtype) not in FLOATS:
        raise InvalidRequest(f"q is {shown(dtype)}, but its dtype must be one of {', '.join(FLOATS)}")
    for name in "kv":
        if tensors[name].dtype != dtype:
            raise InvalidRequest(f"{name} is {shown(tensors[name].dtype)}, but must have q's dtype, {dtype}")
    return dtype


def _number(name: str, value: object, dtype: str) -> float:
    number = math.nan
    if isinstance(value, float | Real) and not isinstance(value, bool):
        too_large = isinstance(value, int) and abs(value) > sys.float_info.max
        number = math.inf if too_large else float(value)
    if not math.isfinite(number):
        raise InvalidRequest(f"{name} is {quoted(value)}, but must be a finite number")
    if number and dtype != "float64" and not _FLOAT32_TINY <= abs(number) <= _FLOAT32_MAX:
        raise InvalidRequest(
            f"{name} is {number}, but with {dtype} tensors it must fit float32: "
            f"0, or {_FLOAT32_TINY:.1e} to {_FLOAT32_MAX:.1e} in size"
        )
    return number


def _flag(name: str, value: object) -> bool:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise InvalidRequest(f"{name} is {quoted(value)}, but must be true or false")
    return bool(value)
