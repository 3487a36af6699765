"""Brings a request's tensors into the forms that the kernels read. Well-formed ones are not copied."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.base import Tensors
from attnd_kernels.backends.buckets import bucket_table, horizon, longest_sequence
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.staging import lasting_copy
from attnd_kernels.backends.narrowing import narrowed
from attnd_kernels.pages import Paged
from attnd_kernels.spec.biases import default_slopes
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import Ints, KeyRanges
from attnd_kernels.spec.relative import Relative
from attnd_kernels.views import canonical, like_scores, sparse_masks

VECTOR_BYTES = 16
WIDEST_TILE = 128  # keys

_DENSE_KINDS = {torch.float16: table.DENSE_FLOAT16, torch.bfloat16: table.DENSE_BFLOAT16}
_OTHER_KINDS = {"none": table.NO_BIAS, "alibi": table.ALIBI, "relative": table.RELATIVE}


class Operand(NamedTuple):
    tensor: torch.Tensor
    address: int
    strides: tuple[int, int, int]  # bytes, for sequence, head and row


class RelativeBias(NamedTuple):
    values: Operand  # float32 [heads, 2 * (reach + RELATIVE_MARGIN) + 1], with distance 0 in the middle
    reach: int  # from here on the bias is constant, or there is no pair
    buckets: torch.Tensor  # what `values` was gathered by


class SparseTensors(NamedTuple):
    """As `views.SparseMasks`, with all that belongs to one row contiguous."""

    key_ranges: torch.Tensor | None = None
    block_mask: torch.Tensor | None = None
    token_positions: torch.Tensor | None = None  # [b, 1, 1, n]
    block_size: tuple[int, int] = (1, 1)

    @property
    def range_count(self) -> int:
        return 0 if self.key_ranges is None else self.key_ranges.shape[3]


def operand(tensor: torch.Tensor, layout: str) -> Operand:
    """The operand for a tensor whose axes `layout` names."""
    batch, head, row, _ = strides_getter(layout)((*tensor.stride(), 0))
    size = tensor.itemsize
    return Operand(tensor, tensor.data_ptr(), (batch * size, head * size, row * size))


def broadcast(tensor: torch.Tensor) -> Operand:
    """The operand for a tensor whose first axes are sequence, head and row. An axis of size 1 broadcasts."""
    size, shape, strides = tensor.element_size(), tensor.shape, tensor.stride()
    if 0 in shape:  # nothing is read, and torch gives an empty tensor strides that may not be aligned
        return Operand(tensor, tensor.data_ptr(), (0, 0, 0))
    batch, head, row = (0 if shape[axis] == 1 else strides[axis] * size for axis in range(3))
    return Operand(tensor, tensor.data_ptr(), (batch, head, row))


def vector_rows(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """q, k or v, or else a copy, with rows of whole, aligned 16-byte vectors. Padding is 0, which changes no
    product.
    """
    axis = layout.index("d")
    if (
        tensor.stride(axis) == 1
        and tensor.shape[axis] % table.ALIGN == 0
        and _is_aligned(operand(tensor, layout))
    ):
        return tensor
    return _padded(tensor.movedim(axis, -1), table.ALIGN).movedim(-1, axis)


def is_written_directly(problem: Problem) -> bool:
    """Whether a contiguous `out` has rows of whole vectors, which are all that a kernel writes."""
    return problem.layout[-1] == "d" and not problem.v_head_dim % table.ALIGN


def allocate_outputs(
    problem: Problem, like: torch.Tensor
) -> tuple[dict[str, torch.Tensor], dict[int, Operand]]:
    """The outputs, and all but `out` as operands. Kernels write neither padding nor hidden `probs`."""
    has_padding, layout, shape = problem.has_padding, problem.layout, problem.outputs["out"].shape
    if is_written_directly(problem):
        out = like.new_zeros(shape) if has_padding else like.new_empty(*shape)  # torch parses that faster
    else:
        axis, width = layout.index("d"), problem.v_head_dim
        rows = [*shape[:axis], *shape[axis + 1 :], round_up(width, table.ALIGN)]
        out = (like.new_zeros if has_padding else like.new_empty)(rows)[..., :width].movedim(-1, axis)
    outputs, operands = {"out": out}, {}
    if "lse" in problem.outputs:
        lse = outputs["lse"] = like.new_empty(problem.outputs["lse"].shape, dtype=torch.float32)
        operands[table.LSE] = operand(lse.fill_(-torch.inf) if has_padding else lse, layout.replace("d", ""))
    if "probs" in problem.outputs:
        probs = outputs["probs"] = like.new_zeros(problem.outputs["probs"].shape, dtype=torch.float32)
        operands[table.PROBS] = broadcast(like_scores(probs, problem))
    return outputs, operands


def split_scratch(problem: Problem, splits: int, rows: int, like: torch.Tensor) -> tuple[Operand, Operand]:
    """The operands PARTIAL and STATS, in one allocation. Each is float32 `[splits, heads, rows, n]`."""
    width, all_rows = round_up(problem.v_head_dim, table.ALIGN), splits * problem.heads * rows
    memory = like.new_empty(all_rows * (width + 2), dtype=torch.float32)
    address, split_rows, row_bytes = memory.data_ptr(), problem.heads * rows, 4 * width
    return (
        Operand(memory, address, (split_rows * row_bytes, rows * row_bytes, row_bytes)),
        Operand(memory, address + all_rows * row_bytes, (split_rows * 8, rows * 8, 8)),
    )


def bias_kind(problem: Problem, inputs: Tensors) -> int:
    if problem.bias == "elementwise":
        return _DENSE_KINDS.get(inputs["bias_values"].dtype, table.DENSE_FLOAT32)
    return _OTHER_KINDS[problem.bias]


def slopes(problem: Problem, given: torch.Tensor | None, device: torch.device) -> Operand:
    values = _default_slopes(problem.heads, device) if given is None else given
    return per_head(values)


def by_distance(problem: Problem, relative: Relative, values: torch.Tensor) -> RelativeBias:
    """Expands T5's `[buckets, heads]` to a value for each distance: one launch in float32, else two."""
    longest = longest_sequence(problem)
    buckets, reach = _device_buckets(relative, values.shape[0], horizon(relative, longest), values.device)
    if reach > longest:
        buckets, reach = buckets[reach - longest : longest - reach], longest
    spread = narrowed(values, torch.float32).T.index_select(1, buckets)
    return RelativeBias(Operand(spread, spread.data_ptr(), (0, 4 * spread.stride(0), 0)), reach, buckets)


def per_head(values: torch.Tensor) -> Operand:
    """The float32 operand for a value for each head, given as `[h]` or `[b, h]`."""
    return broadcast(canonical(narrowed(values, torch.float32), "bh"[-values.dim() :], "bhs"))


def tile_readable(values: torch.Tensor, problem: Problem) -> tuple[torch.Tensor, int]:
    """`bias_values` or `mask_values` with four axes and aligned rows, and the step along its keys.

    The step is 0 where all keys have one value: a tile's width of it then serves for every tile.
    """
    values = _unexpanded(like_scores(values, problem), 4)
    if values.is_floating_point() and values.dtype not in _DENSE_KINDS:
        values = narrowed(values, torch.float32)
    if values.shape[3] == 1:
        return values.expand(-1, -1, -1, WIDEST_TILE).contiguous(), 0
    vector = VECTOR_BYTES // values.element_size()
    if values.stride(3) == 1 and values.shape[3] % vector == 0 and _is_aligned(broadcast(values)):
        return values, 1
    return _padded(values, vector), 1


def sparse_tensors(problem: Problem, inputs: Tensors) -> SparseTensors:
    def readable(tensor: torch.Tensor | None, broadcast_axes: int) -> torch.Tensor | None:
        if tensor is None:
            return None
        tensor = _unexpanded(tensor, broadcast_axes)
        return tensor if tensor[:1, :1, :1].is_contiguous() else tensor.contiguous()

    assert problem.sparse
    key_ranges, block_mask, _, positions = sparse_masks(problem, inputs)
    return SparseTensors(
        readable(key_ranges, 3),
        readable(block_mask, 3),
        readable(None if positions is None else positions[:, None, None], 3),
        problem.sparse.block_size or (1, 1),
    )


def kernel_ranges(problem: Problem) -> KeyRanges:
    """The first fields of the sequence table.

    With `token_positions`, each row's range is all the keys, whatever the chunk, the prefix and the sinks. So
    those three fields carry the mask over positions.
    """
    if not (problem.sparse and (mask := problem.sparse.by_position)):
        return problem.ranges
    return problem.ranges._replace(chunk=mask.chunk, prefix=mask.prefix, sinks=mask.sinks)


def page_tables(paged: Paged, problem: Problem) -> tuple[Operand, Ints]:
    """The sequences' tables end to end on the device, and where each starts."""
    tables = [paged.kernel_table(*sequence) for sequence in enumerate(problem.ranges.sk.tolist())]
    entries = torch.frombuffer(bytearray().join([*tables, bytes(4)]), dtype=torch.int32)
    entries = entries.to(paged.pages.k.device)
    counts = np.array([len(its) // 4 for its in tables], np.int64)
    return Operand(entries, entries.data_ptr(), (4, 0, 0)), counts.cumsum() - counts


def over_all_keys(visible: torch.Tensor, problem: Problem, masked_from: Sequence[int]) -> torch.Tensor:
    """Widens `mask_values` that covers only each sequence's last keys, so that it shows all earlier keys."""
    visible = like_scores(visible, problem).expand(problem.batch, -1, -1, -1)
    whole = visible.new_ones((*visible.shape[:3], round_up(problem.keys, VECTOR_BYTES)))
    for index, (first, stop) in enumerate(zip(masked_from, problem.ranges.sk.tolist(), strict=True)):
        whole[index, :, :, first:stop] = visible[index, :, :, : stop - first]
    return whole[tuple(slice(None) if axis in problem.score_axes else 0 for axis in "bh")]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@cache
def strides_getter(layout: str) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    """Picks the sequence, head, row and column strides from a tensor's, with a 0 appended for the axes that
    it lacks. Packed sequences are indexed by token.
    """
    return itemgetter(*map(layout.find, "thtd" if "t" in layout else "bhsd"))


def _unexpanded(tensor: torch.Tensor, axes: int) -> torch.Tensor:
    """Undoes `expand` on the first axes, so that what it repeated is converted and copied once."""
    strides = tensor.stride()[:axes]
    return (
        tensor[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else tensor
    )


def _is_aligned(found: Operand) -> bool:
    batch, head, row = found.strides
    return (found.address | batch | head | row) % VECTOR_BYTES == 0


def _padded(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    *rows, width = tensor.shape
    copy = (tensor.new_zeros if width % multiple else tensor.new_empty)([*rows, round_up(width, multiple)])
    copy[..., :width] = tensor
    return copy


@lru_cache(16)
def _device_buckets(
    relative: Relative, buckets: int, horizon: int, device: torch.device
) -> tuple[torch.Tensor, int]:
    """`bucket_table` with its margins, and its reach."""
    inner = bucket_table(relative, buckets, horizon)
    before, after = (end.expand(table.RELATIVE_MARGIN) for end in (inner[0], inner[-1]))
    content = torch.cat([before, inner, after]).numpy().tobytes()
    return lasting_copy(content, device).view(torch.int64), len(inner) // 2


@lru_cache(64)
def _default_slopes(heads: int, device: torch.device) -> torch.Tensor:
    return lasting_copy(default_slopes(heads).astype(np.float32).tobytes(), device).view(torch.float32)
