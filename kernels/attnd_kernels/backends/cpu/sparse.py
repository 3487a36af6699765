"""Attention under sparse masks or `token_positions`: a block of rows gathers only the keys that it sees."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnd_kernels.backends.base import Job
from attnd_kernels.backends.cpu.groups import BUDGET, head_runs
from attnd_kernels.backends.cpu.operands import JobTensors
from attnd_kernels.backends.cpu.operators import VECTOR_KEYS, OnlineSoftmax, Result, fused, scores_of
from attnd_kernels.backends.narrowing import narrowed
from attnd_kernels.row_masks import Masks, Rows, Runs
from attnd_kernels.spec.ranges import Ints

BLOCK_ROWS = 128
MOST_HEADS = 64  # in one block
FEW_PAIRS = 2**14  # in one head of a block. With no more, even heads whose masks differ share a block.
MOST_RUNS = 2**15  # a longer row of `block_mask` is pooled, so that finding its runs stays quick
LISTED_COPY = 2**20  # elements of listed keys and values in a block: few enough to stay in the CPU's cache


class Block(NamedTuple):
    """Some rows of some heads of one sequence."""

    sequence: int
    heads: slice
    kv_heads: slice
    rows: slice
    masks: Rows  # its results broadcast to [heads, rows, keys]
    runs: tuple[Ints, Ints]  # the starts and stops of ascending runs of keys that hold all that it sees
    keys: int  # in those runs; or with `key_indices`, in each row's list


class Part(NamedTuple):
    """Some of a block's keys."""

    keys: Tensor  # [keys]; or with `key_indices`, [rows, keys]
    seen: Tensor | None  # [heads or 1, rows, keys]; None if every row sees them all


class SparseAttention(JobTensors):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        problem = self.problem
        self.masks = Masks(problem, job.inputs, job.paged.masked_from if job.paged else None)
        lengths = problem.ranges.sq, problem.ranges.sk
        self.q_starts, self.k_starts = (n.cumsum() - n if problem.packed else n * 0 for n in lengths)

    def steps(self) -> Iterator[None]:
        for sequence in np.flatnonzero(self.problem.ranges.sq).tolist():
            for heads, rows in self._heads_and_rows(sequence):
                for block in self._blocks(sequence, heads, rows):
                    yield from self._run_block(block)
                    yield

    def _heads_and_rows(self, sequence: int) -> Iterator[tuple[slice, slice]]:
        """Cuts a sequence into runs of heads and of rows whose keys are gathered together."""
        problem, masks = self.problem, self.masks
        sq, sk = int(problem.ranges.sq[sequence]), int(problem.ranges.sk[sequence])
        height, together = BLOCK_ROWS, problem.heads // masks.sparse_heads
        if masks.key_indices is not None:  # each row gets its own copy of its keys, for all the block's heads
            _, lists, _, count = masks.key_indices.shape
            copied = max(count, 1) * self.key_width * max(problem.kv_heads // lists, 1)
            height, together = min(max(LISTED_COPY // copied, 1), height), problem.heads // lists
        elif min(sq, height) * sk <= FEW_PAIRS:
            together = problem.heads
        # A block stays within one row of a coarse `block_mask`, or it would gather the keys of two.
        band = masks.block_rows if masks.block_rows >= BLOCK_ROWS // 4 else sq
        for first_head in range(0, problem.heads, together):
            for heads, _ in head_runs(slice(first_head, first_head + together), self.share, MOST_HEADS):
                for top in range(0, sq, band):
                    for first in range(top, min(top + band, sq), height):
                        yield heads, slice(first, min(first + height, top + band, sq))

    def _blocks(self, sequence: int, heads: slice, rows: slice) -> Iterator[Block]:
        """Cuts the heads further, so that where it can a block takes all its keys in one part."""
        masks, runs = self._masks_of(sequence, heads, rows), (np.zeros(0, np.int64),) * 2
        if not self.problem.ranges.sk[sequence]:
            keys = 0
        elif self.masks.key_indices is not None:
            keys = self.masks.key_indices.shape[3]
        else:
            runs = self._runs(masks, rows)
            keys = int((runs[1] - runs[0]).sum())
        most = max(BUDGET // max(keys * max(_size(rows), self.key_width // self.share), 1), 1)
        for some, kv_heads in head_runs(heads, self.share, most):
            its_masks = masks if some == heads else self._masks_of(sequence, some, rows)
            yield Block(sequence, some, kv_heads, rows, its_masks, runs, keys)

    def _masks_of(self, sequence: int, heads: slice, rows: slice) -> Rows:
        index = torch.full((1, 1, 1), sequence, device="cpu")
        return Rows(self.masks, index, _indices(heads)[:, None, None], _indices(rows)[None, :, None])

    def _runs(self, masks: Rows, rows: slice) -> tuple[Ints, Ints]:
        runs = Runs(*(end.flatten() for end in masks.runs())).disjoint()
        start, stop = (end[runs.start < runs.stop].numpy() for end in runs)
        block_mask, height, width = self.masks.block_mask, self.masks.block_rows, self.masks.block_keys
        if block_mask is None or not len(start):
            return start, stop
        sequence, head = masks.leading(block_mask)
        heads = slice(0, 1) if isinstance(head, int) else slice(int(head[0]), int(head[-1]) + 1)
        down = slice(rows.start // height, (rows.stop - 1) // height + 1)
        across = slice(start[0] // width, (stop[-1] - 1) // width + 1)
        shown = block_mask[int(sequence), heads, down, across].any(1).any(0).numpy()
        pooled = -(-len(shown) // MOST_RUNS)
        shown = np.logical_or.reduceat(shown, np.arange(0, len(shown), pooled)) if pooled > 1 else shown
        edges = (np.flatnonzero(np.diff(shown, prepend=False, append=False)) * pooled + across.start) * width
        return _intersection(start, stop, edges[::2], edges[1::2])

    def _run_block(self, block: Block) -> Iterator[None]:
        at = self._at(block.sequence, block.heads, block.rows, self.q_starts)
        sinks = None if self.sinks is None else self.sinks[block.heads]
        q = self._turned(self.q[at].to(self.changes.dtype)[None])
        softmax, result = OnlineSoftmax(sinks), None
        is_fused = self.fusable and block.keys <= self._part_keys(block)
        for part in self._parts(block):
            if len(part.keys):
                k, v = self._read(block, part)
                if is_fused:
                    result = self._fused(block, part, q, k, v)
                else:
                    softmax.add(self._scores(block, part, q, k), v)
                    result = softmax.result()
            yield
        self.out[at] = 0 if result is None else self._turned(result.out)[0].to(self.out.dtype)
        lse = sinks if result is None else self._turned(result.lse)[0]
        if self.lse is not None and lse is not None:
            self.lse[at] = narrowed(lse, self.lse.dtype)
        if self.probs is None:
            return
        for part in self._parts(block):
            if len(part.keys):
                scores = self._scores(block, part, q, self._read(block, part)[0])
                probs = self._turned(softmax.probs(scores))[0].to(self.probs.dtype)
                whole = self.probs[block.sequence, block.heads, block.rows]
                whole.scatter_add_(2, part.keys.expand(probs.shape), probs)
            yield

    def _part_keys(self, block: Block) -> int:
        """The most keys in a part, so that its scores and its copy of K and V each fit the budget."""
        rows, copied = _size(block.rows), _size(block.kv_heads) * self.key_width
        copied *= 1 if self.masks.key_indices is None else rows
        return max(BUDGET // max(rows * _size(block.heads), copied), 1)

    def _parts(self, block: Block) -> Iterator[Part]:
        (start, stop), step = block.runs, self._part_keys(block)
        ends = np.cumsum(stop - start)
        for first in range(0, block.keys, step):
            span = slice(first, min(first + step, block.keys))
            if self.masks.key_indices is not None:
                keys, seen = block.masks.listed(span)
                keys = keys[0].expand(_size(block.rows), -1)
            else:
                place = np.arange(span.start, span.stop)
                keys = torch.from_numpy(place + (stop - ends)[ends.searchsorted(place, side="right")])
                seen = block.masks.sees(keys)
            if seen.numpy().all():
                yield Part(keys, None)
            elif keys.dim() == 1 and not (used := torch.from_numpy(seen.numpy().any((0, 1)))).all():
                yield Part(keys[used], seen[..., used])
            else:
                yield Part(keys, seen)

    def _read(self, block: Block, part: Part) -> tuple[Tensor, Tensor]:
        """K and V as `[1, key heads, keys, size]`; with `key_indices`, the first axis is the rows."""
        keys, dtype = part.keys.flatten(), self.changes.dtype
        if self.paged:
            table, gap = self.paged.tables[block.sequence], self.paged.gap(block.sequence)
            found = self.paged.pages.gather(table, keys.numpy(), dtype, gap, block.kv_heads)
            k, v = (tensor.cpu().transpose(0, 1) for tensor in found)  # a float64 cache may lie on a GPU
        else:
            sk = int(self.problem.ranges.sk[block.sequence])
            at = self._at(block.sequence, block.kv_heads, slice(0, sk), self.k_starts)
            k, v = (_gathered(tensor[at], keys).to(dtype) for tensor in (self.k, self.v))
        if part.keys.dim() == 1:
            return k[None], v[None]
        k, v = (tensor.unflatten(1, part.keys.shape).transpose(0, 1) for tensor in (k, v))
        if part.seen is not None:  # padding has read some key, which may hold NaN
            row, entry = (~part.seen.any(0)).expand(part.keys.shape).nonzero(as_tuple=True)
            k[row, :, entry] = v[row, :, entry] = 0
        return k, v

    def _fused(self, block: Block, part: Part, q: Tensor, k: Tensor, v: Tensor) -> Result:
        added = self.changes.bias_at(block.masks, part.keys)
        if added is None and part.seen is None and k.shape[2] >= VECTOR_KEYS:
            return fused(q, k, v, self.problem.scale)
        added = q.new_zeros(()) if added is None else added
        added = added if part.seen is None else torch.where(part.seen, added, -math.inf)
        added = added.expand(torch.broadcast_shapes(added.shape, (1, 1, _size(block.rows), k.shape[2])))
        added = self._turned(added).contiguous()
        result = fused(q, k, v, self.problem.scale, added)
        if self.lse is not None:
            result.lse.masked_fill_(added.amax(-1, keepdim=True) == -math.inf, -math.inf)
        return result

    def _scores(self, block: Block, part: Part, q: Tensor, k: Tensor) -> Tensor:
        scores = scores_of(q, k, self.problem.scale, self.problem.softcap)
        by_head = self._turned(scores)[0]
        if (bias := self.changes.bias_at(block.masks, part.keys)) is not None:
            by_head += bias
        if part.seen is not None:
            by_head.masked_fill_(~part.seen, -math.inf)
        return scores

    def _turned(self, tensor: Tensor) -> Tensor:
        """With `key_indices`, the operators take each row as a sequence. This view goes there, or back."""
        return tensor if self.masks.key_indices is None else tensor.transpose(0, 2)

    def _at(self, sequence: int, heads: slice, tokens: slice, starts: Ints) -> tuple[int, slice, slice]:
        start = int(starts[sequence])
        return 0 if self.problem.packed else sequence, heads, slice(start + tokens.start, start + tokens.stop)


def _gathered(tensor: Tensor, keys: Tensor) -> Tensor:
    """`tensor[:, keys]`. Along a first axis, `index_select` copies whole rows and is several times faster."""
    found = tensor.new_empty((len(tensor), len(keys), tensor.shape[2]))
    for head, place in zip(tensor, found, strict=True):
        torch.index_select(head, 0, keys, out=place)
    return found


def _intersection(start: Ints, stop: Ints, other_start: Ints, other_stop: Ints) -> tuple[Ints, Ints]:
    """Of two sets of keys, each as ascending runs that do not overlap."""
    edges = np.unique(np.concatenate([start, stop, other_start, other_stop]))

    def holds(starts: Ints, stops: Ints) -> NDArray[np.bool_]:
        return starts.searchsorted(edges[:-1], side="right") > stops.searchsorted(edges[:-1], side="right")

    both = holds(start, stop) & holds(other_start, other_stop)
    return edges[:-1][both], edges[1:][both]


def _indices(run: slice) -> Tensor:
    return torch.arange(run.start, run.stop, device="cpu")


def _size(run: slice) -> int:
    return int(run.stop - run.start)
