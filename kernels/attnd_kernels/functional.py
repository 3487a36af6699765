"""The in-process call."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.spec.check import check
from attnd_kernels.spec.errors import InvalidRequest, quoted
from attnd_kernels.spec.problem import TensorInfo

Spec = str | int | Mapping[str, Any]
Lengths = Sequence[int] | torch.Tensor


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    mask: Spec | None = None,
    bias: Spec | None = None,
    bias_values: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    mask_values: torch.Tensor | None = None,
    sink_logits: torch.Tensor | None = None,
    layout: str | None = None,
    v_layout: str | None = None,
    q_lens: Lengths | None = None,
    kv_lens: Lengths | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    return_probs: bool = False,
    backend: str | None = None,
) -> Any:
    """Computes attention on the device of `q`. Arguments mean what they do in `POST /v1/attention`.

    Returns `out`; or a tuple of `out`, then `lse` and `probs` as asked for. `backend` insists on
    "hopper", "portable" or "cpu". Raises `InvalidRequest` where the service would answer 422.
    """
    given = {
        "q": q,
        "k": k,
        "v": v,
        "bias_values": bias_values,
        "alibi_slopes": alibi_slopes,
        "mask_values": mask_values,
        "sink_logits": sink_logits,
    }
    inputs = {name: tensor for name, tensor in given.items() if tensor is not None}
    if q is None:  # the others' device is compared with its own
        raise InvalidRequest("q is missing, but q, k and v are all required")
    if not isinstance(backend, str | None):
        raise InvalidRequest(f'backend is {quoted(backend)}, but must be "hopper", "portable" or "cpu"')
    problem = check(
        {name: _describe(name, tensor, q) for name, tensor in inputs.items()},
        mask=mask,
        bias=bias,
        layout=layout,
        v_layout=v_layout,
        q_lens=q_lens.tolist() if isinstance(q_lens, torch.Tensor) else q_lens,
        kv_lens=kv_lens.tolist() if isinstance(kv_lens, torch.Tensor) else kv_lens,
        scale=scale,
        softcap=softcap,
        return_lse=return_lse,
        return_probs=return_probs,
    )
    if mask_values is not None:
        inputs["mask_values"] = as_bool(mask_values)

    dispatcher = dispatcher_for(q.device)
    device = dispatcher.device_for(problem)
    if device != q.device:
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    job = dispatcher.prepare(problem, inputs, backend)
    if not dispatcher.is_compiled(job):
        job = dispatcher.compile(job)
    dispatcher.run([job])
    results = tuple(tensor.to(q.device).contiguous() for tensor in job.outputs.values())
    return results if len(results) > 1 else results[0]


@cache
def dispatcher_for(device: torch.device) -> Dispatcher:
    """The dispatcher that `attention` uses for tensors on this device."""
    if device.type not in ("cpu", "cuda"):
        raise InvalidRequest(f"q is on {device}, but must be on a CPU or an NVIDIA GPU")
    return Dispatcher(device)


def _describe(name: str, tensor: object, q: torch.Tensor) -> TensorInfo:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidRequest(f"{name} is a {type(tensor).__name__}, but must be a torch tensor")
    if tensor.is_nested:
        raise InvalidRequest(f'{name} is a nested tensor, but must be dense: use layout "thd" with q_lens')
    if tensor.layout != torch.strided:
        raise InvalidRequest(f"{name} is {tensor.layout}, but must be dense: use to_dense()")
    if tensor.device != q.device:
        raise InvalidRequest(f"{name} is on {tensor.device}, but must be on {q.device} with q")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidRequest(f"{name} requires a gradient, which attnd does not compute: use torch.no_grad()")
    return TensorInfo(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def as_bool(mask_values: torch.Tensor) -> torch.Tensor:
    if mask_values.dtype == torch.bool:
        return mask_values
    visible = mask_values == 1
    if not bool((visible | (mask_values == 0)).all()):
        raise InvalidRequest("mask_values holds integers other than 0 and 1: use bias_values to weight keys")
    return visible
