"""Checks and runs one in-process call. Its time on the host is much of a small call's whole time."""

from collections.abc import Mapping, Sequence
from functools import cache

import torch

from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.mask_tensors import normalise
from attnd_kernels.spec.check import check
from attnd_kernels.spec.errors import InvalidRequest, quoted
from attnd_kernels.spec.parsing import Spec
from attnd_kernels.spec.problem import TensorInfo
from attnd_kernels.spec.sparse import BlockSize

Lengths = Sequence[int] | torch.Tensor

_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def compute(
    inputs: dict[str, torch.Tensor],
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
) -> list[torch.Tensor]:
    """The outputs of `attention`. `inputs` has the tensors that came, and always q and k."""
    device = check_arguments(inputs, backend)
    problem = check(
        describe(inputs),
        mask=mask,
        bias=bias,
        layout=layout,
        v_layout=v_layout,
        q_lens=q_lens.tolist() if q_lens is not None and isinstance(q_lens, torch.Tensor) else q_lens,
        kv_lens=kv_lens.tolist() if kv_lens is not None and isinstance(kv_lens, torch.Tensor) else kv_lens,
        scale=scale,
        softcap=softcap,
        return_lse=return_lse,
        return_probs=return_probs,
        block_size=block_size,
        v_from_k=v_from_k,
    )
    if len(inputs) > 3 or v_from_k:
        normalise(problem, inputs)

    dispatcher = dispatcher_for(device)
    if moved := (its_device := dispatcher.device_for(problem)) != device:
        inputs = {name: tensor.to(its_device) for name, tensor in inputs.items()}
    job = dispatcher.prepare(problem, inputs, backend)
    if not dispatcher.is_compiled(job):
        job = dispatcher.compile(job)
    dispatcher.run([job])
    return [(tensor.to(device) if moved else tensor).contiguous() for tensor in job.outputs.values()]


def check_arguments(inputs: Mapping[str, object], backend: object) -> torch.device:
    """Checks what `check` cannot see, and returns the tensors' device. Dynamo traces this function."""
    if backend is not None and not isinstance(backend, str):
        raise InvalidRequest(f'backend is {quoted(backend)}, but must be a name, such as "portable" or "cpu"')
    device = None
    for name, tensor in inputs.items():
        if not isinstance(tensor, torch.Tensor):
            if tensor is None:
                raise InvalidRequest(f"{name} is missing, but q, k and v are all required")
            raise InvalidRequest(f"{name} is a {type(tensor).__name__}, but must be a torch tensor")
        if tensor.is_nested:
            raise InvalidRequest(
                f'{name} is a nested tensor, but must be dense: use layout "thd" with q_lens'
            )
        if tensor.layout != torch.strided:
            raise InvalidRequest(f"{name} is {tensor.layout}, but must be dense: use to_dense()")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise InvalidRequest(f"{name} is on {tensor.device}, but must be on {device} with q")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise InvalidRequest(
                f"{name} requires a gradient, which attnd does not compute: use torch.no_grad()"
            )
    assert device is not None
    return device


def describe(inputs: Mapping[str, torch.Tensor]) -> dict[str, TensorInfo]:
    return {name: TensorInfo(t.shape, _DTYPE_NAMES[t.dtype]) for name, t in inputs.items()}


@cache
def dispatcher_for(device: torch.device) -> Dispatcher:
    """The dispatcher that `attention` uses for tensors on this device."""
    if device.type not in ("cpu", "cuda"):
        raise InvalidRequest(f"q is on {device}, but must be on a CPU or an NVIDIA GPU")
    return Dispatcher(device)
