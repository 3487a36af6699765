"""Between NumPy and torch with no copy. Neither knows the other's bfloat16."""

import numpy as np
import torch

from attnd.wire.tensors import DTYPES, Array


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(DTYPES["bfloat16"])
    return tensor.cpu().numpy()
