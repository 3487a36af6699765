"""The GPU benchmark's cases, their targets and their tensors."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch

from attnd_kernels import reference


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]  # of each sequence's keys
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = True
    target: float | None = None  # our speed over the fastest peer's
    flex_target: float | None = None  # and over FlexAttention's
    rows: int | None = None  # of each sequence, if not its length
    v_head_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    window: int | None = None  # keys that a row sees, its own included
    prefix: int | None = None
    chunk: int | None = None
    documents: tuple[int, ...] | None = None  # their lengths; given as `mask_values`, causality too
    as_ranges: bool = False  # the documents are given as `key_ranges` instead
    blocks: tuple[int, int] | None = None  # a `block_mask`'s size; and each row of it shows one in so many
    bias: str | None = None  # "alibi", "relative", or the leading axes of a dense one: "1h" or "bh"
    softcap: float = 0.0
    sink_logits: bool = False
    spread: float = 1.0  # the standard deviation of the logits

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def mask(self) -> Any:
        if self.window:
            return f"b:{self.window - 1},0"
        if self.prefix:
            return {"type": "prefix", "length": self.prefix}
        if self.chunk:
            return {"type": "chunked", "size": self.chunk}
        return "b" if self.causal and not self.documents else None


class Tensors:
    """A case's inputs on the GPU, as `bshd`; or as `thd` if it is ragged."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.case = case
        self.batch, self.keys = len(case.lengths), max(case.lengths)
        self.rows = case.rows or self.keys
        self.starts = [0, *accumulate(case.lengths)]
        rows, keys = ((self.starts[-1],) if case.ragged else (self.batch, n) for n in (self.rows, self.keys))
        self.q = self._random(*rows, case.heads, case.head_dim) * case.spread
        self.k = self._random(*keys, case.kv_heads, case.head_dim)
        self.v = self._random(*keys, case.kv_heads, case.v_head_dim or case.head_dim)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=self.case.dtype)

    @cached_property
    def document_of(self) -> torch.Tensor:
        """For each token, its document; or its sequence, if the case is ragged."""
        return torch.repeat_interleave(torch.tensor(self.case.documents or self.case.lengths)).cuda()

    @cached_property
    def block_mask(self) -> torch.Tensor:
        """Each row of blocks in each head shows its own random choice, as top-k selection would."""
        assert self.case.blocks
        size, one_in = self.case.blocks
        count = self.keys // size
        return torch.rand(1, self.case.heads, count, count, device="cuda").argsort(3) < count // one_in

    @cached_property
    def options(self) -> dict[str, Any]:
        """The rest of the call to `attention`."""
        case = self.case
        options: dict[str, Any] = {"mask": case.mask, "softcap": case.softcap, "layout": "bshd"}
        if case.ragged:
            options |= {"layout": "thd", "q_lens": case.lengths}
        if case.as_ranges:
            starts = torch.searchsorted(self.document_of, self.document_of)
            stops = torch.arange(1, self.keys + 1, device="cuda")
            options["key_ranges"] = torch.stack([starts, stops], 1)[:, None].int()
        elif case.documents:
            options["mask_values"] = self.visible(self.keys)
        if case.blocks:
            options |= {"block_mask": self.block_mask, "block_size": case.blocks[0]}
        if case.bias == "alibi":
            options["alibi_slopes"] = torch.tensor(reference.paper_slopes(case.heads)).cuda()
        elif case.bias == "relative":
            options["bias"] = {"type": "relative", "max_distance": 128, "bidirectional": not case.causal}
            options["bias_values"] = self._random(32, case.heads)
        elif case.bias:
            batch = self.batch if case.bias == "bh" else 1
            options["bias_values"] = self._random(batch, case.heads, self.rows, self.keys)
        if case.sink_logits:
            options["sink_logits"] = self._random(case.heads).float()
        return options

    def visible(self, length: int) -> torch.Tensor:
        """What every head sees, so not for a `block_mask`."""
        if self.case.documents:
            return (self.document_of[:, None] == self.document_of).tril()
        return reference.structure(self.case.mask, self.case.rows or length, length, device="cuda")[0]

    @cached_property
    def flops(self) -> int:
        """Of visible pairs only."""
        lengths = self.case.lengths
        if self.case.blocks:
            pairs = self.batch * int(self.block_mask[0, 0].sum()) * self.case.blocks[0] ** 2
        else:
            pairs = sum(int(self.visible(n).sum()) * lengths.count(n) for n in set(lengths))
        return 2 * pairs * self.case.heads * (self.q.shape[-1] + self.v.shape[-1])

    def sequence(self, tensor: torch.Tensor, n: int) -> torch.Tensor:
        """`[tokens, heads, dim]` of the n-th sequence of q, k, v or an output."""
        return tensor[self.starts[n] : self.starts[n + 1]] if self.case.ragged else tensor[n]


RAGGED = 128, 4096, 256, 1024, 640, 2048, 384, 128, 3072, 896, 1536, 2176
DOCUMENTS = 150, 4000, 300, 1000, 700, 2000, 400, 134, 3100, 900, 1500, 2200

PLAIN = [
    Case("dense 4x4096, 16 heads, d128", (4096,) * 4, 16, 16, 128, causal=False),
    Case("causal 16x1024, 16 heads, d128", (1024,) * 16, 16, 16, 128),
    Case("causal 4x4096, 32/8, d128", (4096,) * 4, 32, 8, 128),
    Case("causal 1x16384, 16 heads, d128", (16384,), 16, 16, 128),
    Case("ragged causal, 12 of 128 to 4096, 32/8, d128", RAGGED, 32, 8, 128),
    Case("dense 32x512, 12 heads, d64", (512,) * 32, 12, 12, 64, causal=False),
    Case("causal 4x4096, 32 heads, d64", (4096,) * 4, 32, 32, 64),
]

UNEVEN = [replace(c, name=f"{c.name}, less 37", lengths=tuple(n - 37 for n in c.lengths)) for c in PLAIN]

FEATURES = [
    Case(
        "window 1024, 2x8192, 32/8, d128", (8192,) * 2, 32, 8, 128, window=1024, target=1.2, flex_target=1.8
    ),
    Case("window 512, 3x5000, 8/4, d256", (5000,) * 3, 8, 4, 256, window=512, target=1.0),
    Case("ALiBi causal 4x4096, 16 heads, d128", (4096,) * 4, 16, 16, 128, bias="alibi", flex_target=2.0),
    Case("bias 1,h,s,s, 8x2048, 16 heads, d64", (2048,) * 8, 16, 16, 64, False, bias="1h", target=1.15),
    Case("bias b,h,s,s, 8x2048, 16 heads, d128", (2048,) * 8, 16, 16, 128, False, bias="bh", target=1.0),
    Case("T5 bias, 8x2048, 16 heads, d64", (2048,) * 8, 16, 16, 64, False, bias="relative", target=1.4),
    Case(
        "softcap 50, causal 4x4096, 16/8, d256",
        (4096,) * 4,
        16,
        8,
        256,
        softcap=50,
        target=0.95,
        flex_target=1.5,
    ),
    Case(
        "sink logits, window 128, 2x8192, 64/8, d64",
        (8192,) * 2,
        64,
        8,
        64,
        window=128,
        sink_logits=True,
        target=1.5,
    ),
    Case("prefix 1024, 2x8192, 32/8, d128", (8192,) * 2, 32, 8, 128, prefix=1024, flex_target=1.6),
    Case("chunks of 2048, 2x8192, 32/8, d128", (8192,) * 2, 32, 8, 128, chunk=2048, flex_target=1.6),
    Case(
        "12 documents as mask_values, 1x16384, 32/8, d128",
        (16384,),
        32,
        8,
        128,
        flex_target=1.3,
        documents=DOCUMENTS,
    ),
    # A caller can restate those two with no such mask, and then every peer takes them.
    Case("the chunks as a causal batch, 8x2048", (2048,) * 8, 32, 8, 128),
    Case("the documents as packed sequences", DOCUMENTS, 32, 8, 128),
    Case("16 rows on 32768 keys, batch 4, 32/8, d128", (32768,) * 4, 32, 8, 128, rows=16, target=1.0),
    Case("float32 causal 4x2048, 16 heads, d64", (2048,) * 4, 16, 16, 64, dtype=torch.float32, target=1.0),
    # Widely spread logits make the Hopper kernel keep the row maximum fresh, where it is otherwise stale.
    Case("logits 8 times as large, causal 4x4096, 32/8, d128", (4096,) * 4, 32, 8, 128, spread=8),
    Case(
        "logits 32 times as large, causal 4x4096, 32/8, d128", (4096,) * 4, 32, 8, 128, spread=32, target=0.95
    ),
    Case(
        "float16 logits 8 times as large, causal 4x4096, 32/8, d128",
        (4096,) * 4,
        32,
        8,
        128,
        dtype=torch.float16,
        spread=8,
        target=1.0,
    ),
]

SHORT = [
    Case("dense 256x77, 12 heads, d64", (77,) * 256, 12, 12, 64, False, target=1.0),
    Case("dense 128x128, 12 heads, d32", (128,) * 128, 12, 12, 32, False, target=1.0),
    Case("dense 32x257, 16 heads, d88", (257,) * 32, 16, 16, 88, False, target=1.0),
    Case("dense 64x197, 16 heads, d64", (197,) * 64, 16, 16, 64, False, target=1.0),
    Case("causal 1x700, 32/8, d128", (700,), 32, 8, 128, target=1.0),
]

BLOCKS = Case(
    "1 block of 128 in 8, 1x16384, 12 heads, d128", (16384,), 12, 12, 128, False, 1.05, blocks=(128, 8)
)
VIDEO = Case(
    "1 block of 128 in 10, 1x115200, 24 heads, d128", (115200,), 24, 24, 128, False, blocks=(128, 10)
)
SPARSE = [
    Case(
        "12 documents as key_ranges, 1x16384, 32/8, d128",
        (16384,),
        32,
        8,
        128,
        target=1.35,
        documents=DOCUMENTS,
        as_ranges=True,
    ),
    BLOCKS,
    Case("1 block of 64 in 8, 1x16384, 12 heads, d128", (16384,), 12, 12, 128, False, 1.1, blocks=(64, 8)),
    VIDEO,
]

MODELS = [
    Case("causal 3x3000, 28/4, d128", (3000,) * 3, 28, 4, 128),
    Case("float16 causal 8x2048, 32 heads, d80", (2048,) * 8, 32, 32, 80, dtype=torch.float16),
    Case("causal 2x6000, 32 heads, d96", (6000,) * 2, 32, 32, 96),
    Case("causal 2x4096, 32 heads, d192/128", (4096,) * 2, 32, 32, 192, v_head_dim=128),
    Case("float16 dense 16x1500, 20 heads, d64", (1500,) * 16, 20, 20, 64, False, dtype=torch.float16),
    Case("window 4096, 1x20000, 32/8, d128", (20000,), 32, 8, 128, window=4096),
    Case("ALiBi causal 8x1900, 32 heads, d64", (1900,) * 8, 32, 32, 64, bias="alibi"),
    Case("1 row on 20000 keys, batch 8, 64/8, d128", (20000,) * 8, 64, 8, 128, rows=1),
    Case("100 rows on 50000 keys, batch 1, 40/8, d128", (50000,), 40, 8, 128, rows=100),
]

# No setting was chosen by looking at these. Once one has been, it moves to another suite.
UNTUNED = [
    Case("dense 48x577, 16 heads, d64", (577,) * 48, 16, 16, 64, False),
    Case("float16 dense 192x50, 12 heads, d64", (50,) * 192, 12, 12, 64, False, dtype=torch.float16),
    Case("dense 16x729, 16 heads, d72", (729,) * 16, 16, 16, 72, False),
    Case("ragged dense, 96 of 20 to 305, 12 heads, d64", tuple(range(20, 306, 3)), 12, 12, 64, False),
    Case("causal 1x1500, 16/2, d128", (1500,), 16, 2, 128),
    Case("window 256, 4x3000, 32/4, d64", (3000,) * 4, 32, 4, 64, window=256),
    Case("window 1024, 1x9000, 16/8, d256", (9000,), 16, 8, 256, window=1024),
    Case("logits 16 times as large, causal 6x2500, 40/8, d128", (2500,) * 6, 40, 8, 128, spread=16),
    Case(
        "24 documents as key_ranges, 1x12000, 16/4, d128",
        (12000,),
        16,
        4,
        128,
        documents=tuple(range(40, 961, 40)),
        as_ranges=True,
    ),
    Case("1 block of 128 in 5, 2x10240, 16 heads, d64", (10240,) * 2, 16, 16, 64, False, blocks=(128, 5)),
]

SUITES = {
    "plain": PLAIN,
    "uneven": UNEVEN,
    "short": SHORT,
    "features": FEATURES,
    "sparse": SPARSE,
    "models": MODELS,
    "untuned": UNTUNED,
}
# Over the fastest peer: the geometric mean, and the least.
SUITE_TARGETS = {"plain": (1.08, 1.0), "short": (1.1, 1.0), "untuned": (1.1, 0.95)}
UNEVEN_TARGET = 0.9  # over our own speed at even lengths: the geometric mean
VIDEO_TARGET = 0.95  # over our own speed on BLOCKS
