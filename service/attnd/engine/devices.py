"""Turns `--device` into a device that the kernels can use, and `--cache-bytes` into memory on it."""

import contextlib
import logging
import mmap
import os
import platform
from pathlib import Path

import torch

from attnd.errors import StartupError
from attnd_kernels.pages import UNIT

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
    """CUDA's current device belongs to the thread."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def reserve_memory(device: torch.device, cache_bytes: int | None) -> tuple[torch.Tensor, int]:
    """The pool's memory and its budget. A GPU's is taken now; the host's pages only once they are written."""
    if cache_bytes is None:
        cache_bytes = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _host_bytes() // 4
    size = max(cache_bytes // UNIT, 1) * UNIT
    try:
        if device.type == "cuda":
            return torch.empty(size, dtype=torch.uint8, device=device), cache_bytes
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8), cache_bytes
    except (torch.OutOfMemoryError, OSError):
        raise StartupError(f"--cache-bytes is {cache_bytes}, but {device} has not that much free") from None


def _host_bytes() -> int:
    """The machine's memory, or a container's limit."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for name in "memory.max", "memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes)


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
