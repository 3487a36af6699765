"""Attention on torch tensors, with the names and meaning of `POST /v1/attention`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnd_kernels.spec.errors import InvalidRequest, TooLarge

if TYPE_CHECKING:
    from attnd_kernels.functional import attention

__all__ = ["InvalidRequest", "TooLarge", "attention"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `attnd_kernels.spec` imports without torch.
    if name == "attention":
        globals()[name] = import_module("attnd_kernels.functional").attention
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
