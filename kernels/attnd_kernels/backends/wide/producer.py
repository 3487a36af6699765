"""The producer warpgroup: it finds each key in the page table, and copies it to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnd_kernels.backends.decode import rows as qr
from attnd_kernels.backends.decode import storage
from attnd_kernels.backends.decode.storage import Keys, Rows, Source
from attnd_kernels.backends.gpu import fp8
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.wide import shared as sm
from attnd_kernels.backends.wide.shared import COPIED, HALF, SharedStorage


@gluon.jit
def produce(
    shared: SharedStorage, walk: qr.KeyWalk, begin: gl.tensor, end: gl.tensor, C: gl.constexpr
) -> None:
    source = storage.find_source(walk.work, C)
    for n in range(end - begin):
        first, offset, exists = qr.tile_keys(
            walk, begin + n, gl.arange(0, C.keys, gl.SliceLayout(1, COPIED)), C
        )
        keys, step = storage.find_each(source, first + offset, exists), n if C.latent else 2 * n
        if C.fp8:
            _widen_main(shared, source, keys, step, C)
        else:
            _copy_main(shared, source.k, keys, step, C)
        if C.tail:
            starts = storage.row_addresses(source.tail, keys)
            sm.copy_rows(shared.tails.index(step & 1), starts, keys.is_read, 0, source.tail.width)
        sm.producer_commit(shared, step)
        if not C.latent:
            _copy_main(shared, source.v, keys, step + 1, C)
            sm.producer_commit(shared, step + 1)


@gluon.jit
def _copy_main(shared: SharedStorage, rows: Rows, keys: Keys, step: gl.tensor, C: gl.constexpr) -> None:
    starts = storage.row_addresses(rows, keys)
    sm.producer_acquire(step, C)
    for half in gl.static_range(2):
        sm.copy_rows(sm.half_of(shared, step, half), starts, keys.is_read, half * HALF, rows.width)


@gluon.jit
def _widen_main(shared: SharedStorage, source: Source, keys: Keys, step: gl.tensor, C: gl.constexpr) -> None:
    """Loads fp8 into registers while the stage is still in use, and then stores it there times its scales."""
    starts = wk.vector_pointer(storage.row_addresses(source.k, keys), gl.uint8)[:, None]
    width = gl.where(keys.is_read, 2 * source.k.width, 0)[:, None] // 8 * 8
    scales = gl.load(storage.scale_pointers(source.k_scales, keys), mask=keys.is_read, other=0.0)[:, None]
    dim = gl.arange(0, HALF, gl.SliceLayout(0, COPIED))[None, :]
    stored = [gl.load(starts + (first + dim), mask=first + dim < width, other=0) for first in (0, HALF)]
    sm.producer_acquire(step, C)
    for half in gl.static_range(2):
        sm.half_of(shared, step, half).store(
            (fp8.widen(stored[half], True).to(gl.float32) * scales).to(C.dtype)
        )
    fence_async_shared()
