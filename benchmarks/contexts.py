"""Contexts of keys and values, held both as padded tensors for the peers and in shuffled pages for us."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnd_kernels import reference
from attnd_kernels.appends import Append, NewTokens
from attnd_kernels.backends.base import Job
from attnd_kernels.eager import describe, dispatcher_for
from attnd_kernels.pages import Paged, Pages, pages_for
from attnd_kernels.spec.cached import check_cached
from attnd_kernels.spec.kv_layout import KVLayout
from benchmarks.decode_cases import Case
from benchmarks.peers import Call, flash_attention_3
from benchmarks.race import Result


class Contexts:
    """q, k and v are `bshd`."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        lengths, shape, shared, batch = case.lengths, case.shape, case.shared, len(case.lengths)
        self.case, self.lengths, self.shape = case, list(lengths), shape
        self.q = self._normal(batch, case.rows, case.heads, shape.head_dim)
        self.k = self._normal(batch, max(lengths), shape.kv_heads, shape.head_dim)
        self.v = self.k[..., : shape.v_from_k] if shape.v_from_k else self._normal(*self.k.shape)
        self.k[1:, :shared], self.v[1:, :shared] = self.k[0, :shared], self.v[0, :shared]
        self.dispatcher = dispatcher_for(self.q.device)

        layout = KVLayout.of(shape)
        starts = [n * layout.page_units for n in range(sum(map(pages_for, lengths)))]
        pages = Pages(self.q.new_empty(len(starts) * layout.page_bytes, dtype=torch.uint8), shape)
        random.Random(0).shuffle(starts)
        tables = [np.array([starts.pop() for _ in range(pages_for(n))], np.int32) for n in lengths]
        new = {"q": self.q, "k": self.k} | ({} if shape.v_from_k else {"v": self.v})
        problem = check_cached(describe(new), batch, layout="bshd").new
        tokens = NewTokens(pages, problem, self.k, self.v)
        self.dispatcher.append([Append(tokens, n, tables[n], 0, lengths[n]) for n in range(batch)])
        for table in tables:
            table[: pages_for(shared)] = tables[0][: pages_for(shared)]
        self.paged = Paged(pages, tables)

        self.scale = (192 if shape.v_from_k else shape.head_dim) ** -0.5  # DeepSeek's, for latents
        self.options: dict[str, Any] = {"scale": self.scale, "mask": "b"}
        if case.listed:
            order = torch.rand(batch, 1, case.rows, min(lengths), device=self.q.device).argsort(-1)
            self.options["key_indices"] = order[..., : case.listed].int()

    @property
    def key_bytes(self) -> int:
        """What a step must read at the least."""
        case, batch = self.case, len(self.lengths)
        tokens = batch * case.rows * case.listed or sum(self.lengths) - (batch - 1) * case.shared
        return tokens * self.paged.pages.token_bytes

    def job(self, **changes: Any) -> Job:
        options = self.options | changes
        inputs = {"q": self.q} | {name: options.pop(name) for name in options.keys() & {"key_indices"}}
        cached = check_cached(describe(inputs), len(self.lengths), layout="bshd", **options)
        job = self.dispatcher.prepare(cached.over(self.shape, self.lengths), inputs, None, self.paged)
        return self.dispatcher.compile(job)

    def judge(self, **options: Any) -> tuple[Result, Callable[[Tensor], float]]:
        """An empty result with the promised accuracy, and an output's error on the first and last context.

        The reference reads the keys back from the pages, since those of an fp8 cache have been rounded.
        """
        samples = sorted({0, len(self.lengths) - 1})
        # The reference copies the keys for each head, which is too much for all that share a latent.
        heads = slice(None, None, self.case.heads // 3 if self.shape.v_from_k else 1)

        def computed(n: int, plain: bool) -> Tensor:
            k, v = self.paged.pages.gather(self.paged.tables[n], np.arange(self.lengths[n]), torch.float32)
            its_own: dict[str, Any] = {
                name: x[n] if torch.is_tensor(x) else x for name, x in (self.options | options).items()
            }
            out: Tensor = reference.attention(
                self.q[n, -16:, heads], k, v, layout="shd", **its_own, plain=plain
            )
            return out

        exact, plain = (torch.stack([computed(n, plain) for n in samples]) for plain in (False, True))
        result = Result(self.job(**options).problem.flops, reference.error_bound(exact, plain, self.q.dtype))
        return result, lambda out: float((out[samples, -16:, heads] - exact).abs().max())

    def fa3(self) -> Call | None:
        module, lengths = flash_attention_3(), torch.tensor(self.lengths, dtype=torch.int32).cuda()
        if not module or not self._is_plain:
            return None
        options = {"cache_seqlens": lengths, "causal": self.q.shape[1] > 1}
        return lambda: module.flash_attn_with_kvcache(self.q, self.k, self.v, **options)

    def cudnn(self) -> Call | None:
        takes = self._is_plain and self.case.rows == 1 and len(set(self.lengths)) == 1
        return self._sdpa(SDPBackend.CUDNN_ATTENTION) if takes else None

    def fa2(self) -> Call | None:
        if not self._is_plain or self.case.rows > 1:
            return None
        if len(set(self.lengths)) == 1:
            return self._sdpa(SDPBackend.FLASH_ATTENTION)
        k, v = (torch.cat([x[n, :length] for n, length in enumerate(self.lengths)]) for x in (self.k, self.v))
        starts = (
            torch.tensor([0, *each]).cumsum(0).int().cuda() for each in ([1] * len(self.q), self.lengths)
        )
        arguments = self.q[:, 0], k, v, *starts, 1, max(self.lengths), 0.0, False, False
        return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0][:, None]

    def causal_sdpa(self) -> Call:
        """With the keys repeated beforehand, since its only kernel for the widest heads takes no GQA."""
        group = self.case.heads // self.shape.kv_heads
        k, v = (x.transpose(1, 2).repeat_interleave(group, 1) for x in (self.k, self.v))
        return lambda: scaled_dot_product_attention(self.q.transpose(1, 2), k, v, is_causal=True).transpose(
            1, 2
        )

    @property
    def _is_plain(self) -> bool:
        """Whether a peer that knows only 16-bit K and V can state the case."""
        return not (self.shape.storage_dtype or self.shape.v_from_k or self.case.listed)

    def _sdpa(self, backend: SDPBackend) -> Call:
        q, k, v = (x.transpose(1, 2) for x in (self.q, self.k, self.v))

        def call() -> Tensor:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)

        return call

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=getattr(torch, self.shape.dtype), device="cuda")
