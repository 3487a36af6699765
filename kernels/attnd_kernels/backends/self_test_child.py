"""The child process of `hopper/self_test.py`."""

import sys

import torch

from attnd_kernels.backends.hopper.backend import HopperBackend
from attnd_kernels.backends.hopper.self_test import HOPPER_PASSED
from attnd_kernels.backends.hopper.self_test_cases import Request, compare, requests
from attnd_kernels.backends.wide.backend import WideBackend


def wide_requests(device: torch.device) -> list[Request]:
    """Separate values, and latents whose keys are split."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(1, 8, 330, 576, generator=generator).to(device, torch.bfloat16)
    k = torch.randn(1, 1, 4500, 576, generator=generator).to(device, torch.bfloat16)
    return [
        {"q": q[..., :512], "k": k[..., :400, :512], "v": k[..., 400:800, :512], "mask": "b"},
        {"q": q[:, :, :9], "k": k, "v_from_k": 512, "scale": 0.07, "mask": "b"},
    ]


if __name__ == "__main__":
    gpu = torch.device(sys.argv[1])
    torch.cuda.set_device(gpu)
    compare(HopperBackend(gpu), requests(gpu))
    print(HOPPER_PASSED, flush=True)
    compare(WideBackend(gpu), wide_requests(gpu))
