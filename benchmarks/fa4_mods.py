"""Biases and masks as FlashAttention-4 takes them: functions that its compiler inlines for each score.

It passes the last four arguments by name. An index arrives as a vector. A bias takes two neighbouring keys
at a time, the most that it can on Hopper, which halves its index arithmetic.
"""

from typing import Any

import cutlass
from cutlass import cute

PAIR = 2


@cute.jit
def add_alibi(
    scores: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    (slopes,) = aux_tensors
    return scores + (kv_idx - q_idx).to(cutlass.Float32) * slopes[head[0]]


@cute.jit
def add_dense(
    scores: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    (values,) = aux_tensors
    return scores + _vector(
        cutlass.Float32,
        values[batch[0], head[0], q_idx[0], kv_idx[0]],
        values[batch[0], head[0], q_idx[0], kv_idx[0] + 1],
    )


@cute.jit
def add_by_distance(
    scores: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    """Its tensor is `[heads, distance + keys]`."""
    (values,) = aux_tensors
    place = seqlen_info.seqlen_k + kv_idx[0] - q_idx[0]
    return scores + _vector(cutlass.Float32, values[head[0], place], values[head[0], place + 1])


@cute.jit
def in_range(batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    starts, stops = aux_tensors
    start, stop = _vector(cutlass.Int32, starts[q_idx[0]]), _vector(cutlass.Int32, stops[q_idx[0]])
    return (kv_idx >= start) & (kv_idx < stop)


def _vector(dtype: Any, *lanes: Any) -> Any:
    registers = cute.make_rmem_tensor(len(lanes), dtype)
    for index, lane in enumerate(lanes):
        registers[index] = lane.to(dtype)
    return registers.load()


for _bias in add_alibi, add_dense, add_by_distance:
    _bias.__vec_size__ = PAIR
