"""Turns `--device` into a torch device that the kernels can use: in the engine, `attnd run` and `check`."""

import logging
import os
import platform
import re
import shutil
import subprocess

import torch

from attnd.errors import StartupError

log = logging.getLogger(__name__)

OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version. scripts/install.sh has the same check.
SMI_SECONDS = 20


def open_device(wanted: str) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    index = int(wanted.partition(":")[2] or 0)
    if obstacle := _obstacle(index):
        if wanted != "auto":
            raise StartupError(f"--device is {wanted}, but {obstacle}; --device cpu needs no GPU")
        has_gpu = shutil.which("nvidia-smi") or torch.cuda.is_available()
        log.log(logging.WARNING if has_gpu else logging.INFO, "using the CPU, since %s", obstacle)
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
    if not (torch.version.cuda and torch.cuda.is_available()):
        return _why_no_cuda()
    if index >= torch.cuda.device_count():
        return f"the last GPU is cuda:{torch.cuda.device_count() - 1}"
    if torch.cuda.get_device_capability(index) < (8, 0):
        return f"the GPU, {torch.cuda.get_device_name(index)}, is older than Ampere"
    return None


def _why_no_cuda() -> str:
    """Names the cause and its fix. torch cannot tell a missing GPU from an old driver, but nvidia-smi can."""
    build = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{build} is built without CUDA and can use no GPU: for a GPU, install a CUDA build of torch"
    if not shutil.which("nvidia-smi"):
        return (
            "torch finds no NVIDIA GPU, and there is no nvidia-smi: "
            "for a GPU, install NVIDIA's driver, or start the container with --gpus"
        )
    query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    try:
        said = subprocess.check_output(query, text=True, stderr=subprocess.STDOUT, timeout=SMI_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        said = str(getattr(error, "output", None) or error)
    if not (driver := re.match(r"(\d+)\.[\d.]+", said)):
        return f"torch finds no NVIDIA GPU, and nvidia-smi fails: {' '.join(said.split())}"
    cuda = torch.version.cuda.partition(".")[0]
    if int(driver[1]) < OLDEST_DRIVERS.get(cuda, 0):
        return (
            f"NVIDIA's driver is {driver[0]}, and {build} is built for CUDA {cuda}, which needs "
            f"{OLDEST_DRIVERS[cuda]} or later: upgrade the driver, or install torch for an older CUDA"
        )
    found = f"{build} finds no GPU through NVIDIA's driver {driver[0]}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"{found}, with CUDA_VISIBLE_DEVICES={visible!r}: name a GPU there, or unset it"
    return f"{found}: `python -c 'import torch; torch.cuda.init()'` shows CUDA's error"
