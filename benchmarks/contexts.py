"""Contexts of keys and values, held both as padded tensors for the peers and in shuffled pages for us."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnd_kernels import reference
from attnd_kernels.appends import Append, NewTokens
from attnd_kernels.backends.base import Job
from attnd_kernels.eager import dispatcher_for
from attnd_kernels.pages import UNIT, Paged, Pages, pages_for
from attnd_kernels.spec.cached import CacheShape, check_cached
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo
from benchmarks.peers import Call, flash_attention_3
from benchmarks.race import Result

HEADS, SHAPE = 32, CacheShape(8, 128, 128, "bfloat16")


class Contexts:
    """q, k and v are `bshd`."""

    def __init__(self, lengths: Sequence[int], rows: int = 1) -> None:
        torch.manual_seed(0)
        self.lengths, batch = list(lengths), len(lengths)
        self.q = _normal(batch, rows, HEADS, SHAPE.head_dim)
        self.k, self.v = (_normal(batch, max(lengths), SHAPE.kv_heads, SHAPE.head_dim) for _ in "kv")
        self.dispatcher = dispatcher_for(self.q.device)

        units = Pages(torch.empty(0, dtype=torch.uint8), SHAPE).units
        starts = [n * units for n in range(sum(map(pages_for, lengths)))]
        pages = Pages(self.q.new_empty(len(starts) * units * UNIT, dtype=torch.uint8), SHAPE)
        random.Random(0).shuffle(starts)
        tables = [np.array([starts.pop() for _ in range(pages_for(n))], np.int32) for n in lengths]
        infos = {name: _info(getattr(self, name)) for name in "qkv"}
        tokens = NewTokens(pages, check(infos, layout="bshd"), self.k, self.v)
        self.dispatcher.append([Append(tokens, n, tables[n], 0, lengths[n]) for n in range(batch)])
        self.paged = Paged(pages, tables)

    @property
    def key_bytes(self) -> int:
        return sum(self.lengths) * SHAPE.kv_heads * (SHAPE.head_dim + SHAPE.v_head_dim) * 2

    def job(self, backend: str | None = None, **options: Any) -> Job:
        cached = check_cached({"q": _info(self.q)}, len(self.lengths), layout="bshd", **options)
        job = self.dispatcher.prepare(cached.over(SHAPE, self.lengths), {"q": self.q}, backend, self.paged)
        return self.dispatcher.compile(job)

    def judge(self, **options: Any) -> tuple[Result, Callable[[Tensor], float]]:
        """An empty result with the promised accuracy, and an output's error on the first and last context."""
        samples = sorted({0, len(self.lengths) - 1})

        def computed(plain: bool) -> Tensor:
            rows = (
                (self.q[n, -16:], self.k[n, : self.lengths[n]], self.v[n, : self.lengths[n]]) for n in samples
            )
            return torch.stack(
                [reference.attention(*qkv, layout="shd", **options, plain=plain) for qkv in rows]
            )

        exact = computed(False)
        result = Result(
            self.job(**options).problem.flops, reference.error_bound(exact, computed(True), self.q.dtype)
        )
        return result, lambda out: float((out[samples, -16:] - exact).abs().max())

    def fa3(self) -> Call | None:
        module, lengths = flash_attention_3(), torch.tensor(self.lengths, dtype=torch.int32).cuda()
        if not module:
            return None
        options = {"cache_seqlens": lengths, "causal": self.q.shape[1] > 1}
        return lambda: module.flash_attn_with_kvcache(self.q, self.k, self.v, **options)

    def cudnn(self) -> Call | None:
        return self._sdpa(SDPBackend.CUDNN_ATTENTION) if len(set(self.lengths)) == 1 else None

    def fa2(self) -> Call:
        if len(set(self.lengths)) == 1:
            return self._sdpa(SDPBackend.FLASH_ATTENTION)
        k, v = (torch.cat([x[n, :length] for n, length in enumerate(self.lengths)]) for x in (self.k, self.v))
        starts = (
            torch.tensor([0, *each]).cumsum(0).int().cuda() for each in ([1] * len(self.q), self.lengths)
        )
        arguments = self.q[:, 0], k, v, *starts, 1, max(self.lengths), 0.0, False, False
        return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0][:, None]

    def _sdpa(self, backend: SDPBackend) -> Call:
        q, k, v = (x.transpose(1, 2) for x in (self.q, self.k, self.v))

        def call() -> Tensor:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)

        return call


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _info(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tuple(tensor.shape), SHAPE.dtype)
