"""Writes many requests' new keys and values to their pages at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.gpu.operands import Operand, operand, vector_rows
from attnd_kernels.pages import Pages, PageTable, as_bits
from attnd_kernels.spec.kv_layout import FP8_MAX, FP8_NAN, LEAST_SCALE, PartName
from attnd_kernels.spec.problem import Problem


class NewTokens:
    """A request's k and v, cut into the parts that pages store. With `v_from_k`, v is not read."""

    def __init__(
        self, pages: Pages, problem: Problem, k: torch.Tensor, v: torch.Tensor | None = None
    ) -> None:
        self.pages, parts = pages, pages.layout.parts
        # The source of every part but the scales, not yet quantised. Zeros pad its rows to whole vectors.
        self.sources: dict[PartName, Operand] = {}
        if "k_rotary" in parts:
            widths = [parts["k"].width, parts["k_rotary"].width]
            k, rotary = torch.split(k, widths, problem.layout.index("d"))
            self._add("k_rotary", rotary, problem.layout)
        self._add("k", k, problem.layout)
        if "v" in parts:
            assert v is not None
            self._add("v", v, problem.v_layout)

    def sequence(self, part: PartName, index: int, count: int) -> torch.Tensor:
        """The first `count` new tokens of one sequence, as `[count, heads, width]`."""
        (tensor, _, strides), layout = self.sources[part], self.pages.layout
        sequence, head, row = (stride // tensor.element_size() for stride in strides)
        start = int(tensor.storage_offset()) + index * sequence
        sizes = count, layout.shape.kv_heads, layout.parts[part].width
        return tensor.as_strided(sizes, (row, head, 1), start)

    def _add(self, part: PartName, tensor: torch.Tensor, layout: str) -> None:
        self.sources[part] = operand(vector_rows(tensor, layout), layout)


class Append(NamedTuple):
    """One sequence's new tokens, and where they go."""

    tokens: NewTokens
    sequence: int  # its index; or its first token where sequences are packed
    table: PageTable
    start: int
    length: int
    skipped: int = 0  # how many of the sequence's new tokens come before these

    def part(self, first: int, length: int) -> "Append":
        return self._replace(start=self.start + first, length=length, skipped=self.skipped + first)

    def source(self, part: PartName) -> torch.Tensor:
        return self.tokens.sequence(part, self.sequence, self.skipped + self.length)[self.skipped :]

    def stored(self) -> Iterator[tuple[PartName, torch.Tensor]]:
        """Each part as the pages are to hold it."""
        for part in self.tokens.sources:
            if scale := self.tokens.pages.layout.scale_of(part):
                yield from zip((part, scale.name), quantise(self.source(part)), strict=True)
            else:
                yield part, self.source(part)

    def is_in_place(self) -> bool:
        """Whether the pages already hold exactly the bits that this append would store."""
        pages, where = self.tokens.pages, np.arange(self.start, self.start + self.length)
        return all(
            torch.equal(as_bits(pages.read(part, self.table, where)), as_bits(values))
            for part, values in self.stored()
        )


def append_with_torch(appends: Sequence[Append]) -> None:
    for append in appends:
        where = np.arange(append.start, append.start + append.length)
        for part, values in append.stored():
            append.tokens.pages.write(part, append.table, where, values)


def quantise(vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each vector along the last axis as e4m3 values, and the float32 scale that multiplies them.

    `backends/gpu/fp8.py` gives the same bytes inside the GPU's kernels.
    """
    vectors = vectors.float()
    largest = vectors.abs().amax(-1, keepdim=True)
    is_finite = largest.isfinite()
    # The divisor is a tensor, since on a GPU torch divides by a number by multiplying with its reciprocal.
    scale = (largest / torch.full_like(largest, FP8_MAX)).clamp_(min=LEAST_SCALE).where(is_finite, 1.0)
    stored = (vectors / scale).to(torch.float8_e4m3fn)
    as_bits(stored).masked_fill_(~is_finite, FP8_NAN)
    return stored, scale
