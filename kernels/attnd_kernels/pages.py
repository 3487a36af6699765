"""Keys and values that lie in the pages of a pool of memory.

A page holds PAGE_TOKENS tokens of one layer: K as `[heads, tokens, head size]`, then V likewise. Pages of
any shape share one pool, so a page is named by where it starts, in units. A sequence is a table of those.
"""

import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.ranges import Ints

PAGE_TOKENS = 128  # a whole number of any kernel's key tiles
UNIT = 4096  # bytes
ROW_ALIGN = 8  # elements: rows are whole vectors, padded with zeros

PageTable = NDArray[np.int32]
Positions = TypeVar("Positions", int, Ints)
Part = Literal["k", "v"]
PARTS: tuple[Part, Part] = "k", "v"

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Gap(NamedTuple):
    """The pages that a window has freed, which a sequence's table leaves out. Their keys read as zeros."""

    first: int = 0
    pages: int = 0

    def close(self, tokens: Positions) -> Positions:
        """Where kept tokens stand in the table, which is further down for those after the gap."""
        return tokens - (tokens >= self.first * PAGE_TOKENS) * self.pages * PAGE_TOKENS


NO_GAP = Gap()
GAP = struct.Struct("<2i")


class Pages:
    """A pool's memory, seen as pages of one shape. `k[n]` and `v[n]` are the page that starts at unit `n`."""

    def __init__(self, memory: torch.Tensor, shape: CacheShape) -> None:
        self.shape, self.address = shape, memory.data_ptr()
        elements = memory.view(getattr(torch, shape.dtype))
        size, rows = elements.element_size(), shape.kv_heads * PAGE_TOKENS
        k_width, v_width = (-(-n // ROW_ALIGN) * ROW_ALIGN for n in (shape.head_dim, shape.v_head_dim))
        self.units = -(-rows * (k_width + v_width) * size // UNIT)  # of one page
        self.row_bytes = k_width * size, v_width * size
        self.token_bytes = shape.kv_heads * sum(self.row_bytes)
        count = max(len(memory) // UNIT - self.units + 1, 0)

        def part(width: int, offset: int) -> torch.Tensor:
            sizes = count, shape.kv_heads, PAGE_TOKENS, width
            strides = UNIT // size, PAGE_TOKENS * width, width, 1
            return elements.as_strided(sizes, strides, offset if count else 0)

        self.k, self.v = part(k_width, 0), part(v_width, rows * k_width)

    def read(self, part: Part, table: PageTable, tokens: Ints) -> torch.Tensor:
        """Gathers the tokens at these positions, as `[tokens, heads, head size]`."""
        pages, size = self._part(part)
        page, row = self._places(table, tokens)
        return as_bits(pages)[page, :, row, :size].view(pages.dtype)

    def write(self, part: Part, table: PageTable, tokens: Ints, values: torch.Tensor) -> None:
        """Scatters `[tokens, heads, head size]` to these positions."""
        pages, size = self._part(part)
        page, row = self._places(table, tokens)
        values = as_bits(values)
        if size < pages.shape[3]:
            values = torch.nn.functional.pad(values, (0, pages.shape[3] - size))
        as_bits(pages)[page, :, row] = values

    def runs(self, part: Part, table: PageTable, span: slice, gap: Gap = NO_GAP) -> list[torch.Tensor]:
        """Views of a span of tokens: `[heads, tokens, head size]` for each page that it touches."""
        pages, size = self._part(part)
        first, stop, resumed = span.start // PAGE_TOKENS, pages_for(span.stop), gap.first + gap.pages
        narrow = pages[..., :size]
        runs = [narrow[unit] for unit in table[first : min(stop, gap.first)].tolist()]
        if (freed := min(stop, resumed) - max(first, gap.first)) > 0:
            runs += [pages.new_zeros(()).expand(narrow.shape[1:])] * freed
        runs += [
            narrow[unit]
            for unit in table[gap.first :][max(first - resumed, 0) : max(stop - resumed, 0)].tolist()
        ]
        runs[-1] = runs[-1][:, : (span.stop - 1) % PAGE_TOKENS + 1]
        runs[0] = runs[0][:, span.start % PAGE_TOKENS :]
        return runs

    def _part(self, part: Part) -> tuple[torch.Tensor, int]:
        return (self.k, self.shape.head_dim) if part == "k" else (self.v, self.shape.v_head_dim)

    def _places(self, table: PageTable, tokens: Ints) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.from_numpy(np.stack([table[tokens // PAGE_TOKENS], tokens % PAGE_TOKENS]))
        page, row = places.to(self.k.device)
        return page, row


class Paged(NamedTuple):
    """A request's keys and values in a paged KV cache, in place of the tensors k and v."""

    pages: Pages
    tables: Sequence[PageTable]  # for each sequence, with at least the pages that its length needs
    # Each sequence's first key that `mask_values` covers; None for 0.
    masked_from: Sequence[int] | None = None
    gaps: Sequence[Gap] | None = None  # for each sequence; None if no table has one

    def gap(self, sequence: int) -> Gap:
        return self.gaps[sequence] if self.gaps else NO_GAP

    def kernel_table(self, sequence: int, length: int) -> bytes:
        """A table as the GPU kernels read it: its gap, and then its entries."""
        gap = self.gap(sequence)
        return GAP.pack(*gap) + self.tables[sequence][: pages_for(length) - gap.pages].tobytes()


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, which copy and compare exactly, even where they hold NaN."""
    return tensor.view(_BITS[tensor.element_size()])
