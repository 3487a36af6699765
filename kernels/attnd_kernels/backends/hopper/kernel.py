"""The kernel's entry: it lays out shared memory and gives each warp its role. Programs stay on their SMs.

tile scheduler   1 warp        claims work tiles and describes them to the others   tile_scheduler.py
producers        2 or 3 warps  load K (and a dense bias), V and Q with TMA          producers.py
consumers        2 warpgroups  run both GEMMs and the softmax, on 64 rows each      mainloop.py

The two consumers run one copy of the code: see `shared_code.py`. With small tiles a program has only one, and
two or three programs share an SM.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from attnd_kernels.backends.hopper.mainloop import consume
from attnd_kernels.backends.hopper.pipeline import (
    Pipeline,
    SharedStorage,
    make_barriers,
    tile_buffers,
    tile_pipeline,
)
from attnd_kernels.backends.hopper.producers import load_keys, load_queries, load_values
from attnd_kernels.backends.hopper.ptx import (
    declare_own_barrier,
    declare_vote,
    identify_warpgroup,
    launch_dependents,
)
from attnd_kernels.backends.hopper.tile_scheduler import schedule, work_tile_pipeline


@gluon.jit
def hopper_kernel(
    tables: gl.tuple,
    bases: gl.tuple,
    count: gl.tensor,
    dealt: gl.tensor,
    counter: gl.tensor,
    busy_consumers: gl.tensor,
    q_desc: tensor_descriptor,
    q_rest_desc: tensor_descriptor,
    k_desc: tensor_descriptor,
    k_rest_desc: tensor_descriptor,
    v_desc: tensor_descriptor,
    v_rest_desc: tensor_descriptor,
    bias_desc: tensor_descriptor,
    out_desc: tensor_descriptor,
    out_rest_desc: tensor_descriptor,
    C: gl.constexpr,
) -> None:
    """`tables` and `bases` are as in `work.read_work`; `count`, `dealt` and `counter` are as in
    `tile_scheduler.schedule`.

    Each `*_desc` is a TMA descriptor, and `*_rest_desc` is for the second piece of a head size such as 96 =
    64 + 32. One that the configuration does not use is None, since Triton cannot pass tuples of them.

    A split-KV launch often has rows for the first consumer only. `busy_consumers` is then 1, and the second
    consumer exits at once.
    """
    consumers = busy_consumers if C.split_kv else C.consumers
    q_pieces = (q_desc, q_rest_desc)[: 0 if C.split_kv else len(C.qk_widths)]
    k_pieces = (k_desc, k_rest_desc)[: len(C.qk_widths)]
    v_pieces = (v_desc, v_rest_desc)[: len(C.v_widths)]
    out_pieces = (out_desc, out_rest_desc)[: len(C.out_widths)]

    declare_vote()
    declare_own_barrier()
    if C.split_kv:
        launch_dependents()
    q_buffers = tile_buffers(C.element, C.q_stages * C.consumers, C.consumer_rows, C.qk_widths)
    # With packed GQA no producer fills them, so they must have no mbarriers: see `make_barriers`.
    q = Pipeline(q_buffers, (), 0, 0) if C.pack_gqa else tile_pipeline(q_buffers, C.barriers.q, 1)
    k = tile_pipeline(tile_buffers(C.element, C.k_stages, C.keys, C.qk_widths), C.barriers.k, consumers)
    v = tile_pipeline(tile_buffers(C.element, C.v_stages, C.keys, C.v_widths), C.barriers.v, consumers)
    bias, out = (), ()
    if C.dense:
        bias = _bias_pipeline(k.threads, C)
    if C.tma_store:
        out = tile_buffers(C.element, C.consumers, C.consumer_rows, C.out_widths)
    shared = SharedStorage(work_tile_pipeline(C), make_barriers(1).index(0), q, k, v, bias, out)
    fence_async_shared()

    gl.warp_specialize(
        (
            (_consume_if_busy, (consumers, bases, shared, out_pieces, C, True)),
            (_consume_if_busy, (consumers, bases, shared, out_pieces, C, C.consumers == 1)),
            (schedule, (tables, bases, count, dealt, counter, shared, C)),
            (load_keys, (bases, shared, k_pieces, (bias_desc,)[: 1 if C.dense else 0], C)),
            (load_values, (bases, shared, v_pieces, C)),
            (load_queries, (bases, shared, q_pieces, C)),
        )[2 - C.consumers : 3 + C.producers],
        C.worker_warps,
        C.worker_registers,
    )


@gluon.jit
def _bias_pipeline(threads: gl.tensor, C: gl.constexpr) -> Pipeline:
    buffers = tile_buffers(C.bias_element, C.bias_stages * C.consumers, C.consumer_rows, (C.keys,))
    return Pipeline(buffers, make_barriers(C.bias_stages), C.barriers.bias, threads)


@gluon.jit
def _consume_if_busy(
    consumers: gl.tensor,
    bases: gl.tuple,
    shared: SharedStorage,
    out_desc: gl.tuple,
    C: gl.constexpr,
    HAS_CODE: gl.constexpr,
) -> None:
    """The second consumer has no code of its own: `shared_code.py` sends its warps to the first's."""
    if HAS_CODE:
        consumer = identify_warpgroup() if C.consumers > 1 else 0
        if consumer < consumers if C.split_kv else True:
            consume(bases, shared, out_desc, consumer, C)
