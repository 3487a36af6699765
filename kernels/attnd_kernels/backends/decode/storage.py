"""The two products of a key tile, and the append, for each way in which keys and values are stored.

A key is its main part of `C.width` columns, then perhaps a tail of `C.tail`. Under `C.latent` the main part
is also the value, and is loaded once.

fp8 is loaded as 16-bit pairs, which the tensor cores' loads can transpose and single bytes cannot. In
registers a pair becomes an even and an odd column of float16, and each gets a product of its own. The scales
stay out of the products: a key's multiplies its column of scores, and a value's its column of weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnd_kernels.backends.decode import records
from attnd_kernels.backends.gpu import fp8, table
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.gpu.work import Work
from attnd_kernels.spec import kv_layout


class Rows(NamedTuple):
    """One key head's rows of one stored part, in the page at unit 0 or in a plain tensor."""

    start: tl.tensor
    stride: tl.tensor  # bytes
    width: tl.tensor  # elements, or pairs of fp8


class Source(NamedTuple):
    """Where one key head lies. The compiler drops the parts that a variant does not have."""

    pages: wk.PageTable
    k: Rows
    tail: Rows
    v: Rows
    k_scales: tl.tensor
    v_scales: tl.tensor


class Keys(NamedTuple):
    """The keys of one tile: a run in one page; or under `C.listed`, each with a place of its own."""

    place: wk.KeyLocation
    is_read: tl.tensor  # the others are zeros, whatever the memory holds


class Queries(NamedTuple):
    main: tl.tuple  # one tile; or for fp8, its even and its odd columns
    main_scale: tl.tensor  # for each row: the softmax's scale, times what `main` was divided by
    tail: tl.tensor
    scale: tl.tensor


@triton.jit
def find_source(work: Work, C: tl.constexpr) -> Source:
    head = wk.key_head(work)
    pages = wk.read_pages(work.sequence + records.PAGES, True if C.paged else wk.has(work, table.PAGES))
    k, v = _rows_of(work, table.K, table.HEAD_DIM, C), _rows_of(work, table.V, table.V_HEAD_DIM, C)
    slot = head.to(tl.int64) * kv_layout.PAGE_TOKENS
    if C.fp8:
        stride = tl.load(work.job + records.ROTARY_BYTES)
        tail = Rows(tl.load(work.job + records.ROTARY) + slot * stride, stride, _elements(stride, C.size))
    else:
        tail = Rows(k.start + C.width * C.size, k.stride, k.width - C.width)
    k_scales = tl.load(work.job + records.K_SCALES) + slot * 4
    return Source(pages, k, tail, v, k_scales, tl.load(work.job + records.V_SCALES) + slot * 4)


@triton.jit
def find_run(source: Source, first: tl.tensor, exists: tl.tensor) -> Keys:
    """The tile that starts at that key."""
    place = wk.find_key(source.pages, first, True)
    return Keys(place, exists & place.is_kept)


@triton.jit
def find_each(source: Source, indices: tl.tensor, exists: tl.tensor) -> Keys:
    place = wk.find_key(source.pages, indices, exists)
    return Keys(place, exists & place.is_kept)


@triton.jit
def load_queries(work: Work, rows: tl.tensor, live: tl.tensor, scale: tl.tensor, C: tl.constexpr) -> Queries:
    """`rows` has the address of each row of q, and `scale` an entry for each."""
    dim, size = tl.arange(0, C.width)[None, :], _whole_vectors(wk.job_int(work, table.HEAD_DIM))
    q = tl.load(wk.vector_pointer(rows, C.dtype)[:, None] + dim, mask=live[:, None] & (dim < size), other=0.0)
    tail, main_width = q, wk.job_int(work, records.MAIN_WIDTH)
    if C.tail:
        rest = main_width + tl.arange(0, C.tail)[None, :]
        tail = tl.load(
            wk.pointer(rows, C.dtype)[:, None] + rest, mask=live[:, None] & (rest < size), other=0.0
        )
    if C.fp8:
        q, main_scale = tl.where(dim < main_width, q, 0.0), scale
        if C.dtype == tl.bfloat16:
            q, unit = _fit_float16(q.to(tl.float32))
            q, main_scale = q.to(tl.float16), scale * unit
        even, odd = tl.split(tl.reshape(q, (C.rows, C.width // 2, 2)))
        queries = Queries((even, odd), main_scale, tail, scale)
    else:
        queries = Queries((q,), scale, tail, scale)
    return queries


@triton.jit
def score_tile(q: Queries, source: Source, keys: Keys, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile's scaled scores, and the main part of its keys as it is stored."""
    k = _load_main(source.k, keys, C)
    if C.fp8:
        even, odd = _widen(tl.trans(k), C)
        scores = tl.dot(q.main[0], even, input_precision=C.precision)
        scores = tl.dot(q.main[1], odd, scores, input_precision=C.precision)
        scores = scores * _load_scales(source.k_scales, keys, C) * q.main_scale[:, None]
    else:
        scores = tl.dot(q.main[0], tl.trans(k), input_precision=C.precision) * q.main_scale[:, None]
    if C.tail:
        tail = _load_rows(source.tail, keys, C.dtype, C.size, C.tail, C)
        scores += tl.dot(q.tail, tl.trans(tail), input_precision=C.precision) * q.scale[:, None]
    return scores, k


@triton.jit
def load_values(source: Source, keys: Keys, k: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return k if C.latent else _load_main(source.v, keys, C)


@triton.jit
def weigh_values(weights: tl.tensor, v: tl.tensor, source: Source, keys: Keys, C: tl.constexpr) -> tl.tuple:
    """The weighted sum of the tile's values, as `Partial.out`."""
    if C.fp8:
        weights, unit = _fit_float16(weights * _load_scales(source.v_scales, keys, C))
        even, odd = _widen(v, C)
        weights = weights.to(even.dtype)
        out: tl.tuple = (
            tl.dot(weights, even, input_precision=C.precision) * unit[:, None],
            tl.dot(weights, odd, input_precision=C.precision) * unit[:, None],
        )
    else:
        out = (tl.dot(weights.to(v.dtype), v, input_precision=C.precision),)
    return out


@triton.jit
def append(
    work: Work,
    source: Source,
    count: tl.tensor,
    offset: tl.tensor,
    dim: tl.tensor,
    tail_dim: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Writes the sequence's last `count` tokens of this key head from the step's k and v to their pages.

    Every program that reads one writes them all, the same bytes, so that none has to wait for another. It
    needs a barrier before it reads. `offset` numbers the tokens that go at once, and `dim` their columns.
    """
    head, main_width = wk.key_head(work), wk.job_int(work, records.MAIN_WIDTH)
    for first in range(0, count, offset.shape[0]):
        token = first + offset
        keys = find_each(source, tl.load(work.sequence + table.SK) - count + token, token < count)
        new_k = wk.address(work, records.NEW_K, head, token)
        _store_main(new_k, dim, main_width, source.k, source.k_scales, keys, C)
        if C.tail:
            tail = _load_new(new_k + main_width * C.size, tail_dim, source.tail.width, keys, C)
            _store_rows(tail, tail_dim, source.tail, source.tail.width, keys)
        if not C.latent:
            new_v = wk.address(work, records.NEW_V, head, token)
            _store_main(new_v, dim, wk.job_int(work, table.V_HEAD_DIM), source.v, source.v_scales, keys, C)


@triton.jit
def row_addresses(rows: Rows, keys: Keys) -> tl.tensor:
    return rows.start + keys.place.page_offset + keys.place.row * rows.stride


@triton.jit
def scale_pointers(start: tl.tensor, keys: Keys) -> tl.tensor:
    return wk.pointer(start + keys.place.page_offset, tl.float32) + keys.place.row


@triton.jit
def _rows_of(work: Work, operand: tl.constexpr, size: tl.constexpr, C: tl.constexpr) -> Rows:
    stride = tl.full((), C.width, tl.int64) if C.full_width else wk.row_stride(work, operand)
    width = _elements(stride, 2) if C.fp8 else _whole_vectors(wk.job_int(work, size))
    return Rows(wk.address(work, operand, wk.key_head(work), 0), stride, width)


@triton.jit
def _whole_vectors(elements: tl.tensor) -> tl.tensor:
    """Changes nothing, but shows the compiler that it may load 16 bytes at a time."""
    return elements // table.ALIGN * table.ALIGN


@triton.jit
def _elements(stride: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return _whole_vectors(stride.to(tl.int32) // size)


@triton.jit
def _load_rows(
    rows: Rows, keys: Keys, dtype: tl.constexpr, size: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    first, dim = wk.vector_pointer(row_addresses(rows, keys), dtype), tl.arange(0, WIDTH)[None, :]
    if C.listed:
        pointers = first[:, None] + dim
    else:  # offsets inside a page have 32 bits, which spares many registers
        pointers = first + (tl.arange(0, C.keys)[:, None] * _elements(rows.stride, size) + dim)
    return tl.load(pointers, mask=keys.is_read[:, None] & (dim < rows.width), other=0)


@triton.jit
def _load_main(rows: Rows, keys: Keys, C: tl.constexpr) -> tl.tensor:
    if C.fp8:
        tile = _load_rows(rows, keys, tl.uint16, 2, C.width // 2, C)
    else:
        tile = _load_rows(rows, keys, C.dtype, C.size, C.width, C)
    return tile


@triton.jit
def _load_scales(start: tl.tensor, keys: Keys, C: tl.constexpr) -> tl.tensor:
    scales = scale_pointers(start, keys)
    if not C.listed:
        scales += tl.arange(0, C.keys)
    return tl.load(scales[None, :], mask=keys.is_read[None, :], other=0.0)


@triton.jit
def _widen(pairs: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    even, odd = fp8.widen_pairs(pairs, C.converts_fp8)
    if C.dtype == tl.float32:
        even, odd = even.to(tl.float32), odd.to(tl.float32)
    return even, odd


@triton.jit
def _fit_float16(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Divides each row by the power of two that brings its largest magnitude to between 2^7 and 2^8.

    float16 then holds all of the row that matters, however large or small it was. Also returns those powers.
    """
    exponent = tl.maximum(tl.max(fp8.magnitude_bits(tile), 1) >> 23, 8) - 7
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return tile * inverse[:, None], (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _load_new(rows: tl.tensor, dim: tl.tensor, width: tl.tensor, keys: Keys, C: tl.constexpr) -> tl.tensor:
    inside = keys.is_read[:, None] & (dim < _whole_vectors(width))
    return tl.load(wk.vector_pointer(rows, C.dtype)[:, None] + dim, mask=inside, other=0.0)


@triton.jit
def _store_rows(tile: tl.tensor, dim: tl.tensor, rows: Rows, width: tl.tensor, keys: Keys) -> None:
    pointers = wk.vector_pointer(row_addresses(rows, keys), tile.dtype)[:, None] + dim
    tl.store(pointers, tile, mask=keys.is_read[:, None] & (dim < width))


@triton.jit
def _store_main(
    new: tl.tensor,
    dim: tl.tensor,
    width: tl.tensor,
    rows: Rows,
    scales: tl.tensor,
    keys: Keys,
    C: tl.constexpr,
) -> None:
    tile = _load_new(new, dim, width, keys, C)
    if C.fp8:
        values = tile.to(tl.float32)
        largest = tl.max(fp8.magnitude_bits(values), 1)
        stored = tl.where(dim < width, fp8.quantise(values, largest[:, None]), 0)
        _store_rows(stored, dim, rows, 2 * rows.width, keys)
        tl.store(scale_pointers(scales, keys), fp8.scale_for(largest), mask=keys.is_read)
    else:
        _store_rows(tile, dim, rows, rows.width, keys)
