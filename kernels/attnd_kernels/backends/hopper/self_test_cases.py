"""Holds a few of `hopper`'s variants to the reference, for the child process of `self_test.py`."""

import faulthandler
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from attnd_kernels import reference
from attnd_kernels.backends.base import Backend, Job
from attnd_kernels.mask_tensors import normalise
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo

RUN_SECONDS = 30  # after which the kernels count as hung

Request = dict[str, Any]  # the arguments of `attention`


def requests(device: torch.device, heads: int = 48) -> list[Request]:
    """Between them they use every pipeline. The heads give each SM several work tiles in turn."""
    generator = torch.Generator().manual_seed(0)

    def normal(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def qkv(dtype: torch.dtype, rows: int, keys: int, size: int) -> Request:
        k, v = normal(dtype, 2, 2, heads // 4, keys, size)
        return {"q": normal(dtype, 2, heads, rows, size), "k": k, "v": v}

    visible = torch.arange(650, device=device) // 150 % 3 != 1
    starts = torch.arange(530, dtype=torch.int32, device=device)[:, None]
    ranges, positions = torch.stack([starts // 2, starts + 200], 2), 120 + starts[:, 0] // 3
    blocks = normal(torch.float32, heads, 9, 11) > 0  # so small that programs share an SM
    return [
        qkv(torch.bfloat16, 530, 650, 128) | {"mask": "b"},
        qkv(torch.float16, 530, 650, 64)
        | {"bias_values": normal(torch.float32, 530, 650), "mask_values": visible},
        qkv(torch.bfloat16, 20, 3000, 128) | {"mask": "b", "bias": "alibi"},  # split-KV
        qkv(torch.bfloat16, 3, 3000, 128) | {"mask": "b"},  # the same, in small tiles
        qkv(torch.bfloat16, 530, 650, 128) | {"key_ranges": ranges},  # paired heads share a tile list
        qkv(torch.bfloat16, 530, 650, 128) | {"mask": "b", "scale": 3.0},  # the row maximum is kept fresh
        qkv(torch.float16, 530, 650, 64) | {"key_ranges": ranges, "block_mask": blocks, "block_size": 64},
        qkv(torch.float16, 530, 650, 64) | {"mask": "b:99,0", "bias": "alibi", "token_positions": positions},
    ]


def compare(backend: Backend, cases: list[Request]) -> None:
    """Raises if an output is less accurate than promised. Ends the process if a kernel hangs."""
    jobs = [_prepare(backend, request) for request in cases]
    with ThreadPoolExecutor() as pool:
        list(pool.map(backend.compile, [job.variant for job in jobs]))
    faulthandler.dump_traceback_later(RUN_SECONDS, exit=True)
    try:
        for request, job in zip(cases, jobs, strict=True):
            _compare_one(backend, request, job)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _compare_one(backend: Backend, request: Request, job: Job) -> None:
    out = job.outputs["out"].fill_(torch.nan)
    backend.run([job])
    exact, plain = (reference.attention(**request, plain=plain) for plain in (False, True))
    error, bound = float((out - exact).abs().max()), reference.error_bound(exact, plain, out.dtype)
    if not error <= bound:
        raise RuntimeError(f"the output is off by {error:.1e}, past {bound:.1e}, for {job.variant}")


def _prepare(backend: Backend, request: Request) -> Job:
    inputs = {name: value for name, value in request.items() if isinstance(value, torch.Tensor)}
    infos = {
        name: TensorInfo(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for name, x in inputs.items()
    }
    problem = check(infos, **{name: request[name] for name in request.keys() - inputs})
    normalise(problem, inputs)
    return backend.prepare(problem, inputs)
