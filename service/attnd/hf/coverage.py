"""Warns when a model that asked for attnd computes some or all of its attention without it.

Transformers accepts any registered `attn_implementation` for any model, but only the layers that look it up
in `ALL_ATTENTION_FUNCTIONS` call it. It has no hook for a model's construction, so three methods are wrapped.
"""

import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def install(names: Collection[str]) -> None:
    """Call it once. `names` holds attnd's implementations, and may grow later."""

    def after(method: str, action: Any) -> None:
        original = getattr(PreTrainedModel, method)

        @functools.wraps(original)
        def wrapper(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> None:
            original(model, *arguments, **keywords)
            action(model, names)

        setattr(PreTrainedModel, method, wrapper)

    after("__init__", _extend_class_tables)
    after("post_init", _warn_of_own_attention)
    after("set_attn_implementation", _warn_of_own_attention)


def _extend_class_tables(model: PreTrainedModel, names: Collection[str]) -> None:
    """GPT-Neo, SAM and others pick a layer's class from a dict keyed by implementation: give them eager's."""
    for cls in type(model).__mro__:
        for key, table in list(getattr(sys.modules.get(cls.__module__), "__dict__", {}).items()):
            if key.endswith("_ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table |= dict.fromkeys(names, table["eager"])


def _warn_of_own_attention(model: PreTrainedModel, names: Collection[str]) -> None:
    layers = list(model.modules())
    configs = (layer.config for layer in layers if isinstance(layer, PreTrainedModel))
    if not any(config._attn_implementation in names for config in configs) or _is_part_of_another(model):
        return
    name = type(model).__name__
    if not any(map(_calls_interface, layers)):
        message = f"{name} has no layer that calls its attn_implementation, so attnd is not used"
    elif own := sorted({type(layer).__name__ for layer in layers if _computes_own_attention(layer)}):
        message = f"{name} computes attention by itself in {', '.join(own)}, so attnd is not used there"
    else:
        return
    warnings.warn(message, stacklevel=3)


def _is_part_of_another(model: PreTrainedModel) -> bool:
    """Whether an outer model is being built around this one. Only the whole model is judged."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    owners = (frame.f_locals.get("self") for frame in frames)
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)


def _computes_own_attention(layer: nn.Module) -> bool:
    """By its name. A wrapper, such as BERT's `BertAttention`, is judged by the layers inside it."""
    if not _is_named_attention(layer) or any(map(_calls_interface, layer.modules())):
        return False
    return not any(_is_named_attention(inner) for inner in layer.modules() if inner is not layer)


def _is_named_attention(layer: nn.Module) -> bool:
    return type(layer).__name__.endswith("Attention")


def _calls_interface(layer: nn.Module) -> bool:
    """Whether a method of the layer's class names `ALL_ATTENTION_FUNCTIONS`."""
    classes = (cls for cls in type(layer).__mro__ if cls not in PreTrainedModel.__mro__)
    methods = (inspect.unwrap(m) for cls in classes for m in vars(cls).values() if inspect.isfunction(m))
    return any("ALL_ATTENTION_FUNCTIONS" in m.__code__.co_names for m in methods if inspect.isfunction(m))
