"""Lays out shared memory and hands each warp its role. One program stays on each multiprocessor."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnd_kernels.backends.hopper.compute import compute
from attnd_kernels.backends.hopper.loaders import load_bias, load_queries_and_keys, load_values
from attnd_kernels.backends.hopper.rings import Shared, make_ring, make_tickets, tile_buffers


@gluon.jit
def hopper_kernel(
    tables: gl.tuple,
    bases: gl.tuple,
    count: gl.tensor,
    counter: gl.tensor,
    q_from: gl.tuple,
    k_from: gl.tuple,
    v_from: gl.tuple,
    bias_from: gl.tuple,
    out_to: gl.tuple,
    C: gl.constexpr,
) -> None:
    q = [make_ring(tile_buffers(C.element, C.q_slots, C.group_rows, C.qk_widths), 1) for _ in C.each_group]
    bias, out = (), ()
    if C.dense:
        bias = [
            make_ring(tile_buffers(C.bias_element, C.bias_slots, C.group_rows, (C.keys,)), 1)
            for _ in C.each_group
        ]
    if C.staged:
        out = tile_buffers(C.element, C.groups, C.group_rows, C.v_widths)
    k = make_ring(tile_buffers(C.element, C.kv_slots, C.keys, C.qk_widths), C.groups)
    v = make_ring(tile_buffers(C.element, C.kv_slots, C.keys, C.v_widths), C.groups)
    shared = Shared(make_tickets(C.groups + C.loaders - 1), q, k, v, bias, out)
    fence_async_shared()

    plan = tables, bases, count
    gl.warp_specialize(
        (
            (compute, (plan, shared, out_to, 2, C)),
            (compute, (plan, shared, out_to, 1, C)),
            (compute, (plan, shared, out_to, 0, C)),
            (load_queries_and_keys, (plan, counter, shared, q_from, k_from, C)),
            (load_values, (plan, shared, v_from, C)),
            (load_bias, (plan, shared, bias_from, C)),
        )[3 - C.groups : 3 + C.loaders],
        C.worker_warps,
        C.worker_registers,
    )
