"""Lays out shared memory and hands each warp its role. One program stays on each multiprocessor."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from attnd_kernels.backends.hopper.compute import compute
from attnd_kernels.backends.hopper.loaders import load_keys, load_queries, load_values
from attnd_kernels.backends.hopper.ptx import declare_vote, let_next_kernel_start
from attnd_kernels.backends.hopper.rings import Shared, make_barriers, tile_buffers, tile_ring
from attnd_kernels.backends.hopper.tasks import schedule, task_ring


@gluon.jit
def hopper_kernel(
    tables: gl.tuple,
    bases: gl.tuple,
    count: gl.tensor,
    counter: gl.tensor,
    busy_groups: gl.tensor,
    q_from: tensor_descriptor,
    q_rest_from: tensor_descriptor,
    k_from: tensor_descriptor,
    k_rest_from: tensor_descriptor,
    v_from: tensor_descriptor,
    v_rest_from: tensor_descriptor,
    bias_from: tensor_descriptor,
    out_to: tensor_descriptor,
    out_rest_to: tensor_descriptor,
    C: gl.constexpr,
) -> None:
    """A descriptor that the configuration does not use is None: Triton cannot pass tuples of them.

    Short queries often fill only the first warpgroup's rows. `busy_groups` then lets the second rest.
    """
    readers = busy_groups if C.short else C.groups
    q_pieces = (q_from, q_rest_from)[: 0 if C.short else len(C.qk_widths)]
    k_pieces = (k_from, k_rest_from)[: len(C.qk_widths)]
    v_pieces = (v_from, v_rest_from)[: len(C.v_widths)]
    out_pieces = (out_to, out_rest_to)[: len(C.v_widths) if C.staged else 0]

    declare_vote()
    if C.short:
        let_next_kernel_start()
    q = tile_ring(tile_buffers(C.element, C.q_slots * C.groups, C.group_rows, C.qk_widths), C.barriers[0], 1)
    k = tile_ring(tile_buffers(C.element, C.k_slots, C.keys, C.qk_widths), C.barriers[1], readers)
    v = tile_ring(tile_buffers(C.element, C.v_slots, C.keys, C.v_widths), C.barriers[2], readers)
    bias, out = (), ()
    if C.dense:
        bias = tile_ring(
            tile_buffers(C.bias_element, C.bias_slots, C.rows, (C.keys,)), C.barriers[3], readers
        )
    if C.staged:
        out = tile_buffers(C.element, C.groups, C.group_rows, C.v_widths)
    shared = Shared(task_ring(), make_barriers(1).index(0), q, k, v, bias, out)
    fence_async_shared()

    gl.warp_specialize(
        (
            (_compute_if_busy, (readers, bases, shared, out_pieces, C)),
            (compute, (bases, shared, out_pieces, 0, C)),
            (schedule, (tables, bases, count, counter, shared, C)),
            (load_keys, (bases, shared, k_pieces, (bias_from,)[: 1 if C.dense else 0], C)),
            (load_values, (bases, shared, v_pieces, C)),
            (load_queries, (bases, shared, q_pieces, C)),
        )[: 3 + C.loaders],
        C.worker_warps,
        C.worker_registers,
    )


@gluon.jit
def _compute_if_busy(
    readers: gl.tensor, bases: gl.tuple, shared: Shared, out_to: gl.tuple, C: gl.constexpr
) -> None:
    if readers > 1 if C.short else True:
        compute(bases, shared, out_to, 1, C)
