"""Copies the new tokens of many sequences, of any shapes and dtypes, to their pages in one launch."""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from attnd_kernels.appends import Append
from attnd_kernels.backends.gpu.compiler import Kernel, current_stream
from attnd_kernels.backends.gpu.staging import ring_for
from attnd_kernels.backends.gpu.work import pointer, vector_pointer
from attnd_kernels.pages import PAGE_TOKENS, UNIT

# A run is consecutive tokens of K, or of V, that go to one page. It is described by a row of int64.
SOURCE, TARGET, HEAD_STRIDE, ROW_STRIDE, ROW_BYTES, HEADS, ROWS = (tl.constexpr(n) for n in range(7))
FIELDS = tl.constexpr(7)
_RUNS = struct.Struct(f"<{2 * FIELDS.value}q")  # a run of K, then the same tokens' run of V

BLOCK = 256  # vectors of 16 bytes that a program moves at once
LONG_RUN_PROGRAMS = 16  # programs for each run, once some run is long


class Appender:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        constants = {"BLOCK": BLOCK, "PAGE_TOKENS": PAGE_TOKENS}
        self.kernel = Kernel(_append, {"runs": "i64", "programs_per_run": "i32"}, constants)

    def __call__(self, appends: Sequence[Append]) -> None:
        runs, programs_per_run = [], 1
        for tokens, sequence, table, start, length, skipped in appends:
            pages, (k_from, v_from) = tokens.pages, tokens.addresses
            heads, (k_bytes, v_bytes) = pages.shape.kv_heads, pages.row_bytes
            (k_sequence, k_head, k_row), (v_sequence, v_head, v_row) = tokens.k.strides, tokens.v.strides
            k_from += sequence * k_sequence + skipped * k_row
            v_from += sequence * v_sequence + skipped * v_row
            if length * heads * k_bytes > 16 * BLOCK * LONG_RUN_PROGRAMS:
                programs_per_run = LONG_RUN_PROGRAMS
            while length:
                page, row = divmod(start, PAGE_TOKENS)
                rows, k_page = min(length, PAGE_TOKENS - row), pages.address + table.item(page) * UNIT
                v_page = k_page + heads * PAGE_TOKENS * k_bytes
                k_run = k_from, k_page + row * k_bytes, k_head, k_row, k_bytes, heads, rows
                v_run = v_from, v_page + row * v_bytes, v_head, v_row, v_bytes, heads, rows
                runs.append(_RUNS.pack(*k_run, *v_run))
                k_from, v_from = k_from + rows * k_row, v_from + rows * v_row
                start, length = start + rows, length - rows
        if not runs:
            return
        self.kernel.load(self._device)
        stream = current_stream(self._device)
        address, _owner = ring_for(self._device, stream).send(b"".join(runs))
        self.kernel.launch(2 * len(runs) * programs_per_run, stream, address, programs_per_run)


@triton.jit
def _append(
    runs: tl.tensor, programs_per_run: tl.tensor, BLOCK: tl.constexpr, PAGE_TOKENS: tl.constexpr
) -> None:
    run = pointer(runs, tl.int64) + (tl.program_id(0) // programs_per_run).to(tl.int64) * FIELDS
    row_bytes, rows = tl.load(run + ROW_BYTES), tl.load(run + ROWS).to(tl.int32)
    row_vectors = (row_bytes // 16).to(tl.int32)
    vectors = tl.load(run + HEADS).to(tl.int32) * rows * row_vectors
    word = tl.arange(0, 4)[None, :]
    for first in range(tl.program_id(0) % programs_per_run * BLOCK, vectors, programs_per_run * BLOCK):
        vector = first + tl.arange(0, BLOCK)
        head, row = (vector // row_vectors // rows).to(tl.int64), vector // row_vectors % rows
        offset, inside = vector % row_vectors * 16, (vector < vectors)[:, None]
        source = tl.load(run + SOURCE) + head * tl.load(run + HEAD_STRIDE) + row * tl.load(run + ROW_STRIDE)
        target = tl.load(run + TARGET) + (head * PAGE_TOKENS + row) * row_bytes
        words = tl.load(vector_pointer(source + offset, tl.int32)[:, None] + word, mask=inside)
        tl.store(vector_pointer(target + offset, tl.int32)[:, None] + word, words, mask=inside)
