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
from attnd_kernels.backends.cpu.operators import OnlineSoftmax, scores_of
from attnd_kernels.backends.narrowing import narrowed
from attnd_kernels.row_masks import Masks, Rows, Runs
from attnd_kernels.spec.ranges import Ints

BLOCK_ROWS = 64
MOST_HEADS = 64  # in one block
FEW_PAIRS = 2**14  # in one head of a block. With no more, even heads whose masks differ share a block.


class Block(NamedTuple):
    """Some rows of some heads of one sequence."""

    sequence: int
    heads: slice
    kv_heads: slice
    rows: slice
    masks: Rows  # its results broadcast to [heads, rows, keys]


class Part(NamedTuple):
    """Some of a block's keys."""

    keys: Tensor  # [keys]; or with `key_indices`, [rows, keys]
    seen: Tensor  # [heads or 1, rows, keys]


class SparseAttention(JobTensors):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        problem = self.problem
        self.masks = Masks(problem, job.inputs, job.paged.masked_from if job.paged else None)
        lengths = problem.ranges.sq, problem.ranges.sk
        self.q_starts, self.k_starts = (n.cumsum() - n if problem.packed else n * 0 for n in lengths)

    def steps(self) -> Iterator[None]:
        for sequence in np.flatnonzero(self.problem.ranges.sq).tolist():
            for block in self._blocks(sequence):
                yield from self._run_block(block)
                yield

    def _blocks(self, sequence: int) -> Iterator[Block]:
        problem, masks = self.problem, self.masks
        sq, sk = int(problem.ranges.sq[sequence]), int(problem.ranges.sk[sequence])
        height, together = BLOCK_ROWS, problem.heads // masks.sparse_heads
        if masks.key_indices is not None:  # each row gets its own copy of its keys, for all the block's heads
            _, lists, _, count = masks.key_indices.shape
            copied = max(count, 1) * self.key_width * max(problem.kv_heads // lists, 1)
            height, together = min(max(BUDGET // copied, 1), height), problem.heads // lists
        elif min(sq, height) * sk <= FEW_PAIRS:
            together = problem.heads
        # A block stays within one row of a coarse `block_mask`, or it would gather the keys of two.
        band = masks.block_rows if masks.block_rows >= BLOCK_ROWS // 2 else sq
        index = torch.full((1, 1, 1), sequence, device="cpu")
        for first_head in range(0, problem.heads, together):
            for heads, kv_heads in head_runs(
                slice(first_head, first_head + together), self.share, MOST_HEADS
            ):
                head = _indices(heads)[:, None, None]
                for top in range(0, sq, band):
                    for first in range(top, min(top + band, sq), height):
                        rows = slice(first, min(first + height, top + band, sq))
                        its_masks = Rows(masks, index, head, _indices(rows)[None, :, None])
                        yield Block(sequence, heads, kv_heads, rows, its_masks)

    def _run_block(self, block: Block) -> Iterator[None]:
        at = self._at(block.sequence, block.heads, block.rows, self.q_starts)
        sinks = None if self.sinks is None else self.sinks[block.heads]
        q, softmax, is_empty = self.q[at].to(self.changes.dtype), OnlineSoftmax(sinks), True
        for part in self._parts(block):
            if part.seen.any():
                k, v = self._read(block, part)
                softmax.add(self._scores(block, part, q, k), v)
                is_empty = False
            yield
        if is_empty:
            self.out[at] = 0
            if self.lse is not None and sinks is not None:
                self.lse[at] = narrowed(sinks, self.lse.dtype)
            return
        out, lse, _ = softmax.result()
        self.out[at] = self._turned(out)[0].to(self.out.dtype)
        if self.lse is not None:
            self.lse[at] = narrowed(self._turned(lse)[0], self.lse.dtype)
        if self.probs is None:
            return
        for part in self._parts(block):
            if part.seen.any():
                scores = self._scores(block, part, q, self._read(block, part)[0])
                probs = self._turned(softmax.probs(scores))[0].to(self.probs.dtype)
                whole = self.probs[block.sequence, block.heads, block.rows]
                whole.scatter_add_(2, part.keys.expand(probs.shape), probs)
            yield

    def _parts(self, block: Block) -> Iterator[Part]:
        if not self.problem.ranges.sk[block.sequence]:
            return
        rows, copied = _size(block.rows), _size(block.kv_heads) * self.key_width
        if (lists := self.masks.key_indices) is not None:
            step = max(BUDGET // (rows * max(_size(block.heads), copied)), 1)
            for first in range(0, lists.shape[3], step):
                keys, seen = block.masks.listed(slice(first, min(first + step, lists.shape[3])))
                yield Part(keys[0].expand(rows, -1), seen)
            return
        start, stop = self._runs(block)
        ends = np.cumsum(stop - start)
        total = int(ends[-1]) if len(ends) else 0
        step = max(BUDGET // max(rows * _size(block.heads), copied), 1)
        for first in range(0, total, step):
            place = np.arange(first, min(first + step, total))
            keys = torch.from_numpy(place + (stop - ends)[ends.searchsorted(place, side="right")])
            seen = block.masks.sees(keys)
            used = seen.flatten(0, 1).any(0)
            yield Part(keys, seen) if used.all() else Part(keys[used], seen[..., used])

    def _runs(self, block: Block) -> tuple[Ints, Ints]:
        """The starts and stops of ascending runs of keys that hold all that the block sees."""
        masks = self.masks
        runs = Runs(*(end.flatten() for end in block.masks.runs())).disjoint()
        start, stop = (end[runs.start < runs.stop].numpy() for end in runs)
        if masks.block_mask is None or not len(start):
            return start, stop
        width, (sequence, head) = masks.block_keys, block.masks.leading(masks.block_mask)
        down = slice(block.rows.start // masks.block_rows, (block.rows.stop - 1) // masks.block_rows + 1)
        heads = slice(0, 1) if isinstance(head, int) else slice(int(head[0]), int(head[-1]) + 1)
        across = slice(start[0] // width, (stop[-1] - 1) // width + 1)
        shown = masks.block_mask[int(sequence), heads, down, across].any(1).any(0).numpy()
        edges = (np.flatnonzero(np.diff(shown, prepend=False, append=False)) + across.start) * width
        return _intersection(start, stop, edges[::2], edges[1::2])

    def _read(self, block: Block, part: Part) -> tuple[Tensor, Tensor]:
        """K and V as `[1, key heads, keys, size]`; with `key_indices`, the first axis is the rows."""
        keys, dtype = part.keys.flatten(), self.changes.dtype
        if self.paged:
            table, gap = self.paged.tables[block.sequence], self.paged.gap(block.sequence)
            found = self.paged.pages.gather(table, keys.numpy(), dtype, gap, block.kv_heads)
            k, v = (tensor.transpose(0, 1) for tensor in found)
        else:
            at = self._at(block.sequence, block.kv_heads, slice(0, int(keys.max()) + 1), self.k_starts)
            k, v = (tensor[at].index_select(1, keys).to(dtype) for tensor in (self.k, self.v))
        if part.keys.dim() == 1:
            return k[None], v[None]
        k, v = (tensor.unflatten(1, part.keys.shape).transpose(0, 1) for tensor in (k, v))
        unseen = ~part.seen.any(0)[:, None, :, None]  # padding reads some key, whose value may be NaN
        return k, v.masked_fill(unseen, 0) if unseen.any() else v

    def _scores(self, block: Block, part: Part, q: Tensor, k: Tensor) -> Tensor:
        scores = scores_of(self._turned(q[None]), k, self.problem.scale, self.problem.softcap)
        by_head = self._turned(scores)[0]
        if (bias := self.changes.bias_at(block.masks, part.keys)) is not None:
            by_head += bias
        if not part.seen.all():
            by_head.masked_fill_(~part.seen, -math.inf)
        return scores

    def _turned(self, tensor: Tensor) -> Tensor:
        """With `key_indices`, the operators take each row as a sequence. This view goes there, or back."""
        return tensor if self.masks.key_indices is None else tensor.transpose(0, 2)

    def _at(self, sequence: int, heads: slice, tokens: slice, starts: Ints) -> tuple[int, slice, slice]:
        start = int(starts[sequence])
        return 0 if self.problem.packed else sequence, heads, slice(start + tokens.start, start + tokens.stop)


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
