"""`attention` as a PyTorch operator, for `torch.compile`, `torch.export` and `meta` tensors.

The operator's kernel is `eager.compute`. A plain call goes straight there, since torch's dispatcher takes
longer to reach a kernel in Python than the kernel takes to launch.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnd_kernels import eager
from attnd_kernels.eager import Lengths
from attnd_kernels.spec.biases import NO_BIAS
from attnd_kernels.spec.check import TENSOR_NAMES, check
from attnd_kernels.spec.errors import InvalidRequest, shown
from attnd_kernels.spec.forms import check_form, check_options
from attnd_kernels.spec.parsing import Spec
from attnd_kernels.spec.ranges import LENGTH_LIMIT
from attnd_kernels.spec.sparse import SPARSE_NAMES, BlockSize

_INT64 = 2**63
_FIRST_TENSORS = TENSOR_NAMES[: -len(SPARSE_NAMES)]  # those that the operator's schema starts with


def is_observed(q: object) -> bool:
    """Whether torch must see the call as an operator: it traces or intercepts it, or q has no data."""
    return (
        torch.compiler.is_compiling()
        or type(q) is not Tensor
        or q.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def compute(
    inputs: dict[str, Tensor],
    mask: Spec | None,
    bias: Spec | None,
    layout: str | None,
    v_layout: str | None,
    q_lens: Lengths | None,
    kv_lens: Lengths | None,
    scale: float | None,
    softcap: float | None,
    return_lse: bool,
    return_probs: bool,
    backend: str | None,
    block_size: BlockSize | None = None,
    v_from_k: int | None = None,
) -> list[Tensor]:
    """As `eager.compute`, through the operator. Dynamo traces this function."""
    eager.check_arguments(inputs, backend)
    mask_ints: list[int] = []
    bias_ints: list[int] = []
    q_list, q_tensor = _list_or_tensor(q_lens)
    kv_list, kv_tensor = _list_or_tensor(kv_lens)
    masks = [inputs[name] for name in ("mask_values", "block_mask") if name in inputs]
    has_integer_mask = any(tensor.dtype != torch.bool for tensor in masks)
    reads_on_host = (
        q_tensor is not None
        or kv_tensor is not None
        or has_integer_mask
        or inputs["q"].dtype == torch.float64
    )
    operator = torch.ops.attnd.attention_blocking if reads_on_host else torch.ops.attnd.attention
    results: list[Tensor] = operator.default(
        *[inputs.get(name) for name in _FIRST_TENSORS],
        _as_text("mask", mask, mask_ints),
        mask_ints,
        _as_text("bias", bias, bias_ints),
        bias_ints,
        layout,
        v_layout,
        q_list,
        q_tensor,
        kv_list,
        kv_tensor,
        scale,
        softcap,
        bool(return_lse),
        bool(return_probs),
        backend,
        *[inputs.get(name) for name in SPARSE_NAMES],
        _as_sides(block_size),
        None if v_from_k is None else _as_size("v_from_k", v_from_k),
    )
    return results


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    bias_values: Tensor | None,
    alibi_slopes: Tensor | None,
    mask_values: Tensor | None,
    sink_logits: Tensor | None,
    mask: str | None,
    mask_ints: Sequence[int],
    bias: str | None,
    bias_ints: Sequence[int],
    layout: str | None,
    v_layout: str | None,
    q_lens: Sequence[int] | None,
    q_lens_tensor: Tensor | None,
    kv_lens: Sequence[int] | None,
    kv_lens_tensor: Tensor | None,
    scale: float | None,
    softcap: float | None,
    return_lse: bool,
    return_probs: bool,
    backend: str | None,
    key_ranges: Tensor | None = None,
    block_mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    token_positions: Tensor | None = None,
    block_size: Sequence[int] | None = None,
    v_from_k: int | None = None,
) -> list[Tensor]:
    """Its signature is the operator's schema. A spec's integers fill the `%d`s in its text.

    A new argument goes last and has a default, so that exported programs go on loading.
    """
    sparse = key_ranges, block_mask, key_indices, token_positions
    return eager.compute(
        _by_name(q, k, v, bias_values, alibi_slopes, mask_values, sink_logits, *sparse),
        _filled(mask, mask_ints),
        _filled(bias, bias_ints),
        layout,
        v_layout,
        q_lens if q_lens_tensor is None else q_lens_tensor,
        kv_lens if kv_lens_tensor is None else kv_lens_tensor,
        scale,
        softcap,
        return_lse,
        return_probs,
        backend,
        block_size,
        v_from_k,
    )


def _fake(*arguments: Any) -> list[Tensor]:
    """Empty outputs. It checks what it can without fixing a symbolic size; the kernel checks the rest."""
    arguments += (None,) * (_ARGUMENTS - len(arguments))  # torch leaves off those that have their defaults
    mask, mask_ints, bias, bias_ints, layout, v_layout, *rest = arguments[len(_FIRST_TENSORS) :]
    q_lens, q_tensor, kv_lens, kv_tensor, scale, softcap, return_lse, return_probs, _, *added = rest
    *sparse, block_size, v_from_k = added
    inputs = _by_name(*arguments[: len(_FIRST_TENSORS)], *sparse)
    infos = eager.describe(inputs)
    numbers = *mask_ints, *bias_ints, *(q_lens or ()), *(kv_lens or ()), *(block_size or ()), v_from_k or 0
    sizes = (size for info in infos.values() for size in info.shape)
    if q_tensor is None and kv_tensor is None and all(type(n) is int for n in (*numbers, *sizes)):
        outputs = check(
            infos,
            mask=_filled(mask, mask_ints),
            bias=_filled(bias, bias_ints),
            layout=layout,
            v_layout=v_layout,
            q_lens=q_lens,
            kv_lens=kv_lens,
            scale=scale,
            softcap=softcap,
            return_lse=return_lse,
            return_probs=return_probs,
            block_size=block_size,
            v_from_k=v_from_k,
        ).outputs
    else:
        if v_from_k is None and "v" not in infos:
            raise InvalidRequest("v is missing, but q, k and v are all required")
        q, k, v = infos["q"], infos["k"], infos.get("v", infos["k"])
        dtypes, axes = (q.dtype, k.dtype, v.dtype), (len(q.shape), len(k.shape), len(v.shape))
        options = check_options(dtypes, axes, layout, v_layout, scale, softcap, return_lse, return_probs)
        batch, heads, rows, _ = options.qk_sizes((*q.shape, 1))
        keys, v_dim = options.qk_sizes((*k.shape, 1))[2], options.v_sizes((*v.shape, 1))[3]
        v_dim = v_dim if v_from_k is None else v_from_k
        if options.layout == "thd" and return_probs:
            batch, rows = (
                len(q_lens or ()) if q_tensor is None else q_tensor.shape[0],
                _longest(q_lens, q_tensor),
            )
            keys = rows if kv_lens is None and kv_tensor is None else _longest(kv_lens, kv_tensor)
        # These sizes may be symbolic too, so they go into a form that was checked with others.
        form = check_form(options, (1, 1, 1), (1, 1, 2), NO_BIAS)._replace(heads=heads, v_head_dim=v_dim)
        outputs = form.all_outputs(q.shape, batch, rows, keys)
    return [inputs["q"].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in outputs.values()]


_ARGUMENTS = len(inspect.signature(_attention).parameters)

torch.library.custom_op("attnd::attention", _attention, mutates_args=()).register_fake(_fake)
# The same, for calls whose host reads a tensor, and which a CUDA graph must therefore leave out.
torch.library.custom_op(
    "attnd::attention_blocking", _attention, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
).register_fake(_fake)


def _by_name(*tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(TENSOR_NAMES, tensors, strict=True) if tensor is not None}


def _list_or_tensor(lens: Lengths | None) -> tuple[list[int] | None, Tensor | None]:
    if lens is None or isinstance(lens, Sequence):
        return None if lens is None else list(lens), None
    return None, lens if isinstance(lens, Tensor) else torch.from_numpy(lens)


def _as_sides(block_size: Any) -> list[int] | None:
    if block_size is None:
        return None
    sides = block_size if isinstance(block_size, (list, tuple)) else (block_size, block_size)
    return [_as_size("block_size", side) for side in sides]


def _as_size(name: str, value: Any) -> Any:
    """An integer that fits the schema, and is valid only if `value` is."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise InvalidRequest(f"{name} is {shown(value)}, but must be an integer")
    return value if -_INT64 <= value < _INT64 else LENGTH_LIMIT if value > 0 else 0


def _longest(lens: Sequence[int] | None, tensor: Tensor | None) -> Any:
    return (
        reduce(torch.sym_max, lens or (), 0) if tensor is None else torch.library.get_ctx().new_dynamic_size()
    )


def _as_text(name: str, spec: Spec | None, ints: list[int]) -> str | None:
    """A spec as text. Its integers go to `ints`, where they may be symbolic and so cause no recompile."""
    if isinstance(spec, Tensor):
        raise InvalidRequest(f"invalid {name} value: a Tensor of values, which belongs in {name}_values")
    return spec if spec is None or isinstance(spec, str) else _as_json(name, spec, ints)


def _as_json(name: str, value: object, ints: list[int]) -> str:
    """Not every release of Dynamo can trace `A | B` on classes, so `isinstance` gets tuples."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, (int, torch.SymInt)):
        number: Any = value
        if not -_INT64 <= number < _INT64:
            return str(number)
        ints.append(number)
        return "%d"
    if isinstance(value, str) and value.isidentifier():  # as all valid words are, and it needs no escapes
        return f'"{value}"'
    if isinstance(value, Mapping):
        fields = [f"{_as_json(name, key, ints)}:{_as_json(name, item, ints)}" for key, item in value.items()]
        return "{" + ",".join(fields) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_as_json(name, item, ints) for item in value]) + "]"
    raise InvalidRequest(f"invalid {name} value: {shown(value)} is not a word, an integer or a list of them")


def _filled(text: str | None, ints: Sequence[int]) -> str | None:
    return text % tuple(ints) if text and ints else text
