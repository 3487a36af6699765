"""The convolution and recurrent states of a hybrid model, which stay in Transformers' own cache layers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from attnd.client import InvalidRequest

KIND = "LinearAttentionLayer"


def holds_state(layer: object) -> bool:
    return type(layer).__name__ == KIND


def copied(layer: Any) -> Any:
    """A model changes these states in place. `copy.deepcopy` would refuse those that require gradients."""
    twin = copy.copy(layer)
    vars(twin).update(tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), vars(layer)))
    return twin


def cropped(layer: Any, removed: int) -> Any:
    """A copy without the last tokens. With none removed, it still drops the recorded past."""
    if not layer.record_past:
        if removed:
            raise InvalidRequest(
                "a hybrid model's state cannot be cropped unless it was recorded, as assisted generation "
                "does: go back to a copy.deepcopy of the cache instead"
            )
        return layer
    (twin := copied(layer)).crop(-removed)
    return twin


def tensors(layer: Any, index: int, length: int) -> dict[str, torch.Tensor]:
    """The state, under its names in a saved cache."""
    named = {f"length.{index}": torch.tensor(length)}
    for number in range(layer.number_of_states):
        if (conv := layer.conv_states[number]) is not None:
            extra = conv.shape[-1] - layer.conv_kernel_size[number]  # not 0 while the past is recorded
            named[f"conv.{index}.{number}"] = torch.nn.functional.pad(conv, (-extra, 0))
        if (recurrent := layer.recurrent_states[number]) is not None:
            named[f"recurrent.{index}.{number}"] = recurrent
    return {name: tensor.detach().cpu().contiguous() for name, tensor in named.items()}


def restore(layer: Any, index: int, named: Mapping[str, torch.Tensor], device: torch.device | str) -> None:
    """Fills an empty layer from a result of `tensors`."""
    for number in range(layer.number_of_states):
        if (conv := named.get(f"conv.{index}.{number}")) is not None:
            layer.update_conv_state(conv.to(device), number)
        if (recurrent := named.get(f"recurrent.{index}.{number}")) is not None:
            layer.update_recurrent_state(recurrent.to(device), number)
    if hasattr(layer, "cumulative_length_linear"):  # Transformers 5.17 counts no tokens in such a layer
        layer.cumulative_length_linear.copy_(named[f"length.{index}"])
