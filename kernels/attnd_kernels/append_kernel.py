"""Writes the new tokens of many sequences, of any shapes and dtypes, to their pages.

One launch copies all that is stored as it came, and another quantises the rest.
"""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from attnd_kernels.appends import Append
from attnd_kernels.backends.gpu import fp8
from attnd_kernels.backends.gpu.compiler import Kernel, current_stream
from attnd_kernels.backends.gpu.staging import ring_for
from attnd_kernels.backends.gpu.work import pointer, vector_pointer
from attnd_kernels.spec.kv_layout import PAGE_TOKENS, ROW_ALIGN, UNIT

# A run is one stored part of consecutive tokens that go to one page. It is described by a row of int64.
SOURCE, TARGET, HEAD_STRIDE, ROW_STRIDE, ROW_BYTES, HEADS, ROWS = (tl.constexpr(n) for n in range(7))
FIELDS = tl.constexpr(7)
# A run to quantise also says where its scales go, how many values a row has, and the source's dtype.
SCALES, WIDTH, DTYPE = (tl.constexpr(n) for n in range(7, 10))
FP8_FIELDS = tl.constexpr(10)

_RUN, _FP8_RUN = struct.Struct(f"<{FIELDS.value}q"), struct.Struct(f"<{FP8_FIELDS.value}q")

BLOCK = 256  # vectors of 16 bytes that a program moves at once
LONG_RUN_PROGRAMS = 16  # programs for each run, once some run is long


class Appender:
    def __init__(self, device: torch.device) -> None:
        self._device, signature = device, {"runs": "i64", "programs_per_run": "i32"}
        self.kernel = Kernel(_append, signature, {"BLOCK": BLOCK, "PAGE_TOKENS": PAGE_TOKENS})
        constants = {"VECTORS": 16, "COLUMNS": 128, "ALIGN": ROW_ALIGN, "PAGE_TOKENS": PAGE_TOKENS}
        self.fp8_kernel = Kernel(_append_fp8, signature, constants)
        self.kernels = self.kernel, self.fp8_kernel

    def __call__(self, appends: Sequence[Append]) -> None:
        copied, quantised, programs_per_run = [], [], 1
        for tokens, sequence, table, start, length, skipped in appends:
            pages, layout, heads = tokens.pages, tokens.pages.layout, tokens.pages.shape.kv_heads
            if length * layout.token_bytes > 2 * 16 * BLOCK * LONG_RUN_PROGRAMS:
                programs_per_run = LONG_RUN_PROGRAMS
            while length:
                index, row = divmod(start, PAGE_TOKENS)
                rows, page = min(length, PAGE_TOKENS - row), pages.address + table.item(index) * UNIT
                for name, (_, address, (sequence_stride, head_stride, row_stride)) in tokens.sources.items():
                    _, _, width, row_bytes, offset = layout.parts[name]
                    source = address + sequence * sequence_stride + skipped * row_stride
                    run = (
                        source,
                        page + offset + row * row_bytes,
                        head_stride,
                        row_stride,
                        row_bytes,
                        heads,
                        rows,
                    )
                    if scale := layout.scale_of(name):
                        scales = page + scale.offset + row * scale.row_bytes
                        quantised.append(_FP8_RUN.pack(*run, scales, width, fp8.DTYPES[pages.shape.dtype]))
                    else:
                        copied.append(_RUN.pack(*run))
                start, length, skipped = start + rows, length - rows, skipped + rows
        for kernel, runs in (self.kernel, copied), (self.fp8_kernel, quantised):
            if runs:
                kernel.load(self._device)
                stream = current_stream(self._device)
                address, _owner = ring_for(self._device, stream).send(b"".join(runs))
                kernel.launch(len(runs) * programs_per_run, stream, address, programs_per_run)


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


@triton.jit
def _append_fp8(
    runs: tl.tensor,
    programs_per_run: tl.tensor,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
) -> None:
    """Takes VECTORS of a run's keys or values at a time, and reads them twice: first for their scales."""
    run = pointer(runs, tl.int64) + (tl.program_id(0) // programs_per_run).to(tl.int64) * FP8_FIELDS
    rows, width = tl.load(run + ROWS).to(tl.int32), tl.load(run + WIDTH).to(tl.int32)
    row_bytes = (
        tl.load(run + ROW_BYTES).to(tl.int32) // 16 * 16
    )  # tells the compiler that it is whole vectors
    vectors = tl.load(run + HEADS).to(tl.int32) * rows
    for first in range(tl.program_id(0) % programs_per_run * VECTORS, vectors, programs_per_run * VECTORS):
        vector = first + tl.arange(0, VECTORS)
        head, row, live = (vector // rows).to(tl.int64), vector % rows, vector < vectors
        source = tl.load(run + SOURCE) + head * tl.load(run + HEAD_STRIDE) + row * tl.load(run + ROW_STRIDE)
        slot, padded = head * PAGE_TOKENS + row, tl.cdiv(width, ALIGN) * ALIGN

        largest = tl.zeros((VECTORS,), tl.int32)
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            values = _load_floats(run, source, column, live[:, None] & (column < padded))
            largest = tl.maximum(largest, tl.max(fp8.magnitude_bits(values), 1))
        tl.store(pointer(tl.load(run + SCALES), tl.float32) + slot, fp8.scale_for(largest), mask=live)

        target = vector_pointer(tl.load(run + TARGET) + slot * row_bytes, tl.uint8)[:, None]
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            values = _load_floats(run, source, column, live[:, None] & (column < padded))
            stored = tl.where(column < width, fp8.quantise(values, largest[:, None]), 0)
            tl.store(target + column, stored, mask=live[:, None] & (column < row_bytes))


@triton.jit
def _load_floats(run: tl.tensor, rows: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Some columns of the source's rows, as float32."""
    dtype = tl.load(run + DTYPE)
    if dtype == fp8.FLOAT32:
        values = tl.load(vector_pointer(rows, tl.float32)[:, None] + column, mask=inside, other=0.0)
    elif dtype == fp8.FLOAT16:
        values = tl.load(vector_pointer(rows, tl.float16)[:, None] + column, mask=inside, other=0.0).to(
            tl.float32
        )
    else:  # a bfloat16 is the upper half of a float32
        bits = tl.load(vector_pointer(rows, tl.uint16)[:, None] + column, mask=inside, other=0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values
