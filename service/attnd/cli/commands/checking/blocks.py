"""Runs the reference on one block of rows at a time, since it materialises all the scores it is given."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnd.cli.commands.checking.case import Case, Place
from attnd_kernels import reference
from attnd_kernels.spec.ranges import Ints, KeyRanges

# The elements in a block's largest tensor, by device. On a CPU, small blocks stay in cache.
BLOCK_NUMBERS = {"cpu": 1 << 20, "cuda": 1 << 25}
MOST_ROWS = 256  # short blocks let a sliding window skip most keys


class Block(NamedTuple):
    sequence: int
    heads: slice
    rows: slice

    @classmethod
    def at(cls, place: Place) -> "Block":
        return cls(place.sequence, slice(place.head, place.head + 1), slice(place.row, place.row + 1))


class Results(NamedTuple):
    """The reference's outputs for one block, in float64, as `[heads, rows, ...]`."""

    out: Tensor
    lse: Tensor
    probs: Tensor


def blocks(case: Case) -> Iterator[Block]:
    problem, most = case.problem, BLOCK_NUMBERS[case.device.type]
    dim = max(problem.head_dim, problem.v_head_dim)
    for sequence, (sq, sk) in enumerate(zip(case.ranges.sq.tolist(), case.ranges.sk.tolist(), strict=True)):
        # With fewer rows than this, the time would go to converting k and v.
        rows = max(min(most // max(sk, 1), MOST_ROWS), dim // 2, 1)
        heads = max(most // ((min(rows, sq) + dim) * max(sk, dim)), 1)
        for head in range(0, problem.heads, heads):
            for row in range(0, sq, rows):
                yield Block(
                    sequence, slice(head, min(head + heads, problem.heads)), slice(row, min(row + rows, sq))
                )


class Inputs:
    """One block as a request of its own. Masks and biases become tensors, as its rows start at 0."""

    def __init__(self, case: Case, block: Block) -> None:
        sequence, heads, rows = block
        device, tensors = case.device, case.tensors
        ranges = KeyRanges(*(field[sequence] for field in case.ranges))
        row = np.arange(rows.start, rows.stop)[:, None]
        start, stop = ranges.start(row), ranges.stop(row)
        last = int(stop.max())
        self.keys = keys = slice(0 if ranges.sinks else min(int(start.min()), last), last)

        key = torch.arange(keys.start, keys.stop, device=device)
        starts, stops, position = (torch.from_numpy(n).to(device) for n in (start, stop, row + ranges.shift))
        visible = (key < stops) & ((key >= starts) | (key < int(ranges.sinks)))
        places = key
        if "token_positions" in tensors:
            places = _positions(case, sequence)
            position, places = places[row + ranges.shift], places[keys]
        if case.by_position:
            visible = visible & _sees_positions(case.by_position, sequence, position, places)
        if "key_ranges" in tensors:
            visible = visible & reference.in_ranges(_entries(case, "key_ranges", block, row), last)[..., keys]
        if "block_mask" in tensors and case.problem.sparse and (size := case.problem.sparse.block_size):
            shown = _entries(case, "block_mask", block, row // size[0])
            visible = visible & reference.in_blocks(shown, (1, size[1]), len(row), last)[..., keys]
        bias = self._bias(case, block, places, position)
        if "key_indices" in tensors:  # a key's weight is multiplied by the times that it is listed
            times = reference.times_listed(_entries(case, "key_indices", block, row), last)[..., keys]
            bias = times.double().log() + (0 if bias is None else bias)
            visible = visible & (times > 0)
        if "mask_values" in tensors:
            visible = visible & (tensors["mask_values"][(*block, keys)].to(device) == case.mask_values_mean)

        k, v = (case.keys_of(name, sequence)[:, keys][case.key_heads[heads]].to(device) for name in "kv")
        q = case.rows_of("q", sequence)[heads, rows].to(device)
        sinks = tensors["sink_logits"][heads].to(device) if "sink_logits" in tensors else None
        self.v = v
        self._arguments: dict[str, Any] = {
            "q": q,
            "k": k,
            "v": v,
            "mask_values": visible,
            "sink_logits": sinks,
        }
        self._arguments |= {"layout": "hsd", "mask": "n", "scale": case.scale, "softcap": case.softcap}
        self._arguments["bias_values"] = bias

    def attend(self, plain: bool = False) -> Results:
        return Results(
            *reference.attention(**self._arguments, return_lse=True, return_probs=True, plain=plain)
        )

    def _bias(self, case: Case, block: Block, key: Tensor, position: Tensor) -> Tensor | None:
        if case.problem.bias == "none" or not case.bias_factor:
            return None
        if case.problem.bias == "alibi":
            slopes = case.tensors["alibi_slopes"][block.sequence, block.heads].to(case.device, torch.float64)
            bias = -slopes[:, None, None] * (key - position).abs()
        elif relative := case.problem.relative:
            table = case.tensors["bias_values"].to(case.device)
            bias = table.T[block.heads][:, reference.t5_buckets(key - position, len(table), *relative)]
        else:
            bias = case.tensors["bias_values"][(*block, self.keys)].to(case.device)
        factor = case.bias_factor
        return bias if factor == 1 else torch.where(bias.isinf(), bias, bias.double() * factor)


def _entries(case: Case, name: str, block: Block, rows: Ints) -> Tensor:
    """A sparse mask's entries for the block's heads, at these places `[rows, 1]` along its third axis."""
    tensor = case.tensors[name]
    batch, heads, length = tensor.shape[:3]
    head = torch.arange(block.heads.start, block.heads.stop)[:, None] // (case.problem.heads // heads)
    found = tensor[block.sequence % batch, head, torch.from_numpy(rows[:, 0] % length)]
    return found.to(case.device, torch.int64)


def _positions(case: Case, sequence: int) -> Tensor:
    """The position of each of a sequence's keys."""
    given, problem = case.tensors["token_positions"], case.problem
    count = given.shape[1] - problem.rows + int(problem.ranges.sq[sequence])
    earlier = torch.arange(int(problem.ranges.sk[sequence]) - count)
    return torch.cat([earlier, given[sequence % len(given), :count]]).to(case.device)


def _sees_positions(by_position: KeyRanges, sequence: int, rows: Tensor, keys: Tensor) -> Tensor:
    mask, at = KeyRanges(*(field[sequence] for field in by_position)), rows.cpu().numpy()
    start, stop = (torch.from_numpy(end).to(keys.device) for end in (mask.start(at), mask.stop(at)))
    return (keys < stop) & ((keys >= start) | (keys < int(mask.sinks)))


def exact_row(case: Case, name: str, place: Place) -> Tensor:
    """The reference's value for one row of out, lse or probs, which may be a padding row."""
    length = case.rows_of(name, place.sequence)[place.head, place.row].numel()
    expected = torch.full([length], -math.inf if name == "lse" else 0, dtype=torch.float64)
    if place.row < case.ranges.sq[place.sequence]:
        inputs = Inputs(case, Block.at(place))
        expected[inputs.keys if name == "probs" else slice(None)] = getattr(inputs.attend(), name)[0, 0].cpu()
    return expected
