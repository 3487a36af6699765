"""Turns a checked request and its tensors into rows of the job and sequence tables."""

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
from attnd_kernels.pages import Paged
from attnd_kernels.spec.problem import Problem

_ADDRESSES = struct.Struct(f"<{table.OPERANDS}q")
_FIELDS = struct.Struct(f"<{table.SCALE - table.STRIDES}qf4xf4x")
_WRITTEN_WHOLE = {"out": table.OUT, "lse": table.LSE}  # the kernel writes every element, unless q is padded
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
    # A tensor of slopes or buckets that an LRU cache owns. A CUDA graph that reads it must keep it alive.
    cached: torch.Tensor | None

    def write_to(self, name: str, target: torch.Tensor) -> bool:
        index = _WRITTEN_WHOLE.get(name)
        if index is None or self.problem.has_padding or target.data_ptr() % forms.VECTOR_BYTES:
            return False
        # The kernel writes a padded or permuted one.
        if self.operands[index].tensor is not self.outputs[name]:
            return False
        self.outputs[name], self.operands[index] = target, self.operands[index]._replace(tensor=target)
        self.addresses = *self.addresses[:index], target.data_ptr(), *self.addresses[index + 1 :]
        self.row = _ADDRESSES.pack(*self.addresses) + self.fields
        return True

    def is_repeatable(self) -> bool:
        given = {*map(id, self.inputs.values()), *map(id, self.outputs.values())}
        return "probs" not in self.outputs and all(
            id(found.tensor) in given or (index == table.SLOPES and "alibi_slopes" not in self.inputs)
            for index, found in self.operands.items()
        )


class Packed(NamedTuple):
    addresses: tuple[int, ...]
    fields: bytes  # the row after the addresses
    row: bytes


class JobRow:
    """Builds a row of the job table. Each kernel adds its own scratch and its form of `mask_values`."""

    def __init__(self, problem: Problem, inputs: Tensors, paged: Paged | None) -> None:
        q = inputs["q"]
        self.problem, self.bias_kind = problem, forms.bias_kind(problem, inputs)
        self.outputs, operands = forms.allocate_outputs(problem, q)
        self.operands = operands
        operands[table.Q] = forms.vector_rows(q, problem.layout)
        if paged:
            operands[table.K] = forms.operand(paged.pages.k, "_hsd")
            operands[table.V] = forms.operand(paged.pages.v, "_hsd")
        else:
            operands[table.K] = forms.vector_rows(inputs["k"], problem.layout)
            operands[table.V] = forms.vector_rows(inputs["v"], problem.v_layout)
        if "sink_logits" in inputs:
            operands[table.SINK_LOGITS] = forms.per_head(inputs["sink_logits"])

        self.bias_step = self.mask_step = 1
        self.reach, self.shares_bias = 0, False
        self.cached: torch.Tensor | None = None
        if problem.bias == "alibi":
            operands[table.SLOPES] = forms.slopes(problem, inputs.get("alibi_slopes"), q.device)
            self.cached = operands[table.SLOPES].tensor
        elif problem.relative:
            by_distance = forms.by_distance(problem, problem.relative, inputs["bias_values"])
            operands[table.BIAS], self.reach, self.cached = by_distance
        elif problem.bias == "elementwise":
            values, self.bias_step = forms.tile_readable(inputs["bias_values"], problem)
            operands[table.BIAS] = forms.broadcast(values)
            self.shares_bias = values.shape[0] < problem.batch and min(values.shape[1:3]) > 1

    def pack(self) -> Packed:
        problem = self.problem
        addresses, strides, present = [0] * table.OPERANDS, [0] * (table.AXES * table.OPERANDS), 0
        for name, found in self.operands.items():
            addresses[name] = found.tensor.data_ptr()
            strides[table.AXES * name : table.AXES * (name + 1)] = found.strides
            present |= 1 << name
        sizes = forms.round_up(problem.head_dim, table.ALIGN), forms.round_up(problem.v_head_dim, table.ALIGN)
        extras = self.bias_kind, self.bias_step, self.mask_step, self.reach
        fields = _FIELDS.pack(*strides, present, *sizes, *extras, problem.scale, problem.softcap)
        return Packed(tuple(addresses), fields, _ADDRESSES.pack(*addresses) + fields)


def make_job(
    problem: Problem,
    inputs: Tensors,
    backend: str,
    variant: Hashable,
    tile: Tile,
    num_sms: int,
    paged: Paged | None = None,
) -> GpuJob:
    """Makes a job for `hopper` or `portable`. `num_sms` is how many work tiles the GPU runs at once."""
    q, parts = inputs["q"], JobRow(problem, inputs, paged)
    operands, mask = parts.operands, None
    if is_masked(problem, inputs):
        visible = inputs["mask_values"]
        if paged and paged.masked_from:
            visible = forms.over_all_keys(visible, problem, paged.masked_from)
        mask = allocate_mask(*forms.tile_readable(visible, problem), problem.keys, *tile)
        operands[table.MASK_TILES] = forms.broadcast(mask.lists)
        operands[table.MASK_BITS] = forms.broadcast(mask.bits)
        parts.mask_step = mask.key_step

    split_kv = sequences.uses_split_kv(problem)
    # A work tile has one list of `mask_values` tiles and one block of a dense bias, so either can rule out
    # packed GQA.
    can_pack_gqa = problem.bias != "elementwise" and (not mask or mask.lists.shape[1:3] == (1, 1))
    rows = sequences.describe(problem, problem.heads // problem.kv_heads if split_kv and can_pack_gqa else 1)
    if paged:
        operands[table.PAGES], rows[:, table.K_INDEX] = forms.page_tables(paged, problem)
    if split_kv and "probs" not in parts.outputs:
        rows = sequences.split_keys(rows, problem, tile.rows, num_sms)
    if len(rows) > problem.batch:
        lengths = rows[rows[:, table.SPLITS] > 1, table.SQ]
        shape = len(lengths), problem.heads, int(lengths.max())
        for name, width in (table.PARTIAL, forms.round_up(problem.v_head_dim, table.ALIGN)), (table.STATS, 2):
            scratch = q.new_empty((*shape, width), dtype=torch.float32)
            operands[name] = forms.operand(scratch, "bhsd")

    addresses, fields, row = parts.pack()
    return GpuJob(
        problem=problem,
        inputs=inputs,
        outputs=parts.outputs,
        backend=backend,
        variant=variant,
        batch_key=variant,
        paged=paged,
        operands=operands,
        addresses=addresses,
        fields=fields,
        row=row,
        sequences=rows.tobytes(),
        mask=mask,
        shares_bias=parts.shares_bias,
        cached=parts.cached,
    )


def is_masked(problem: Problem, inputs: Tensors) -> bool:
    return "mask_values" in inputs and problem.batch * problem.rows * problem.keys > 0


def row_from_bases(job: GpuJob) -> bytes:
    """The job's row with no addresses, for a launch that passes them as `bases`. Like requests share it."""
    return bytes(_ADDRESSES.size) + job.fields
