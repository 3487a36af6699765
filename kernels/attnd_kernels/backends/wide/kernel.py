"""Attention for head size 512 and a tail of 64, in Gluon. It reads the tables of `decode`.

The float32 output of 64 rows fills half of an SM's registers, so two warpgroups share it by columns.

first consumer    QK, the softmax, and PV for columns 0 to 255                         consumers.py
second consumer   PV for the other 256, with weights that come through shared memory   consumers.py
producer          copies keys, and widens those in fp8                                 producer.py

The producer copies row by row with `cp.async`, not with TMA, so it gathers listed keys as it does any others.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnd_kernels.backends.decode import entries, records, storage
from attnd_kernels.backends.decode import rows as qr
from attnd_kernels.backends.gpu import triton_compat
from attnd_kernels.backends.hopper.ptx import declare_vote, launch_dependents
from attnd_kernels.backends.wide.consumers import SCORES, score_and_sum, sum_second_half
from attnd_kernels.backends.wide.producer import produce
from attnd_kernels.backends.wide.shared import allocate

LAUNCH_REGISTERS = 168  # for each thread, before `setmaxnreg` moves them between roles
_APPENDED = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0]))  # a warp for each token


@gluon.jit
def wide_kernel(tables: gl.tuple, scratch: gl.tuple, first: gl.tensor, C: gl.constexpr) -> None:
    """The arguments are those of `decode_kernel`."""
    declare_vote()
    launch_dependents()
    work, split, scratch_row = entries.read_assignment(tables, first + gl.program_id(0), C)
    rows, shared = qr.find(work, gl.arange(0, C.rows, gl.SliceLayout(1, SCORES)), C), allocate(C)
    span = gl.load(work.sequence + records.SPLIT_TILES)
    begin, end = split * span, gl.minimum((split + 1) * span, qr.count_key_tiles(rows.walk, C))
    if not C.listed:
        tokens = gl.arange(0, 4, gl.SliceLayout(1, _APPENDED))
        dim = gl.arange(0, C.width, gl.SliceLayout(0, _APPENDED))[None, :]
        tail_dim = gl.arange(0, C.tail, gl.SliceLayout(0, _APPENDED))[None, :] if C.tail else dim
        count = qr.count_to_append(rows.walk, end, C)
        storage.append(work, storage.find_source(work, C), count, tokens, dim, tail_dim, C)
    triton_compat.barrier()

    partial_at, stats_at = scratch[0] + scratch_row * (4 * C.width), scratch[1] + scratch_row * 8
    gl.warp_specialize(
        (
            (score_and_sum, (shared, rows, begin, end, partial_at, stats_at, C)),
            (sum_second_half, (shared, work, end - begin, partial_at, C)),
            (produce, (shared, rows.walk, begin, end, C)),
        ),
        (4, 4),
        (160, 112) if C.fp8 else (168, 96),  # their registers; the first consumer gets the rest
    )
