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
from attnd.hf import coverage, packing
from attnd.hf.cache_layer import RemoteTensor
from attnd.hf.fitting import fit, fit_documents
from attnd.hf.masks import MaskPattern, make_mask, read_mask
from attnd.hf.packing import Attend, Result
from attnd.hf.rules import MaskRule

NAME = "attnd"

# Arguments that some models pass to their attention function, and that attnd cannot compute.
_UNSUPPORTED = {
    "indices": "keys chosen for each row",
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
    AttentionMaskInterface.register(name, make_mask)


@torch.compiler.disable  # type: ignore[untyped-decorator]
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
    compute = partial(_compute, attend, module, query, key, value, attention_mask, scaling, kwargs)
    inputs = query, key, value, attention_mask, kwargs.get("position_bias"), kwargs.get("s_aux")
    with_grad = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if not (with_grad and torch.is_grad_enabled()):
        return compute()
    if module.training:
        raise _no_gradients()
    return _Inference.apply(compute, *with_grad)  # type: ignore[no-any-return, no-untyped-call]


class _Inference(torch.autograd.Function):
    """Lets a model in `eval()` run without `torch.no_grad()`. A backward pass raises, not gives zeros."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Result], *_: torch.Tensor) -> Result:
        out, probs = compute()
        return out.clone(), probs  # the model may change it in place, which a view would not allow

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise _no_gradients()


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
    if not q.ndim == k.ndim == v.ndim == 4:
        raise InvalidRequest(f"{type(module).__name__} passes {q.ndim} axes, but must pass [b, h, s, d]")
    batch, sq, sk = q.shape[0] if k.shape[0] == 1 else k.shape[0], q.shape[2], k.shape[2]
    if mask is None:
        pattern, bias = _implied(module, sq, sk, kwargs), None
    else:
        pattern, bias = read_mask(mask, batch, sq, sk)
    if (position_bias := kwargs.get("position_bias")) is not None:
        bias = position_bias if bias is None else position_bias + bias
    options = {
        "scale": None if scale is None else float(scale),
        "softcap": kwargs.get("softcap"),
        "sink_logits": kwargs.get("s_aux"),
        "bias_values": bias,
        "return_probs": _wants_probs(kwargs),
    }
    options = {name: value for name, value in options.items() if value is not None and value is not False}

    dtype = q.dtype
    if torch.is_autocast_enabled(q.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(q.device.type)
    with torch.autocast(q.device.type, enabled=False):  # autocast would also narrow the CPU back end's sums
        q = q.to(dtype).expand(batch, -1, -1, -1)
        if isinstance(k, RemoteTensor) or isinstance(v, RemoteTensor):
            return RemoteTensor.layer_of(k, v).attend(q, pattern, options)
        k, v = (part.to(dtype).expand(batch, -1, -1, -1) for part in (k, v))
        if bias is None and "return_probs" not in options and (documents := fit_documents(pattern, sq, sk)):
            return packing.call_documents(attend, (q, k, v), *documents, options)
        return packing.call(attend, q, (k, v), fit(pattern, batch, sq, sk), options)


def _implied(module: torch.nn.Module, sq: int, sk: int, kwargs: dict[str, Any]) -> MaskPattern:
    """The pattern when the model passes no mask: from `is_causal` and `sliding_window`, as for flash."""
    if (is_causal := kwargs.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", False)
    if not is_causal:
        return MaskPattern(MaskRule(), 0, None, None)
    width = kwargs.get("sliding_window")
    return MaskPattern(MaskRule(width - 1 if width else None, 0), sk - sq, None, None)


def _wants_probs(kwargs: dict[str, Any]) -> bool:
    """Many models do not pass `output_attentions` to their layers, and collect the outputs with hooks."""
    collector = getattr(output_capturing, "_active_collector", None)
    collected = (collector.get() if collector else None) or ()
    return bool(kwargs.get("output_attentions")) or any(name.endswith("attentions") for name in collected)
