"""Compiles kernels with no GPU, and reports on them. Its process must not have TRITON_INTERPRET set."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from triton.backends.nvidia.compiler import get_ptxas

from attnd_kernels.backends.gpu.compiler import INTERPRETED


class Build(NamedTuple):
    shared_bytes: int
    tensor_columns: int  # of tensor memory
    ptx: str


def build(backend_class, variant, capability):
    """The variant's kernel, then those that run before and after it."""
    assert not INTERPRETED
    kernels = backend_class(torch.device("cpu"), capability).kernels(variant)
    binaries = [kernel.build(capability) for kernel in kernels]
    assert all(binary.asm["cubin"] for binary in binaries)
    return [Build(b.metadata.shared, b.metadata.tmem_size or 0, b.asm["ptx"]) for b in binaries]


def assembler_log(ptx):
    """What ptxas says of an sm_90 kernel. Triton throws that away."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [get_ptxas(90).path, "-v", "--fmad=false", "--gpu-name=sm_90a", source]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def cache_keys(backend_class):
    """Of the kernels of its common variants."""
    backend = backend_class(torch.device("cpu"))
    return [backend.kernels(variant)[0].cache_key() for variant in backend.common_variants()]
