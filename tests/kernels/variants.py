"""The builds of the GPU kernels that the tests keep to.

Each takes seconds to compile and `hopper` has thousands, so its tests draw from one list.
"""

from typing import NamedTuple

import torch

from attnd_kernels.backends.gpu.table import (
    ALIBI,
    DENSE_BFLOAT16,
    DENSE_FLOAT16,
    DENSE_FLOAT32,
    NO_BIAS,
    RELATIVE,
)

BIAS_NAMES = {
    NO_BIAS: "none",
    ALIBI: "alibi",
    RELATIVE: "relative",
    DENSE_FLOAT32: "float32",
    DENSE_FLOAT16: "float16",
    DENSE_BFLOAT16: "bfloat16",
}
# Head sizes that share a build, by the largest of them.
HEAD_SIZES = {
    32: (1, 3, 8, 16, 32, 32),
    64: (33, 40, 64, 64),
    80: (65, 72, 80),
    96: (81, 88, 96),
    128: (97, 120, 128, 128),
    192: (129, 160, 192, 192),
    256: (193, 255, 256, 256),
}


class Variant(NamedTuple):
    """The arguments of `hopper.tuning.configure`."""

    dtype: str
    head_dim: int
    v_head_dim: int
    bias: int = NO_BIAS
    softcap: bool = False
    masked: bool = False
    split_kv: bool = False

    @property
    def label(self):
        flags = [name for name in ("softcap", "masked", "split_kv") if getattr(self, name)]
        return "-".join([self.dtype, f"{self.head_dim}x{self.v_head_dim}", BIAS_NAMES[self.bias], *flags])


def width(head_size):
    return next(largest for largest in HEAD_SIZES if largest >= head_size)


HOPPER_VARIANTS = (
    # What a server compiles anyway.
    *(
        Variant(dtype, size, size, bias, masked=masked, split_kv=split_kv)
        for dtype in ("float16", "bfloat16")
        for size in (64, 128)
        for bias, masked in ((NO_BIAS, False), (ALIBI, False), (NO_BIAS, True))
        for split_kv in (False, True)
    ),
    # Each other feature alone.
    *(
        Variant("float16", 64, 64, bias, split_kv=split_kv)
        for bias in (RELATIVE, DENSE_FLOAT32, DENSE_FLOAT16, DENSE_BFLOAT16)
        for split_kv in (False, True)
    ),
    Variant("float16", 64, 64, softcap=True),
    Variant("bfloat16", 64, 64, softcap=True),
    Variant("bfloat16", 64, 64, RELATIVE),
    Variant("bfloat16", 64, 64, DENSE_FLOAT32),
    Variant("bfloat16", 64, 64, DENSE_BFLOAT16),
    Variant("bfloat16", 128, 128, DENSE_BFLOAT16),
    # Features together.
    Variant("float16", 64, 64, DENSE_FLOAT32, masked=True),
    Variant("float16", 64, 64, ALIBI, softcap=True, masked=True, split_kv=True),
    Variant("float16", 128, 128, ALIBI, softcap=True, masked=True),
    Variant("float16", 64, 64, DENSE_FLOAT32, softcap=True),
    Variant("bfloat16", 128, 128, softcap=True, split_kv=True),
    Variant("bfloat16", 128, 128, RELATIVE, softcap=True, masked=True),
    Variant("bfloat16", 128, 128, RELATIVE, masked=True, split_kv=True),
    Variant("bfloat16", 128, 128, DENSE_FLOAT32, masked=True, split_kv=True),
    # Each other head size alone.
    Variant("float16", 32, 32),
    Variant("float16", 80, 80),
    Variant("bfloat16", 96, 96),
    Variant("float16", 64, 96),
    Variant("bfloat16", 192, 128),
    Variant("float16", 192, 192),
    Variant("float16", 256, 256),
    # And with features, down to the least room in shared memory.
    Variant("bfloat16", 32, 32, ALIBI, masked=True, split_kv=True),
    Variant("bfloat16", 80, 80, ALIBI, split_kv=True),
    Variant("bfloat16", 80, 80, DENSE_BFLOAT16),
    Variant("float16", 96, 96, masked=True, split_kv=True),
    Variant("float16", 192, 128, split_kv=True),
    Variant("bfloat16", 192, 128, RELATIVE, masked=True),
    Variant("bfloat16", 256, 256, softcap=True),
    Variant("bfloat16", 256, 256, masked=True, split_kv=True),
    Variant("float16", 256, 256, DENSE_FLOAT32),
)
# What requests with sparse masks or `token_positions` draw from, since those make several builds of each.
HOPPER_SPARSE_VARIANTS = (
    Variant("float16", 64, 64),
    Variant("float16", 64, 64, DENSE_FLOAT32),
    Variant("float16", 64, 64, RELATIVE, masked=True, split_kv=True),
    Variant("bfloat16", 128, 128, ALIBI, masked=True),
    Variant("bfloat16", 128, 128, split_kv=True),
    Variant("bfloat16", 256, 256, softcap=True, masked=True),
)


def crowded_request(variant, shape, draw):
    """A request for that variant, with more work tiles than a GPU runs at once."""
    batch, heads, sq, sk = shape
    sizes = {"sq": sq, "sk": sk, "dim": variant.head_dim, "v_dim": variant.v_head_dim}
    request = draw.qkv(getattr(torch, variant.dtype), batch=batch, heads=heads, kv_heads=4, **sizes)
    request |= {"mask": "b", "softcap": 20.0 * variant.softcap, "return_lse": True}
    request["kv_lens"] = [sk, 40, *(draw.randint(1, sk) for _ in range(batch - 2))]
    kind = BIAS_NAMES[variant.bias]
    if kind == "alibi":
        request["bias"] = "alibi"
    elif kind == "relative":
        request |= draw.relative(heads)
    elif kind != "none":
        request["bias_values"] = draw.normal(sq, sk, dtype=getattr(torch, kind))
    if variant.masked:
        request["mask_values"] = torch.arange(sk) // 150 % 3 != 1
    return request
