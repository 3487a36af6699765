"""The attention function that Transformers calls for each layer, and its registration."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

import attnd_kernels
from attnd.client import Client, InvalidRequest
from attnd.hf import coverage, packing, relative, sparse, traced
from attnd.hf.cache_layer import RemoteTensor
from attnd.hf.fitting import fit_documents, window
from attnd.hf.masks import MaskPattern, make_mask, read_mask
from attnd.hf.packing import Attend, Result
from attnd.hf.rules import MaskRule

NAME = "attnd"

# Arguments that some models pass to their attention function, and that attnd cannot compute.
_UNSUPPORTED = {
    "block_indices": "blocks of keys chosen for each row",
    "sinks": "a sink logit for each row",
    "head_mask": "a weight for each head",
}

clients: dict[str, Client | None] = {}  # keyed by `attn_implementation`


def register(client: Client | None = None, *, name: str = NAME) -> None:
    """Adds `attn_implementation="attnd"`, or replaces it. With no client, the kernels run in this process."""
    if not isinstance(client, Client | None):
        raise InvalidRequest(f"client is a {type(client).__name__}, but must be an attnd.Client or None")
    if not (isinstance(name, str) and name.isidentifier()):  # Transformers reads "a/b" as a hub's repository
        raise InvalidRequest(f"name is {name!r}, but must be made of letters, digits and underscores")
    if name not in clients and name in ("eager", *ALL_ATTENTION_FUNCTIONS):
        raise InvalidRequest(f"name is {name!r}, but must not be that of another attention implementation")
    if not clients:
        coverage.install(clients)
    clients[name] = client
    AttentionInterface.register(
        name, partial(forward, client.attention if client else attnd_kernels.attention)
    )
    AttentionMaskInterface.register(name, make_mask if client else traced.make_mask)


def forward(
    attend: Attend,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> Result:
    if dropout and module.training:
        raise InvalidRequest(f"dropout is {dropout}, but attnd computes inference only: call model.eval()")
    for name, meaning in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise InvalidRequest(
                f"{type(module).__name__} passes {name} ({meaning}), which attnd does not compute: "
                'use attn_implementation="eager"'
            )
    if not query.ndim == key.ndim == value.ndim == 4:
        raise InvalidRequest(f"{type(module).__name__} passes {query.ndim} axes, but must pass [b, h, s, d]")
    arguments = module, query, key, value, attention_mask, scaling, kwargs
    if torch.is_grad_enabled():
        inputs = query, key, value, attention_mask, kwargs.get("position_bias"), kwargs.get("s_aux")
        if with_grad := [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]:
            if module.training:
                raise _no_gradients()
            return _without_gradients(partial(_compute, attend, *arguments), *with_grad)  # type: ignore[no-any-return]
    if not torch.compiler.is_compiling():
        return _compute(attend, *arguments)
    if attend is attnd_kernels.attention and not isinstance(key, RemoteTensor):
        return _compute_traced(*arguments)
    return _compute_untraced(attend, *arguments)  # type: ignore[no-any-return]


class _Inference(torch.autograd.Function):
    """Lets a model in `eval()` run without `torch.no_grad()`. A backward pass raises, not gives zeros."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Result], *_: torch.Tensor) -> Result:
        out, probs = compute()
        return out.clone(), probs  # the model may change it in place, which a view would not allow

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise _no_gradients()


_without_gradients = torch.compiler.disable(_Inference.apply)


def _no_gradients() -> InvalidRequest:
    return InvalidRequest(
        "attnd computes no gradients: call model.eval() for inference, "
        "and train with another attn_implementation"
    )


def _compute(
    attend: Attend,
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    kwargs: dict[str, Any],
) -> Result:
    batch, sq, sk = q.shape[0] if k.shape[0] == 1 else k.shape[0], q.shape[2], k.shape[2]
    lists = _lists(kwargs, sk)
    if lists is not None and (shown := sparse.under_mask(lists, mask)) is not None:
        lists, pattern, bias = shown, MaskPattern(MaskRule(), 0, None, None), None
    elif mask is None:
        rule = _implied(module, kwargs)
        pattern, bias = MaskPattern(rule, 0 if rule.is_full else sk - sq, None, None), None
    else:
        pattern, bias = read_mask(mask, batch, sq, sk)
    position_bias = relative.recognise(module, kwargs.get("position_bias"), pattern.shift)
    options, dtype = _options(scale, bias, position_bias, lists, kwargs), _dtype(q)
    q = _conformed(q, dtype, batch)
    if isinstance(k, RemoteTensor) or isinstance(v, RemoteTensor):
        return RemoteTensor.layer_of(k, v).attend(q, pattern, options)
    k, v = _conformed(k, dtype, batch), _conformed(v, dtype, batch)
    takes_documents = not options.keys() & {"bias_values", "key_indices", "return_probs"}
    if takes_documents and (documents := fit_documents(pattern, sq, sk)):
        return packing.call_documents(attend, (q, k, v), *documents, options)
    fitted = relative.fit_beside(options.get("bias_values"), pattern, batch, sq, sk)
    return packing.call(attend, q, (k, v), fitted, options)


_compute_untraced = torch.compiler.disable(_compute)  # a graph break


def _compute_traced(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    kwargs: dict[str, Any],
) -> Result:
    """As `_compute` with the kernels in this process, but it reads no values, and so can be traced."""
    batch, sq, sk = q.shape[0] if k.shape[0] == 1 else k.shape[0], q.shape[2], k.shape[2]
    masking: dict[str, Any]
    if mask is None:
        masking, bias = {"mask": window("b", _implied(module, kwargs))}, None
    else:
        masking, bias = traced.read_mask(mask, sq, sk)
    options, dtype = _options(scale, bias, kwargs.get("position_bias"), _lists(kwargs, sk), kwargs), _dtype(q)
    q, k, v = (_conformed(part, dtype, batch).transpose(1, 2) for part in (q, k, v))
    result = attnd_kernels.attention(q, k, v, layout="bshd", **masking, **options)
    return (result[0], result[1].to(dtype)) if "return_probs" in options else (result, None)


def _lists(kwargs: dict[str, Any], sk: int) -> torch.Tensor | None:
    """The keys that a model such as DeepSeek-V3.2 has selected for each row."""
    return None if kwargs.get("indices") is None else sparse.as_lists(kwargs["indices"], sk)


def _options(
    scale: float | None,
    bias: torch.Tensor | None,
    position_bias: torch.Tensor | None,
    lists: torch.Tensor | None,
    kwargs: dict[str, Any],
) -> dict[str, Any]:
    """All but the mask. `bias` is what the model's mask adds to the scores."""
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    options = {
        "scale": None if scale is None else float(scale),
        "softcap": kwargs.get("softcap"),
        "sink_logits": kwargs.get("s_aux"),
        "bias_values": bias,
        "key_indices": lists,
        "return_probs": _wants_probs(kwargs) or None,
    }
    return {name: value for name, value in options.items() if value is not None}


def _dtype(q: torch.Tensor) -> torch.dtype:
    device = q.device.type
    narrows = torch.is_autocast_enabled(device) and q.dtype != torch.float64
    return torch.get_autocast_dtype(device) if narrows else q.dtype


def _conformed(tensor: torch.Tensor, dtype: torch.dtype, batch: int) -> torch.Tensor:
    tensor = tensor if tensor.dtype == dtype else tensor.to(dtype)
    return tensor if tensor.shape[0] == batch else tensor.expand(batch, -1, -1, -1)


def _implied(module: torch.nn.Module, kwargs: dict[str, Any]) -> MaskRule:
    """The rule when the model passes no mask: from `is_causal` and `sliding_window`, as for flash."""
    if (is_causal := kwargs.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", False)
    if not is_causal:
        return MaskRule()
    width = kwargs.get("sliding_window")
    return MaskRule(width - 1 if width else None, 0)


def _wants_probs(kwargs: dict[str, Any]) -> bool:
    """Many models do not pass `output_attentions` to their layers, and collect the outputs with hooks."""
    collector = getattr(output_capturing, "_active_collector", None)
    collected = (collector.get() if collector else None) or ()
    return bool(kwargs.get("output_attentions")) or any(name.endswith("attentions") for name in collected)
