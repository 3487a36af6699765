"""How a KV cache stores its tokens. Pages, kernels, appends and the cache file all take it from here.

A page holds PAGE_TOKENS tokens of one layer. Its parts lie one after another, each as
`[kv_heads, PAGE_TOKENS, row]`. Which parts there are depends on the cache:

| cache                    | parts                                                            |
|--------------------------|------------------------------------------------------------------|
| plain                    | k, v                                                             |
| `v_from_k`               | k                                                                |
| fp8                      | k, v, k_scale, v_scale                                           |
| fp8, with `v_from_k: n`  | k (its first n values), k_rotary (the rest, if any), k_scale     |
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from attnd_kernels.spec.cached import CacheShape

PAGE_TOKENS = 128  # a whole number of any kernel's key tiles
UNIT = 4096  # bytes: a page is a whole number of these
ROW_ALIGN = 8  # elements
VECTOR_BYTES = 16

FP8 = "float8_e4m3fn"
FP8_MAX = 448.0
FP8_NAN = 0x7F  # every byte of a vector that had a non-finite value
LEAST_SCALE = 2.0**-126

PartName = Literal["k", "v", "k_rotary", "k_scale", "v_scale"]

_SCALES: dict[PartName, PartName] = {"k": "k_scale", "v": "v_scale"}
_ITEM_BYTES = {FP8: 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class StoredPart(NamedTuple):
    """One part of what is stored: `width` values for each token and key head."""

    name: PartName
    dtype: str
    width: int
    row_bytes: int  # in a page, where zeros pad all rows but a scale's to whole vectors
    offset: int  # bytes from the start of the page


class KVLayout(NamedTuple):
    shape: CacheShape
    parts: dict[PartName, StoredPart]  # in their order in a page
    token_bytes: int  # of one token of one layer in a page, padding included
    page_units: int

    @staticmethod
    @lru_cache(256)
    def of(shape: CacheShape) -> "KVLayout":
        parts, head_bytes = {}, 0
        for name, dtype, width in _stored(shape):
            size = _ITEM_BYTES[dtype]
            multiple = size if name in _SCALES.values() else max(ROW_ALIGN * size, VECTOR_BYTES)
            row_bytes = -(-width * size // multiple) * multiple
            parts[name] = StoredPart(name, dtype, width, row_bytes, shape.kv_heads * PAGE_TOKENS * head_bytes)
            head_bytes += row_bytes
        token_bytes = shape.kv_heads * head_bytes
        return KVLayout(shape, parts, token_bytes, -(-PAGE_TOKENS * token_bytes // UNIT))

    @property
    def is_quantised(self) -> bool:
        return "k_scale" in self.parts

    @property
    def page_bytes(self) -> int:
        return self.page_units * UNIT

    def scale_of(self, part: PartName) -> StoredPart | None:
        """The scales that multiply that part, if it is quantised."""
        return self.parts[_SCALES[part]] if self.parts[part].dtype == FP8 else None


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _stored(shape: CacheShape) -> list[tuple[PartName, str, int]]:
    _, head_dim, v_head_dim, dtype, v_from_k, storage_dtype = shape
    if storage_dtype != FP8:
        keys: list[tuple[PartName, str, int]] = [("k", dtype, head_dim)]
        return keys if v_from_k else [*keys, ("v", dtype, v_head_dim)]
    if not v_from_k:
        return [
            ("k", FP8, head_dim),
            ("v", FP8, v_head_dim),
            ("k_scale", "float32", 1),
            ("v_scale", "float32", 1),
        ]
    if v_from_k == head_dim:
        return [("k", FP8, head_dim), ("k_scale", "float32", 1)]
    return [("k", FP8, v_from_k), ("k_rotary", dtype, head_dim - v_from_k), ("k_scale", "float32", 1)]
