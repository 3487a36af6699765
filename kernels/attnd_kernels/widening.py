"""Turns the fp8 pages that a request sees into pages of its own dtype, for the kernels that read only those.

Those kernels take many rows, so their arithmetic costs far more than this one pass over the keys.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from attnd_kernels.backends.gpu import fp8
from attnd_kernels.backends.gpu.compiler import Kernel, current_stream
from attnd_kernels.backends.gpu.work import pointer, vector_pointer
from attnd_kernels.pages import Paged, Pages, PageTable
from attnd_kernels.spec import kv_layout
from attnd_kernels.spec.kv_layout import KVLayout, pages_for
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import key_span

ROWS = 32  # of a page's head, for each program
_SIGNATURE = {"units": "i64", "stored": ("i64",) * 3, "wide": ("i64",) * 3, "sizes": ("i32",) * 3}


class Widening(NamedTuple):
    source: Pages
    units: torch.Tensor  # of the source's pages, in their order in `paged`
    paged: Paged  # what a kernel is to read, once `Widener.fill` has run


class Widener:
    def __init__(self, device: torch.device, capability: int) -> None:
        constants = {"ROWS": ROWS, "COLUMNS": 128, "HARDWARE": capability >= fp8.LEAST_CAPABILITY}
        self._device, self.kernel = device, Kernel(_widen, _SIGNATURE, constants)

    def prepare(self, problem: Problem, paged: Paged) -> Widening:
        """Allocates the wide pages. One that several sequences share is widened once."""
        seen = [_seen_entries(problem, paged, index) for index in range(problem.batch)]
        wanted = [table[entries] for table, entries in zip(paged.tables, seen, strict=True)]
        units = np.unique(np.concatenate([np.empty(0, np.int32), *wanted]))
        layout = KVLayout.of(paged.pages.shape._replace(storage_dtype=None))
        memory = torch.empty(max(len(units), 1) * layout.page_bytes, dtype=torch.uint8, device=self._device)
        tables = [np.zeros_like(table) for table in paged.tables]
        for table, entries, its_units in zip(tables, seen, wanted, strict=True):
            table[entries] = np.searchsorted(units, its_units) * layout.page_units
        wide = paged._replace(pages=Pages(memory, layout.shape), tables=tables)
        return Widening(paged.pages, torch.from_numpy(units).to(self._device), wide)

    def fill(self, widening: Widening) -> None:
        source, units, wide = widening.source, widening.units, widening.paged.pages
        if not len(units):
            return
        self.kernel.load(self._device)
        heads, parts = source.shape.kv_heads, source.layout.parts
        programs = len(units) * heads * kv_layout.PAGE_TOKENS // ROWS
        for name, target in wide.layout.parts.items():
            part, scale = parts[name], source.layout.scale_of(name)
            assert scale
            self.kernel.launch(
                programs,
                current_stream(self._device),
                units.data_ptr(),
                (source.address + part.offset, source.address + scale.offset, part.row_bytes),
                (wide.address + target.offset, wide.layout.page_bytes, target.row_bytes),
                (heads, wide.parts[name].shape[3], fp8.DTYPES[wide.shape.dtype]),
            )
        if rotary := parts.get("k_rotary"):
            columns = slice(parts["k"].width, wide.shape.head_dim)
            wide.k[:: wide.units, :, :, columns] = source.parts["k_rotary"][units, :, :, : rotary.width]


def _seen_entries(problem: Problem, paged: Paged, index: int) -> PageTable:
    """The entries of a sequence's table whose pages hold a key that its structured mask shows."""
    sq, sk, *_, sinks = one = tuple(field.item(index) for field in problem.ranges)
    start, stop = key_span(one) if sq else (0, 0)
    if problem.sparse and "key_indices" in problem.sparse.tensors:
        start, stop = 0, sk  # a listed key is read even if it is hidden
    gap, entry = paged.gap(index), np.arange(len(paged.tables[index]))
    page = entry + (entry >= gap.first) * gap.pages
    is_seen = (page < pages_for(stop)) & (
        (page >= start // kv_layout.PAGE_TOKENS) | (page < pages_for(sinks))
    )
    return np.flatnonzero(is_seen).astype(np.int32)


@triton.jit
def _widen(
    units: tl.tensor,
    stored: tl.tuple,
    wide: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """Widens ROWS rows of K or of V. Columns that the stored rows lack are zeros."""
    values_at, scales_at, stored_bytes = stored
    wide_at, page_bytes, wide_bytes = wide
    heads, width, dtype = sizes
    runs = heads * (kv_layout.PAGE_TOKENS // ROWS)
    index, row = tl.program_id(0) // runs, (tl.program_id(0) % runs * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    page = tl.load(pointer(units, tl.int32) + index).to(tl.int64) * kv_layout.UNIT
    scale = tl.load(pointer(scales_at + page, tl.float32) + row)[:, None]
    source = vector_pointer(values_at + page + row * stored_bytes, tl.uint8)[:, None]
    target = wide_at + index.to(tl.int64) * page_bytes + row * wide_bytes
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        values = fp8.widen(tl.load(source + column, mask=column < stored_bytes // 16 * 16, other=0), HARDWARE)
        values, inside = values.to(tl.float32) * scale, column < width // 8 * 8
        if dtype == fp8.FLOAT32:
            tl.store(vector_pointer(target, tl.float32)[:, None] + column, values, mask=inside)
        elif dtype == fp8.FLOAT16:
            tl.store(vector_pointer(target, tl.float16)[:, None] + column, values.to(tl.float16), mask=inside)
        else:
            tl.store(
                vector_pointer(target, tl.bfloat16)[:, None] + column, values.to(tl.bfloat16), mask=inside
            )
