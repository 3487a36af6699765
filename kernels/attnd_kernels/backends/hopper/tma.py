"""TMA loads and stores of tiles at any address, through descriptors that never change.

A TMA descriptor usually describes one tensor, which would tie a launch to one request. Ours span the whole
address space: their axes are the address's high bits, its low bits, a tile's rows and its columns. Only the
stride between rows is fixed. Addresses count from an anchor and wrap around at 2^64. The anchor is real
memory because TMA reads near a descriptor's base when it fills out-of-bounds rows with zeros.

The row axis is one tile long. To move fewer rows, a copy starts part of the way down that axis, at an address
moved back by as much. The other rows are then out of bounds: they load as zeros, and are not stored. So
nothing past a sequence's end is ever touched.
"""

from functools import lru_cache

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnd_kernels.backends.gpu import table, triton_compat
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.backend import triton_dtype
from attnd_kernels.backends.gpu.staging import lasting_copy

ANCHOR = gl.constexpr(table.OPERANDS)  # the anchor's address follows the operands' among a launch's bases
LOW_BITS = gl.constexpr(34)  # 2^30 steps of 16 bytes


_anchors: dict[torch.device, torch.Tensor] = {}


def anchor(device: torch.device) -> torch.Tensor:
    """The tensor that addresses count from. Racing threads must get the same one, which `functools.cache`
    does not promise.
    """
    if device not in _anchors:
        _anchors.setdefault(device, lasting_copy(bytes(1 << 18), device))
    return _anchors[device]


@lru_cache(1024)
def descriptor(
    device: torch.device, dtype: str, rows: int, width: int, columns: int, row_stride: int
) -> TensorDescriptor:
    """Describes tiles of `rows` by `width`, whose first `columns` exist. `row_stride` is in bytes."""
    base = anchor(device).view(getattr(torch, dtype))
    block = [1, 1, rows, width]
    shape = [1 << (64 - LOW_BITS.value), 1 << (LOW_BITS.value - 4), rows, columns]
    strides = [stride // base.dtype.itemsize for stride in (1 << LOW_BITS.value, 16, row_stride)]
    layout = gl.NVMMASharedLayout.get_default_for(block, triton_dtype(dtype))
    return TensorDescriptor(base, shape, [*strides, 1], block, layout)


@gluon.jit
def find_rows(work: wk.Work, operand: gl.constexpr, head: gl.tensor, row: gl.tensor) -> gl.tuple:
    """A row's address from the anchor, and the row stride, as `load_rows` and `store_rows` take them."""
    return wk.address(work, operand, head, row) - work.bases[ANCHOR], wk.row_stride(work, operand)


@gluon.jit
def _coordinates(
    descriptor: tma.tensor_descriptor,
    address: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    column: gl.tensor,
) -> gl.tuple:
    height: gl.constexpr = descriptor.block_shape[2]
    skipped = height - gl.minimum(gl.maximum(rows, 0), height)
    address -= skipped * stride
    low = (address >> 4).to(gl.int32) & ((1 << (LOW_BITS - 4)) - 1)
    return (address.to(gl.uint64) >> LOW_BITS).to(gl.int32), low, skipped, column


@gluon.jit
def load_rows(
    descriptors: gl.tuple,
    buffers: gl.tuple,
    stage: gl.tensor,
    full: gl.shared_memory_descriptor,
    address: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    column: gl.tensor,
) -> None:
    """Starts loading at most `rows` rows, and reports to the mbarrier `full`. Each descriptor and buffer
    takes one piece of the head size.
    """
    for piece in gl.static_range(len(descriptors)):
        at = _coordinates(descriptors[piece], address, stride, rows, column)
        tile = buffers[piece].index(stage).reshape(descriptors[piece].block_shape)
        triton_compat.tma_load(descriptors[piece], at, full, tile)
        address += 2 * descriptors[piece].block_shape[3]


@gluon.jit
def store_rows(
    descriptors: gl.tuple,
    buffers: gl.tuple,
    stage: gl.tensor,
    address: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    column: gl.tensor,
) -> None:
    for piece in gl.static_range(len(descriptors)):
        at = _coordinates(descriptors[piece], address, stride, rows, column)
        tile = buffers[piece].index(stage).reshape(descriptors[piece].block_shape)
        triton_compat.tma_store(descriptors[piece], at, tile)
        address += 2 * descriptors[piece].block_shape[3]
