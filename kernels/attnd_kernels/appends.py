"""Writes many requests' new keys and values to their pages at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from attnd_kernels.backends.gpu.operands import operand, vector_rows
from attnd_kernels.pages import PARTS, Pages, PageTable, Part, as_bits
from attnd_kernels.spec.problem import Problem


class NewTokens:
    """A request's k and v, in the form that is copied to pages."""

    def __init__(self, pages: Pages, problem: Problem, k: torch.Tensor, v: torch.Tensor) -> None:
        self.pages = pages
        # Rows are padded to the width that they have in a page.
        self.k = operand(vector_rows(k, problem.layout), problem.layout)
        self.v = operand(vector_rows(v, problem.v_layout), problem.v_layout)
        self.addresses = self.k.address, self.v.address

    def sequence(self, part: Part, index: int, count: int) -> torch.Tensor:
        """The first `count` new tokens of one sequence, as `[count, heads, head size]`."""
        shape = self.pages.shape
        (tensor, _, strides), size = (self.k, shape.head_dim) if part == "k" else (self.v, shape.v_head_dim)
        sequence, head, row = (stride // tensor.element_size() for stride in strides)
        start = int(tensor.storage_offset()) + index * sequence
        return tensor.as_strided((count, shape.kv_heads, size), (row, head, 1), start)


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

    def source(self, part: Part) -> torch.Tensor:
        return self.tokens.sequence(part, self.sequence, self.skipped + self.length)[self.skipped :]

    def is_in_place(self) -> bool:
        """Whether the pages already hold exactly these bits."""
        where = np.arange(self.start, self.start + self.length)
        return all(
            torch.equal(
                as_bits(self.tokens.pages.read(part, self.table, where)),
                as_bits(self.source(part)),
            )
            for part in PARTS
        )


def append_with_torch(appends: Sequence[Append]) -> None:
    for append in appends:
        where = np.arange(append.start, append.start + append.length)
        for part in PARTS:
            append.tokens.pages.write(part, append.table, where, append.source(part))
