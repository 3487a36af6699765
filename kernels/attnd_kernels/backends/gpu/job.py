"""A request as rows of the tables."""

import struct
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attnd_kernels.backends.base import Job, Tensors
from attnd_kernels.backends.gpu import operands as forms
from attnd_kernels.backends.gpu import sequences, table
from attnd_kernels.backends.gpu.mask_tiles import MaskTiles, allocate_mask
from attnd_kernels.backends.gpu.operands import Operand
from attnd_kernels.spec.problem import Problem

_ADDRESSES = struct.Struct(f"<{table.OPERANDS}q")
_FIELDS = struct.Struct(f"<{table.SCALE - table.STRIDES}qf4xf4x")
NO_ADDRESSES = (0,) * table.OPERANDS


class Tile(NamedTuple):
    rows: int
    keys: int


@dataclass(slots=True, eq=False)
class GpuJob(Job):
    operands: dict[int, Operand]
    addresses: tuple[int, ...]
    fields: bytes  # its row of the job table, after the addresses
    row: bytes  # the whole row
    sequences: bytes  # its rows of the sequence table
    mask: MaskTiles | None
    shares_bias: bool  # whether all its sequences read one large bias
    cached: torch.Tensor | None  # what its bias reads that a cache may own


def make_job(
    problem: Problem,
    inputs: Tensors,
    backend: str,
    variant: Hashable,
    tile: Tile,
    lanes: int,
) -> GpuJob:
    """`lanes` is how many tiles the device runs at once."""
    q = inputs["q"]
    outputs, operands = forms.allocate_outputs(problem, q)
    operands[table.Q] = forms.vector_rows(q, problem.layout)
    operands[table.K] = forms.vector_rows(inputs["k"], problem.layout)
    operands[table.V] = forms.vector_rows(inputs["v"], problem.v_layout)
    if "sink_logits" in inputs:
        operands[table.SINK_LOGITS] = forms.per_head(inputs["sink_logits"])

    bias_step, reach, shares_bias, cached = 1, 0, False, None
    if problem.bias == "alibi":
        operands[table.SLOPES] = forms.slopes(problem, inputs.get("alibi_slopes"), q.device)
        cached = operands[table.SLOPES].tensor
    elif problem.relative:
        operands[table.BIAS], reach, cached = forms.by_distance(
            problem, problem.relative, inputs["bias_values"]
        )
    elif problem.bias == "elementwise":
        values, bias_step = forms.tile_readable(inputs["bias_values"], problem)
        operands[table.BIAS] = forms.broadcast(values)
        shares_bias = values.shape[0] < problem.batch and min(values.shape[1:3]) > 1

    mask = None
    if is_masked(problem, inputs):
        mask = allocate_mask(*forms.tile_readable(inputs["mask_values"], problem), problem.keys, *tile)
        operands[table.MASK_TILES] = forms.broadcast(mask.lists)
        operands[table.MASK_BITS] = forms.broadcast(mask.bits)

    head_dims = [forms.round_up(size, table.ALIGN) for size in (problem.head_dim, problem.v_head_dim)]
    short = sequences.is_short(problem)
    # A tile has one list of `mask_values` and one block of a dense bias, so these keep heads apart.
    packs = problem.bias != "elementwise" and (not mask or mask.lists.shape[1:3] == (1, 1))
    rows = sequences.describe(problem, problem.heads // problem.kv_heads if short and packs else 1)
    if short and "probs" not in outputs:
        rows = sequences.split_keys(rows, problem, tile.rows, lanes)
    if len(rows) > problem.batch:
        lengths = rows[rows[:, table.SPLITS] > 1, table.SQ]
        shape = len(lengths), problem.heads, int(lengths.max())
        for name, width in (table.PARTIAL, head_dims[1]), (table.STATS, 2):
            scratch = q.new_empty((*shape, width), dtype=torch.float32)
            operands[name] = forms.operand(scratch, "bhsd")

    addresses, strides, present = [0] * table.OPERANDS, [0] * (3 * table.OPERANDS), 0
    for name, found in operands.items():
        addresses[name] = found.tensor.data_ptr()
        strides[3 * name : 3 * name + 3] = found.strides
        present |= 1 << name
    kind, mask_step = forms.bias_kind(problem, inputs), mask.key_step if mask else 1
    fields = _FIELDS.pack(
        *strides, present, *head_dims, kind, bias_step, mask_step, reach, problem.scale, problem.softcap
    )
    return GpuJob(
        problem=problem,
        inputs=inputs,
        outputs=outputs,
        backend=backend,
        variant=variant,
        batch_key=variant,
        operands=operands,
        addresses=tuple(addresses),
        fields=fields,
        row=_ADDRESSES.pack(*addresses) + fields,
        sequences=rows.tobytes(),
        mask=mask,
        shares_bias=shares_bias,
        cached=cached,
    )


def is_masked(problem: Problem, inputs: Tensors) -> bool:
    return "mask_values" in inputs and problem.batch * problem.rows * problem.keys > 0


def row_from_bases(job: GpuJob) -> bytes:
    """The job's row for a launch that passes its addresses as the bases. Like requests get the same one."""
    return bytes(_ADDRESSES.size) + job.fields
