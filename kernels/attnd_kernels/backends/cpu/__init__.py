"""The `cpu` back end: blocks of rows over PyTorch's CPU operators."""

from attnd_kernels.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
