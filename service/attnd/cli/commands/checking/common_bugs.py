"""Common bugs in attention kernels, each as the changed `Case` that such a kernel computes correctly."""

import math
from collections.abc import Iterator
from dataclasses import replace
from shlex import quote
from typing import Any, NamedTuple

import numpy as np
import torch

from attnd.cli.commands.checking.case import Case
from attnd_kernels.spec.masks import NO_MASK, Chunked, Full, Generic, Mask, Prefix, Window

_ALIGNMENTS = {"top_left": "top-left", "bottom_right": "bottom-right"}


class Bug(NamedTuple):
    kind: str  # a stable identifier, for the JSON report
    text: str
    case: Case


def common_bugs(case: Case, tile_keys: int) -> Iterator[Bug]:
    """Yields the bugs that could apply to this case, the likeliest first."""
    seen = [case.ranges]
    if case.by_position:
        by_index = case.mask.ranges(case.ranges.sq, case.ranges.sk, case.problem.batch)
        unplaced = replace(case, ranges=by_index, by_position=None, tensors=case.without("token_positions"))
        yield Bug(
            "token_positions", "token_positions is left out, so each token stands at its index", unplaced
        )
    for bug in () if case.by_position else _of_masks(case, tile_keys):
        if not any(np.array_equal(bug.case.ranges, ranges) for ranges in seen):
            seen.append(bug.case.ranges)
            yield bug
    yield from _of_scales(case)
    yield from _of_others(case)


def _of_masks(case: Case, tile_keys: int) -> Iterator[Bug]:
    mask, ranges = case.mask, case.ranges

    def masked(kind: str, text: str, other: Mask) -> Bug:
        its_ranges = other.ranges(ranges.sq, ranges.sk, case.problem.batch)
        return Bug(kind, f"{text}, as with --mask {quote(_written(other))}", replace(case, ranges=its_ranges))

    def changed(kind: str, text: str, **fields: Any) -> Bug:
        return Bug(kind, text, replace(case, ranges=ranges._replace(**fields)))

    # With no mask, the alignment still places ALiBi and T5's buckets.
    aligned = Window("bottom_right", -1, -1) if isinstance(mask, Full) else mask
    flipped, alignment = None, ""
    if aligned.align and not isinstance(aligned, Generic):
        flipped = replace(aligned, align="top_left" if aligned.align == "bottom_right" else "bottom_right")
        alignment = f"the alignment is {_ALIGNMENTS[str(flipped.align)]}, not {_ALIGNMENTS[aligned.align]}"
        yield masked("alignment", alignment, flipped)
    for text, other in _off_by_one(mask):
        yield masked("off_by_one", text, other)
    if isinstance(mask, Prefix | Chunked) or (isinstance(mask, Window) and mask.right == 0):
        high = ranges.shift
        yield changed("off_by_one", "the mask is off by one: a row does not see its own position", high=high)
        yield changed("off_by_one", "the mask is off by one: a row sees one key past its own", high=high + 2)
    for text, other in _off_by_one(flipped) if flipped else ():
        yield masked("alignment_and_off_by_one", f"{alignment}, and {text}", other)

    if isinstance(mask, Window):
        yield masked("mask", "the sink tokens are left out", replace(mask, sinks=0))
        yield masked(
            "mask", "the window's sides are swapped", replace(mask, left=mask.right, right=mask.left)
        )
    yield masked("mask", "there is no mask", NO_MASK)
    for align in "bottom_right", "top_left":
        yield masked("mask", "the mask is plain causal", Window(align))
    if not case.problem.packed and (ranges.sk < case.problem.keys).any():
        whole = mask.align and mask.ranges(ranges.sq, case.problem.keys, case.problem.batch)
        if whole:
            yield changed("lengths", "kv_lens is ignored, so the padding's keys count", **whole._asdict())
    if (ranges.sk > tile_keys).any():
        text = f"the keys after the last whole tile of {tile_keys} are left out"
        yield changed("last_tile", text, sk=ranges.sk // tile_keys * tile_keys)


def _off_by_one(mask: Mask) -> Iterator[tuple[str, Mask]]:
    for step, amount in (1, "one key too many"), (-1, "one key too few"):
        if isinstance(mask, Window):
            left, right = (
                side + step if min(side, side + step) >= 0 else None for side in (mask.left, mask.right)
            )
            window = f"the window is off by one, with {amount} on"
            if left is not None:
                yield f"{window} the left", replace(mask, left=left)
            if right is not None:
                yield f"{window} the right", replace(mask, right=right)
            if left is not None and right is not None:
                yield f"{window} each side", replace(mask, left=left, right=right)
            if mask.sinks:
                yield f"the sink tokens are off by one, with {amount}", replace(mask, sinks=mask.sinks + step)
        elif isinstance(mask, Generic):
            yield f"the band is off by one, with {amount} on the left", replace(mask, y=mask.y + step)
            yield f"the band is off by one, with {amount} on the right", replace(mask, x=mask.x + step)
        elif isinstance(mask, Prefix):
            n = mask.length
            length = max(n + step, 0) if isinstance(n, int) else tuple(max(each + step, 0) for each in n)
            yield f"the prefix is off by one, with {amount}", replace(mask, length=length)
        elif isinstance(mask, Chunked) and mask.size + step:
            yield f"a chunk is off by one, with {amount}", replace(mask, size=mask.size + step)


def _written(mask: Mask) -> str:
    """A mask in the short form that people type. The canonical form's brackets need quoting in a shell."""
    text = mask.canonical()
    if text.startswith("{") or text == "n":
        return text
    return text[0] if text[1:] == "(-1:0)" else f"{text[0]}:{text[2:-1].replace(':', ',')}"


def _of_scales(case: Case) -> Iterator[Bug]:
    dim, seen = case.problem.head_dim, [case.scale]
    for text, scale in {
        "the scores are not scaled": 1,
        "the scale is the default, 1/sqrt(d)": dim**-0.5,
        "the scale is 1/d": 1 / dim,
        "the scale is applied twice": case.scale * case.scale,
        "the scale is inverted": 1 / (case.scale or 1),
        "the scale lacks a factor of log2(e), as when exp2 stands for exp": case.scale * math.log(2),
        "the scale has a factor of log2(e) too many": case.scale / math.log(2),
        "the scale comes from v's head size": case.problem.v_head_dim**-0.5,
        "the scale comes from a head size padded to a power of two": (1 << (dim - 1).bit_length()) ** -0.5,
    }.items():
        if not any(math.isclose(scale, other) for other in seen):
            seen.append(scale)
            yield Bug("scale", f"{text}, as with --scale {scale:.9g}", replace(case, scale=scale))


def _of_others(case: Case) -> Iterator[Bug]:
    problem, tensors = case.problem, case.tensors
    if 1 < problem.kv_heads < problem.heads:
        text = f"head h reads key head h % {problem.kv_heads}, not h // {problem.heads // problem.kv_heads}"
        yield Bug(
            "head_grouping", text, replace(case, key_heads=torch.arange(problem.heads) % problem.kv_heads)
        )
    if problem.kv_heads > 1:
        yield Bug("head_grouping", "every head reads key head 0", replace(case, key_heads=case.key_heads * 0))
    if (out := _written_transposed(tensors["out"])) is not None:
        text = "out was written with heads and rows exchanged, and then reshaped and not transposed"
        yield Bug("out_order", text, replace(case, tensors=tensors | {"out": out}))
    if case.softcap:
        yield Bug("softcap", "the softcap is left out", replace(case, softcap=0))
    if problem.bias != "none":
        for text, factor in {
            "is left out": 0,
            "has the wrong sign": -1,
            "is added before the scale, and so is scaled too": case.scale,
            "lacks a factor of log2(e), as when exp2 stands for exp": math.log(2),
        }.items():
            yield Bug("bias", f"the bias {text}", replace(case, bias_factor=factor))
    if "mask_values" in tensors:
        yield Bug("mask_values", "true in mask_values hides a key", replace(case, mask_values_mean=False))
    if "key_ranges" in tensors:
        inclusive = tensors | {"key_ranges": tensors["key_ranges"] + torch.tensor([0, 1])}
        yield Bug("key_ranges", "each range also shows the key at its stop", replace(case, tensors=inclusive))
    for name in "mask_values", "key_ranges", "block_mask", "key_indices", "sink_logits":
        if name in tensors:
            yield Bug(name, f"{name} is left out", replace(case, tensors=case.without(name)))


def _written_transposed(out: torch.Tensor) -> torch.Tensor | None:
    """The same memory, read as bshd if it is bhsd, and the other way round."""
    batch, heads, rows, dim = out.shape
    if out.is_contiguous():
        return out.view(batch, rows, heads, dim).transpose(1, 2)
    return out.transpose(1, 2).view(out.shape) if out.transpose(1, 2).is_contiguous() else None
