"""Checks a request's form: all of it that a new length, batch size or mask leaves the same.

A program uses few forms, so each is checked once. It takes two steps, because the options say which axes are
the heads and the head size.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

import numpy as np

from attnd_kernels.spec.biases import Bias
from attnd_kernels.spec.errors import InvalidRequest, quoted, shown
from attnd_kernels.spec.layouts import (
    MAX_HEAD_DIM,
    MAX_LATENT_DIM,
    Sizes,
    check_agreement,
    check_axes,
    check_head,
    resolve_layouts,
    sizes_getter,
)
from attnd_kernels.spec.parsing import as_integer
from attnd_kernels.spec.problem import FLOATS, Form

KEPT_FORMS = 1024

# Normal numbers only: a GPU flushes smaller ones to 0, which would turn a softcap off.
_FLOAT32_TINY, _FLOAT32_MAX = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


@dataclass(frozen=True, slots=True, eq=False)
class Options:
    """The part of a form that needs no sizes."""

    dtype: str
    layout: str
    v_layout: str
    qk_sizes: Callable[[tuple[int, ...]], tuple[int, ...]]  # as `layouts.sizes_getter`, like the next
    v_sizes: Callable[[tuple[int, ...]], tuple[int, ...]]
    scale: float | None
    softcap: float
    return_lse: bool
    return_probs: bool


@lru_cache(KEPT_FORMS, typed=True)  # typed, or the invalid `scale=True` would be taken for `scale=1`
def check_options(
    dtypes: tuple[str, str, str],
    axes: tuple[int, int, int],
    layout: object,
    v_layout: object,
    scale: object,
    softcap: object,
    return_lse: object,
    return_probs: object,
) -> Options:
    """`dtypes` and the numbers of `axes` are those of q, k and v."""
    if (dtype := dtypes[0]) not in FLOATS:
        raise InvalidRequest(f"q is {shown(dtype)}, but its dtype must be one of {', '.join(FLOATS)}")
    for name, its_dtype in zip("kv", dtypes[1:], strict=True):
        if its_dtype != dtype:
            raise InvalidRequest(f"{name} is {shown(its_dtype)}, but must have q's dtype, {dtype}")
    qk_order, v_order = resolve_layouts(layout, v_layout, axes[0])
    for name, count, order in zip("qkv", axes, (qk_order, qk_order, v_order), strict=True):
        check_axes(name, count, order)
    the_scale = None if scale is None else _number("scale", scale, dtype)
    if (cap := 0.0 if softcap is None else _number("softcap", softcap, dtype)) < 0:
        raise InvalidRequest(f"softcap is {cap}, but must not be negative")
    flags = _flag("return_lse", return_lse), _flag("return_probs", return_probs)
    return Options(
        dtype, qk_order, v_order, sizes_getter(qk_order), sizes_getter(v_order), the_scale, cap, *flags
    )


@lru_cache(KEPT_FORMS)
def check_form(
    options: Options, heads: tuple[int, int, int], dims: tuple[int, int, int], bias: Bias, v_from_k: int = 0
) -> Form:
    """`heads` and `dims` are the head counts and the head sizes of q, k and v."""
    dtype, layout, v_layout = options.dtype, options.layout, options.v_layout
    for name, count, dim, order in zip("qkv", heads, dims, (layout, layout, v_layout), strict=True):
        check_head(name, count, dim, order, MAX_LATENT_DIM if v_from_k else MAX_HEAD_DIM)
    check_agreement(*(Sizes(1, count, 1, dim) for count, dim in zip(heads, dims, strict=True)))
    if v_from_k:
        check_latent(v_from_k, dims[1], options.scale is not None)
    scale = 1 / math.sqrt(dims[0]) if options.scale is None else options.scale
    sizes = heads[0], heads[1], dims[0], dims[2]
    returns = options.return_lse, options.return_probs
    scores = scale, options.softcap, bias.kind, bias.relative
    return Form(dtype, layout, v_layout, *sizes, *scores, v_from_k, *returns)


def read_v_from_k(value: object) -> int:
    if (size := as_integer("v_from_k", value, least=1)) > MAX_HEAD_DIM:
        raise InvalidRequest(f"v_from_k is {shown(size)}, but must be at most {MAX_HEAD_DIM}")
    return size


def check_latent(v_from_k: int, head_dim: int, has_scale: bool) -> None:
    if v_from_k > head_dim:
        raise InvalidRequest(f"v_from_k is {v_from_k}, but must be at most the head size of k, {head_dim}")
    if v_from_k < head_dim and not has_scale:
        raise InvalidRequest(
            f"scale is missing, but is required where v_from_k, {v_from_k}, is below the head size: a model "
            f"with latent attention scales by its own head size and not by {head_dim}"
        )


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
