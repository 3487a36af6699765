"""Attention on torch tensors, with the names and meaning of `POST /v1/attention`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnd_kernels import compat, import_aliases
from attnd_kernels.spec.errors import InvalidRequest, TooLarge

if TYPE_CHECKING:
    from attnd_kernels.functional import attention
    from attnd_kernels.merging import merge
    from attnd_kernels.sdpa import register_flash_attention, scaled_dot_product_attention

__all__ = [
    "InvalidRequest",
    "TooLarge",
    "attention",
    "merge",
    "register_flash_attention",
    "scaled_dot_product_attention",
]

_MODULES = {
    "attention": "functional",
    "merge": "merging",
    "register_flash_attention": "sdpa",
    "scaled_dot_product_attention": "sdpa",
}

import_aliases.install(compat.MOVED)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `attnd_kernels.spec` imports without torch.
    if name in _MODULES:
        globals()[name] = getattr(import_module(f"attnd_kernels.{_MODULES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
