"""Hints from the worst row of `out`, for errors that no common bug explains."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attnd.cli.commands.checking.blocks import Block, Inputs, exact_row
from attnd.cli.commands.checking.case import Case, Place
from attnd.cli.commands.checking.comparison import Comparison, Verdict

NEAR = 4  # an error within this many times the allowed one looks like rounding
MOST_HEADS = 128  # searched for a head whose result landed in the worst row
_TF32_EPSILON = 2.0**-10


def hints(comparison: Comparison, out: Verdict, tile_keys: int) -> list[str]:
    hint = None if out.ok else next(_guesses(comparison, out, tile_keys), None)
    return [hint] if hint else []


def _guesses(comparison: Comparison, out: Verdict, tile_keys: int) -> Iterator[str]:
    """Yields hints, the most certain first."""
    case, place = comparison.case, comparison.worst(out.errors)
    actual = case.rows_of("out", place.sequence)[place.head, place.row].double()
    if not actual.any():
        yield "The worst row is all 0, as if it was never written."
    if not actual.isfinite().all():
        yield (
            "The worst row has NaN or infinity: look for exp(-inf - -inf) in a tile that is all hidden, "
            "an overflow, or memory that was never written."
        )
    if place.row < case.ranges.sq[place.sequence]:
        # A row that was nearly right anyway would match by chance.
        close = min(out.allowed, out.largest / 4)
        yield from _about_tiles(case, place, actual, close, tile_keys)
        for head in range(min(case.problem.heads, MOST_HEADS)):
            if (exact_row(case, "out", place._replace(head=head)) - actual).abs().max() <= close:
                yield f"The worst row, in head {place.head}, holds what is right for head {head}."
    if torch.finfo(case.tensors["out"].dtype).eps > torch.finfo(case.dtype).eps:
        yield "out has a narrower dtype than q, but is held to the accuracy of q's."
    if out.largest <= NEAR * out.allowed:
        yield "The error is near what is allowed, so it may be rounding: look at the sums' precision."
    size = float(comparison["size"][~comparison.spoiled].max())
    if case.dtype == torch.float32 and out.largest <= NEAR * _TF32_EPSILON * size:
        yield "The error is of the size that TF32 or 16-bit products give, and float32 allows neither."
    columns = ((actual - exact_row(case, "out", place)).abs() > out.allowed).nonzero()[:, 0].tolist()
    if 0 < len(columns) < len(actual) and columns[-1] - columns[0] + 1 == len(columns):
        yield f"In the worst row, only columns {columns[0]} to {columns[-1]} of {len(actual)} are wrong."


def _about_tiles(case: Case, place: Place, actual: Tensor, close: float, tile_keys: int) -> Iterator[str]:
    """Recomputes the row with each key tile in turn dropped, unmasked or counted twice."""
    ranges, sk = case.ranges, int(case.ranges.sk[place.sequence])
    if not sk:
        return
    unmasked = replace(
        case,
        ranges=ranges._replace(low=-ranges.sq, high=ranges.sk, sinks=np.zeros_like(ranges.sinks)),
        tensors=case.without("mask_values", "key_ranges", "block_mask", "key_indices"),
        by_position=None,
    )
    lse, parts, shares = _by_tile(case, place, tile_keys)
    its_lse, its_parts, its_shares = _by_tile(unmasked, place, tile_keys)
    growth = (its_lse - lse).exp()
    for fault, part, share in (
        ("that tile is left out", 0, 0),
        ("that tile is not masked", its_parts * growth, its_shares * growth),
        ("that tile is counted twice", 2 * parts, 2 * shares),
    ):
        rows = (parts.sum(0) - parts + part) / (1 - shares + share)
        errors = (rows.cpu() - actual).abs().amax(1).nan_to_num(math.inf)
        if errors.min() <= close:
            first = int(errors.argmin()) * tile_keys
            yield f"The worst row is right but for keys {first} to {min(first + tile_keys, sk) - 1}: {fault}."


def _by_tile(case: Case, place: Place, tile_keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """A row's lse; and each key tile's part of its out, `[tiles, d]`, and of its probs, `[tiles, 1]`."""
    inputs = Inputs(case, Block.at(place))
    exact = inputs.attend()
    tile = torch.arange(inputs.keys.start, inputs.keys.stop, device=case.device) // tile_keys
    weights, v = exact.probs[0, 0, :, None], inputs.v[0].double()
    tiles = -(-int(case.ranges.sk[place.sequence]) // tile_keys)
    parts, shares = (x.new_zeros(tiles, x.shape[1]).index_add_(0, tile, x) for x in (weights * v, weights))
    return exact.lse[0, 0], parts, shares
