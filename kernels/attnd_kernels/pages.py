"""Keys and values that lie in the pages of a pool of memory. `spec/kv_layout.py` says what a page holds.

Pages of any shape share one pool, so a page is named by where it starts, in units. A sequence is a table of
those.
"""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.kv_layout import PAGE_TOKENS as PAGE_TOKENS
from attnd_kernels.spec.kv_layout import UNIT as UNIT
from attnd_kernels.spec.kv_layout import KVLayout, PartName
from attnd_kernels.spec.kv_layout import pages_for as pages_for
from attnd_kernels.spec.ranges import Ints

PageTable = NDArray[np.int32]
Positions = TypeVar("Positions", int, Ints)

_ALL = slice(None)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    """A pool's memory, seen as pages of one shape.

    `parts[name][n]` is that part of the page that starts at unit `n`, as `[heads, tokens, padded width]`.
    """

    def __init__(self, memory: torch.Tensor, shape: CacheShape) -> None:
        self.shape, self.layout, self.address = shape, KVLayout.of(shape), memory.data_ptr()
        self.units, self.token_bytes = self.layout.page_units, self.layout.token_bytes
        count = max(len(memory) // UNIT - self.units + 1, 0)
        self.parts: dict[PartName, torch.Tensor] = {}
        for name, dtype, _, row_bytes, offset in self.layout.parts.values():
            elements = memory.view(getattr(torch, dtype))
            size = elements.element_size()
            sizes = count, shape.kv_heads, PAGE_TOKENS, row_bytes // size
            strides = UNIT // size, PAGE_TOKENS * row_bytes // size, row_bytes // size, 1
            self.parts[name] = elements.as_strided(sizes, strides, offset // size if count else 0)
        self.k = self.parts["k"]
        self.v = self.parts.get("v", self.k)  # with `v_from_k`, a value is the start of its key's row

    def read(self, part: PartName, table: PageTable, tokens: Ints, heads: slice = _ALL) -> torch.Tensor:
        """Gathers one part of the tokens at these positions as it is stored: `[tokens, heads, width]`."""
        pages, (page, row) = self.parts[part], self._places(table, tokens)
        return as_bits(pages)[page, heads, row, : self.layout.parts[part].width].view(pages.dtype)

    def write(self, part: PartName, table: PageTable, tokens: Ints, values: torch.Tensor) -> None:
        """Scatters what `read` gives to these positions. Only the bits of `values` count, not its dtype."""
        pages, (page, row) = self.parts[part], self._places(table, tokens)
        values = as_bits(values)
        if padding := pages.shape[3] - self.layout.parts[part].width:
            values = torch.nn.functional.pad(values, (0, padding))
        as_bits(pages)[page, :, row] = values

    def gather(
        self, table: PageTable, tokens: Ints, dtype: torch.dtype, gap: Gap = NO_GAP, heads: slice = _ALL
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values that attention is over at these positions: `[tokens, heads, head size]`."""
        page = tokens // PAGE_TOKENS
        kept = np.flatnonzero((page < gap.first) | (page >= gap.first + gap.pages))

        def copied(part: PartName, exact: torch.dtype) -> torch.Tensor:
            found = self.read(part, table, gap.close(tokens[kept]), heads).to(exact)
            if len(kept) == len(tokens):
                return found
            whole = found.new_zeros((len(tokens), *found.shape[1:]))
            return whole.index_copy_(0, torch.from_numpy(kept).to(found.device), found)

        return self._attended(copied, dtype)

    def copy_spans(
        self, table: PageTable, heads: slice, spans: Sequence[slice], dtype: torch.dtype, gap: Gap = NO_GAP
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `gather`, for some heads and spans of tokens end to end: `[heads, tokens, head size]`."""

        def copied(part: PartName, exact: torch.dtype) -> torch.Tensor:
            runs = [run[heads] for span in spans for run in self.runs(part, table, span, gap)]
            lengths, (count, _, width) = [run.shape[1] for run in runs], runs[0].shape
            whole = runs[0].new_empty((count, sum(lengths), width), dtype=exact)
            for place, run in zip(whole.split(lengths, 1), runs, strict=True):
                place.copy_(run)
            return whole

        return self._attended(copied, dtype)

    def runs(self, part: PartName, table: PageTable, span: slice, gap: Gap = NO_GAP) -> list[torch.Tensor]:
        """Views of a span of tokens: `[heads, tokens, width]` for each page that it touches."""
        first, stop, resumed = span.start // PAGE_TOKENS, pages_for(span.stop), gap.first + gap.pages
        narrow = self.parts[part][..., : self.layout.parts[part].width]
        runs = [narrow[unit] for unit in table[first : min(stop, gap.first)].tolist()]
        if (freed := min(stop, resumed) - max(first, gap.first)) > 0:
            runs += [narrow.new_zeros(()).expand(narrow.shape[1:])] * freed
        runs += [
            narrow[unit]
            for unit in table[gap.first :][max(first - resumed, 0) : max(stop - resumed, 0)].tolist()
        ]
        runs[-1] = runs[-1][:, : (span.stop - 1) % PAGE_TOKENS + 1]
        runs[0] = runs[0][:, span.start % PAGE_TOKENS :]
        return runs

    def _attended(
        self, copy: Callable[[PartName, torch.dtype], torch.Tensor], dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V from their stored parts. `copy` gives a new tensor of one part in a dtype."""

        def scaled(part: PartName, scale: PartName) -> torch.Tensor:
            if scale not in self.parts:
                return copy(part, dtype)
            exact = torch.promote_types(dtype, torch.float32)
            return copy(part, exact).mul_(copy(scale, exact)).to(dtype)

        k = scaled("k", "k_scale")
        if "k_rotary" in self.parts:
            k = torch.cat([k, copy("k_rotary", dtype)], -1)
        return k, scaled("v", "v_scale") if "v" in self.parts else k[..., : self.shape.v_head_dim]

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
