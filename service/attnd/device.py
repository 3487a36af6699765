"""Turns `--device` into a torch device that the kernels can use: in the engine, `attnd run` and `check`."""

import logging
import platform

import torch

from attnd.errors import StartupError

log = logging.getLogger(__name__)


def open_device(wanted: str) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    index = int(wanted.partition(":")[2] or 0)
    if obstacle := _obstacle(index):
        if wanted != "auto":
            raise StartupError(f"--device is {wanted}, but {obstacle}; --device cpu needs no GPU")
        log.info("using the CPU, since %s", obstacle)
        return torch.device("cpu")
    device = torch.device("cuda", index)
    bind_thread(device)
    return device


def bind_thread(device: torch.device) -> None:
    """Call it first in each thread, since CUDA's current device belongs to the thread."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def _obstacle(index: int) -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA and can use no GPU"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    if index >= torch.cuda.device_count():
        return f"the last GPU is cuda:{torch.cuda.device_count() - 1}"
    if torch.cuda.get_device_capability(index) < (8, 0):
        return f"the GPU, {torch.cuda.get_device_name(index)}, is older than Ampere"
    return None
