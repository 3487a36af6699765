"""FlashInfer's kernels for a decode step, over shuffled pages of their own. Plans are made before the timing.

A maker returns None if its kernel cannot state the case. Their fp8 has one scale for the whole cache, here 1.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.contexts import Contexts
from benchmarks.decode_cases import Case
from benchmarks.peers import Call

PAGE = 64  # tokens
WORKSPACE_BYTES = 512 << 20


@cache
def is_installed() -> bool:
    return find_spec("flashinfer") is not None


def wrapper(c: Contexts) -> Call | None:
    """On its "fa2" back end. For one row, "fa3" is several times slower, and takes no fp8."""
    if not _takes_heads(c):
        return None
    pools, table = _paged_heads(c)
    made = _library().BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), "HND", use_tensor_cores=True, backend="fa2"
    )
    sizes = c.case.heads, c.shape.kv_heads, c.shape.head_dim, PAGE
    made.plan(*_page_lists(table, c.lengths), *sizes, q_data_type=c.q.dtype, kv_data_type=pools[0].dtype)
    return lambda: made.run(c.q[:, 0], pools)[:, None]


def xqa(c: Contexts) -> Call | None:
    if not _takes_heads(c):
        return None
    pools, table = _paged_heads(c)
    arguments = c.q[:, 0].contiguous(), pools, _workspace(), table, _ints(c.lengths), max(c.lengths), c.scale
    run = _library().decode.xqa_batch_decode_with_kv_cache
    return lambda: run(*arguments, kv_layout="HND")[:, None]


def cascade(c: Contexts) -> Call | None:
    if not _takes_heads(c) or not c.case.shared or c.shape.storage_dtype:
        return None
    (pools, table), shared, batch = _paged_heads(c), c.case.shared, len(c.lengths)
    prefix = _page_lists(table[:1], [shared])
    own = _page_lists(table[:, shared // PAGE :], [length - shared for length in c.lengths])
    made = _library().MultiLevelCascadeAttentionWrapper(2, _workspace(), "HND")
    rows, sizes = (
        [_ints([0, batch]), _ints(range(batch + 1))],
        (c.case.heads, c.shape.kv_heads, c.shape.head_dim),
    )
    made.plan(rows, *map(list, zip(prefix, own, strict=True)), *sizes, PAGE, q_data_type=c.q.dtype)
    return lambda: made.run(c.q[:, 0], pools)[:, None]


def mla(c: Contexts) -> Call | None:
    if not is_installed() or not c.shape.v_from_k or c.shape.storage_dtype or c.case.listed:
        return None
    (pool,), table = _paged(c, [c.k[:, :, 0]])
    starts, pages, _ = _page_lists(table, c.lengths)
    q, rows, latent = c.q.flatten(0, 1), c.case.rows, c.shape.v_from_k
    made = _library().mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    sizes = c.case.heads, latent, c.shape.head_dim - latent, PAGE
    lists = _ints(range(0, len(q) + 1, rows)), starts, pages, _ints(c.lengths)
    made.plan(*lists, *sizes, rows > 1, c.scale, q.dtype, q.dtype)
    parts = q[..., :latent], q[..., latent:], pool[..., :latent], pool[..., latent:]
    return lambda: made.run(*parts).unflatten(0, (-1, rows))


PEERS: dict[str, Callable[[Contexts], Call | None]] = {
    "FlashInfer": wrapper,
    "XQA": xqa,
    "cascade": cascade,
    "FlashInfer MLA": mla,
}


def builds(cases: Iterable[Case]) -> list[tuple[str, Case]]:
    """Each peer with a small case of each kind, so that `warm` can compile them in parallel."""
    small = (
        Case("", (1024,) * 2, case.shape, case.heads, case.rows, shared=512 * bool(case.shared))
        for case in cases
    )
    return [(name, case) for case in dict.fromkeys(small) for name in PEERS]


def warm(build: tuple[str, Case]) -> None:
    """Fills FlashInfer's cache on disk. The timed run reports whatever fails."""
    name, case = build
    with suppress(Exception):
        if call := PEERS[name](Contexts(case)):
            call()


def _library() -> Any:
    return import_module("flashinfer")


def _takes_heads(c: Contexts) -> bool:
    return is_installed() and not c.shape.v_from_k and c.case.rows == 1 and not c.case.listed


def _paged(c: Contexts, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """`[batch, tokens, ...]` as shuffled `[pages, PAGE, ...]`, and their table. Forks share pages."""
    padded = [pad(x.movedim(1, -1), (0, -x.shape[1] % PAGE)).movedim(-1, 1) for x in tensors]
    pages = [x.reshape(-1, PAGE, *x.shape[2:]) for x in padded]
    order = torch.randperm(len(pages[0]), device=c.q.device)
    table = order.argsort().int().view(len(c.lengths), -1)
    table[1:, : c.case.shared // PAGE] = table[0, : c.case.shared // PAGE]
    return [x[order].contiguous() for x in pages], table


def _paged_heads(c: Contexts) -> tuple[tuple[Tensor, ...], Tensor]:
    pools, table = _paged(c, [c.k, c.v])
    dtype = getattr(torch, c.shape.storage_dtype or c.shape.dtype)
    return tuple(x.transpose(1, 2).contiguous().to(dtype) for x in pools), table


def _page_lists(table: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start, the pages end to end, and the tokens in each sequence's last."""
    counts = [-(-length // PAGE) for length in lengths]
    pages = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    return _ints(accumulate(counts, initial=0)), pages, _ints((length - 1) % PAGE + 1 for length in lengths)


def _ints(values: Iterable[int]) -> Tensor:
    return torch.tensor([*values], dtype=torch.int32).cuda()


def _workspace() -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
