"""A small request with a known answer, which a new engine must get right before it is ready."""

import numpy as np

from attnd.engine.arena import Arena, Slot
from attnd.engine.queue import Lease
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import Problem, TensorInfo

DTYPES = ("float32", "float16", "bfloat16")
_SHAPE = (1, 2, 8, 64)
_POSITIONS = np.arange(_SHAPE[2], dtype=np.float32)[:, None]


def build(arena: Arena, lease: Lease, dtype: str) -> tuple[Problem, dict[str, Slot], dict[str, Slot]]:
    """With equal scores and `v[j] = j`, causal row `i` averages to `i / 2`."""
    size = int(np.prod(_SHAPE)) * np.dtype(dtype).itemsize
    block = lease.take(4 * size)
    slots = {}
    for index, (name, values) in enumerate({"q": 0, "k": 0, "v": _POSITIONS, "out": np.nan}.items()):
        slots[name] = Slot(block.offset + index * size, size, _SHAPE, dtype)
        arena.array(slots[name])[...] = values
    outputs = {"out": slots.pop("out")}
    return check(dict.fromkeys(slots, TensorInfo(_SHAPE, dtype)), mask="causal"), slots, outputs


def verify(arena: Arena, outputs: dict[str, Slot]) -> None:
    error = np.abs(arena.array(outputs["out"]).astype(np.float32) - _POSITIONS / 2).max()
    if not error < 0.05:
        raise RuntimeError(f"the {outputs['out'].dtype} answer is off by {error}")
