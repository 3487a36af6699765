"""Turns a checked request and its tensors into rows of the job and sequence tables.

Every request comes through here, so what follows from its form is worked out once, as a `RowFormat`.
"""

import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from attnd_kernels.backends.base import Job, Tensors
from attnd_kernels.backends.gpu import operands as forms
from attnd_kernels.backends.gpu import sequences, table
from attnd_kernels.backends.gpu.mask_tiles import MaskTensors, MaskTiles, allocate_mask
from attnd_kernels.backends.gpu.operands import VECTOR_BYTES, Operand, SparseTensors
from attnd_kernels.pages import Paged
from attnd_kernels.spec.forms import KEPT_FORMS
from attnd_kernels.spec.problem import Form, Problem

_ADDRESSES = struct.Struct(f"<{table.OPERANDS}q")
_STRIDES = struct.Struct(f"<{table.AXES}q")  # of one operand
# The row after its addresses: the strides of Q and OUT, a gap for LSE's, those of K and V, a gap for all the
# others', and the fields from PRESENT on.
_GAP = (table.OPERANDS - table.PAGES) * _STRIDES.size
_FIELDS = struct.Struct(f"<6q{_STRIDES.size}x6q{_GAP}x{table.SCALE - table.PRESENT}qf4xf4x")
_ALWAYS_PRESENT = 1 << table.Q | 1 << table.OUT | 1 << table.K | 1 << table.V
MASK_TENSORS = frozenset({"mask_values", "key_ranges", "block_mask"})
NO_ADDRESSES = (0,) * table.OPERANDS
_ADDRESSES_AFTER_V = NO_ADDRESSES[table.PAGES :]
_NO_ADDRESS_BYTES = bytes(_ADDRESSES.size)


class Tile(NamedTuple):
    rows: int
    keys: int
    pairs_heads: bool = False  # whether it can take half as many rows of two heads that share a key head
    per_sm: int = 1  # the work tiles that an SM runs at once, as split-KV counts them

    @property
    def heights(self) -> tuple[int, ...]:
        """The rows that it may take of one head."""
        return (self.rows, self.rows // 2) if self.pairs_heads else (self.rows,)


class RowFormat(NamedTuple):
    """How the kernels read q, k and v, and write out, for one form."""

    q_strides: Callable[[tuple[int, ...]], tuple[int, ...]]  # as `operands.strides_getter`; also for out
    k_strides: Callable[[tuple[int, ...]], tuple[int, ...]]
    v_strides: Callable[[tuple[int, ...]], tuple[int, ...]]
    element_bytes: int
    head_dim: int  # rounded up to whole vectors, like the next
    v_head_dim: int
    is_unpadded: bool  # whether that rounding changed neither


@lru_cache(KEPT_FORMS)
def row_format(form: Form, paged: bool) -> RowFormat:
    layouts = (form.layout, "_hsd", "_hsd") if paged else (form.layout, form.layout, form.v_layout)
    q, k, v = map(forms.strides_getter, layouts)
    sizes = forms.round_up(form.head_dim, table.ALIGN), forms.round_up(form.v_head_dim, table.ALIGN)
    return RowFormat(
        q, k, v, getattr(torch, form.dtype).itemsize, *sizes, sizes == (form.head_dim, form.v_head_dim)
    )


class JobRow:
    """Builds a row of the job table. Each kernel adds its own scratch and its form of `mask_values`."""

    bias_kind, bias_step, mask_step, reach = table.NO_BIAS, 1, 1, 0
    sparse, by_key_head = SparseTensors(), 0
    sparse_fields = (0,) * (table.SCALE - table.RANGE_COUNT)
    shares_bias = False  # whether all the sequences read one large bias
    # A tensor of slopes or buckets that an LRU cache owns. A CUDA graph that reads it must keep it alive.
    cached: torch.Tensor | None = None

    def __init__(self, problem: Problem, inputs: Tensors, paged: Paged | None) -> None:
        self.problem, self.format = problem, row_format(problem.form, paged is not None)
        q = inputs["q"]
        k, v = (inputs["k"], inputs["v"]) if paged is None else (paged.pages.k, paged.pages.v)
        # `operands` has all but q, k, v and out, which every job has and `_place` reads together.
        self.outputs, self.operands = forms.allocate_outputs(problem, q)
        if not (self._place(q, k, v) and self.format.is_unpadded):
            q = forms.vector_rows(q, problem.layout)
            if paged is None:
                k, v = forms.vector_rows(k, problem.layout), forms.vector_rows(v, problem.v_layout)
            self._place(q, k, v)
        if "sink_logits" in inputs:
            self.operands[table.SINK_LOGITS] = forms.per_head(inputs["sink_logits"])
        if problem.bias != "none":
            self._add_bias(inputs)
        if problem.sparse:
            self._add_sparse(inputs)

    def _place(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
        """Notes where these and out lie. Returns whether their rows are all contiguous and aligned."""
        q_strides, k_strides, v_strides, size, _, _, _ = self.format
        out = self.outputs["out"]
        q_sequence, q_head, q_row, q_column = q_strides((*q.stride(), 0))
        k_sequence, k_head, k_row, k_column = k_strides((*k.stride(), 0))
        v_sequence, v_head, v_row, v_column = v_strides((*v.stride(), 0))
        out_sequence, out_head, out_row, _ = q_strides((*out.stride(), 0))
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        self.qkv = q, k, v
        self.addresses = [q_at, out.data_ptr(), 0, k_at, v_at, *_ADDRESSES_AFTER_V]  # in `table`'s order
        self.strides = (  # bytes
            q_sequence * size, q_head * size, q_row * size,
            out_sequence * size, out_head * size, out_row * size,
            k_sequence * size, k_head * size, k_row * size,
            v_sequence * size, v_head * size, v_row * size,
        )  # fmt: skip
        steps = q_sequence | q_head | q_row | k_sequence | k_head | k_row | v_sequence | v_head | v_row
        return (
            q_column == k_column == v_column == 1 and not (steps * size | q_at | k_at | v_at) % VECTOR_BYTES
        )

    def _add_bias(self, inputs: Tensors) -> None:
        problem, operands = self.problem, self.operands
        self.bias_kind = forms.bias_kind(problem, inputs)
        if problem.bias == "alibi":
            operands[table.SLOPES] = forms.slopes(problem, inputs.get("alibi_slopes"), inputs["q"].device)
            self.cached = operands[table.SLOPES].tensor
        elif problem.relative:
            by_distance = forms.by_distance(problem, problem.relative, inputs["bias_values"])
            operands[table.BIAS], self.reach, self.cached = by_distance
        else:
            values, self.bias_step = forms.tile_readable(inputs["bias_values"], problem)
            operands[table.BIAS] = forms.broadcast(values)
            self.shares_bias = values.shape[0] < problem.batch and min(values.shape[1:3]) > 1

    def _add_sparse(self, inputs: Tensors) -> None:
        problem = self.problem
        sparse = self.sparse = forms.sparse_tensors(problem, inputs)
        for index, mask in (table.KEY_RANGES, sparse.key_ranges), (table.BLOCK_MASK, sparse.block_mask):
            if mask is not None:
                self.add_mask(index, mask)
        earlier = low = high = 0
        if sparse.token_positions is not None and problem.batch:
            assert problem.sparse and problem.sparse.by_position
            self.operands[table.POSITIONS] = forms.broadcast(sparse.token_positions)
            earlier = sparse.token_positions.shape[3] - problem.rows
            low, high = problem.sparse.by_position.low.item(0), problem.sparse.by_position.high.item(0)
        self.sparse_fields = sparse.range_count, *sparse.block_size, earlier, low, high

    def add_mask(self, index: int, mask: torch.Tensor) -> None:
        """Adds an operand whose head axis may have an entry for each key head."""
        self.operands[index] = forms.broadcast(mask)
        if 1 < mask.shape[1] < self.problem.heads:
            self.by_key_head |= 1 << index

    def pack(self) -> bytes:
        """The row after its addresses. It also completes `addresses`."""
        present = _ALWAYS_PRESENT
        for index in self.operands:
            present |= 1 << index
        fields = _FIELDS.pack(
            *self.strides,
            present,
            self.format.head_dim,
            self.format.v_head_dim,
            self.bias_kind,
            self.bias_step,
            self.mask_step,
            self.reach,
            self.by_key_head,
            *self.sparse_fields,
            self.problem.scale,
            self.problem.softcap,
        )
        if not self.operands:
            return fields
        filled = bytearray(fields)
        for index, (_, address, strides) in self.operands.items():
            self.addresses[index] = address
            _STRIDES.pack_into(filled, index * _STRIDES.size, *strides)
        return bytes(filled)

    def whole_row(self) -> bytes:
        fields = self.pack()
        return _ADDRESSES.pack(*self.addresses) + fields


@dataclass(slots=True, eq=False)
class GpuJob(Job):
    parts: JobRow
    fields: bytes  # its row of the job table, after the addresses
    sequences: bytes  # its rows of the sequence table
    mask: MaskTiles | None
    pack: int  # as `table.PACK`

    @property
    def row(self) -> bytes:
        """Its whole row of the job table."""
        return _ADDRESSES.pack(*self.parts.addresses) + self.fields

    def write_to(self, name: str, target: torch.Tensor) -> bool:
        # The kernel writes every element of these two, unless q is padded.
        if name not in ("out", "lse") or self.problem.has_padding or target.data_ptr() % VECTOR_BYTES:
            return False
        if name == "out" and not forms.is_written_directly(self.problem):
            return False
        self.outputs[name] = target
        self.parts.addresses[table.OUT if name == "out" else table.LSE] = target.data_ptr()
        if name == "lse":
            self.parts.operands[table.LSE] = Operand(
                target, target.data_ptr(), self.parts.operands[table.LSE].strides
            )
        return True

    def is_repeatable(self) -> bool:
        given = {*map(id, self.inputs.values()), *map(id, self.outputs.values())}
        read = [
            found.tensor
            for index, found in self.parts.operands.items()
            if index != table.SLOPES or "alibi_slopes" in self.inputs
        ]
        in_place = all(id(tensor) in given for tensor in (*self.parts.qkv, *read))
        return in_place and "probs" not in self.outputs and forms.is_written_directly(self.problem)


def make_job(
    problem: Problem,
    inputs: Tensors,
    backend: str,
    variant: Hashable,
    tile: Tile,
    num_sms: int,
    paged: Paged | None = None,
) -> GpuJob:
    """Makes a job for `hopper` or `portable`."""
    parts = JobRow(problem, inputs, paged)
    operands = parts.operands
    mask, sms_to_fill, first_pages, group = None, 0, None, problem.heads // problem.kv_heads
    masks = _mask_tensors(parts, inputs, paged) if is_masked(problem, inputs) else None
    if masks and masks.heads > problem.kv_heads:
        group = 1  # a work tile has only one tile list, so it cannot take heads whose masks differ
    pack = 2 if tile.pairs_heads and not group % 2 else 1
    if masks:
        mask = _add_tile_lists(parts, masks, tile.rows // pack, tile.keys)

    if sequences.uses_split_kv(problem):
        sms_to_fill = 0 if "probs" in parts.outputs else num_sms * tile.per_sm
        # Packed GQA needs one tile list for all the rows, and cannot read a block of a dense bias.
        if problem.bias != "elementwise" and (not mask or mask.lists.shape[2] == 1):
            pack = group
    if paged:
        operands[table.PAGES], first_pages = forms.page_tables(paged, problem)
    rows, splits, split_rows = sequences.sequence_rows(problem, pack, tile.rows, sms_to_fill, first_pages)
    if splits:
        operands[table.PARTIAL], operands[table.STATS] = forms.split_scratch(
            problem, splits, split_rows, inputs["q"]
        )
    fields = parts.pack()
    job = GpuJob(problem, inputs, parts.outputs, backend, variant, variant, parts, fields, rows, mask, pack)
    job.paged = paged
    return job


def _mask_tensors(parts: JobRow, inputs: Tensors, paged: Paged | None) -> MaskTensors:
    problem, values = parts.problem, None
    if (visible := inputs.get("mask_values")) is not None:
        if paged and paged.masked_from:
            visible = forms.over_all_keys(visible, problem, paged.masked_from)
        values = forms.tile_readable(visible, problem)
    return MaskTensors(values, parts.sparse)


def _add_tile_lists(parts: JobRow, masks: MaskTensors, tile_rows: int, tile_keys: int) -> MaskTiles:
    mask = allocate_mask(parts.problem, masks, tile_rows, tile_keys)
    parts.add_mask(table.MASK_TILES, mask.lists)
    if mask.values:
        parts.operands[table.MASK_BITS] = forms.broadcast(mask.values.bits)
        parts.mask_step = mask.values.key_step
    return mask


def is_masked(problem: Problem, inputs: Tensors) -> bool:
    """Whether the request needs the tile lists of `mask_tiles.py`."""
    return not MASK_TENSORS.isdisjoint(inputs) and problem.batch * problem.rows * problem.keys > 0


def row_from_bases(job: GpuJob) -> bytes:
    """The job's row with no addresses, for a launch that passes them as `bases`. Like requests share it."""
    return _NO_ADDRESS_BYTES + job.fields
