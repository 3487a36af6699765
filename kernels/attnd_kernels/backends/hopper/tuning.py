"""Tile sizes and pipeline depths. `python -m benchmarks.tune` measures them beside the alternatives."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from attnd_kernels.backends.hopper.config import Config

# A head size is padded to the first of these sums that holds it.
WIDTHS = ((64,), (64, 16), (64, 32), (128,), (128, 64), (256,))
SHARED_BYTES = 224 << 10  # for tiles; the tile scheduler and the mbarriers take most of the last 3 KB
# For K and V under split-KV, which is memory-bound: more loads in flight only slow it down.
SPLIT_KV_BYTES = 128 << 10
WIDEST_OUTPUT = 128  # the widest output that leaves registers for the scores of 128 keys


class Buffers(NamedTuple):
    keys: int
    q_stages: int
    k_stages: int
    v_stages: int
    bias_stages: int
    tma_store: bool


# The fastest first. A request takes the first that fits.
BUFFERS = (
    Buffers(128, 2, 3, 3, 2, True),
    Buffers(128, 2, 2, 2, 2, True),
    Buffers(128, 1, 2, 2, 2, True),
    Buffers(128, 1, 2, 2, 2, False),
    Buffers(64, 2, 2, 2, 2, True),
    Buffers(64, 1, 2, 2, 2, True),
    Buffers(64, 1, 2, 2, 2, False),
    Buffers(64, 1, 2, 2, 1, False),
)


@cache
def configure(
    dtype: str, head_dim: int, v_head_dim: int, bias: int, softcap: bool, masked: bool, split_kv: bool
) -> Config:
    qk, v = (next(widths for widths in WIDTHS if sum(widths) >= size) for size in (head_dim, v_head_dim))
    for buffers in BUFFERS:
        if split_kv:  # with packed GQA, a consumer loads its own Q and stores its own output
            buffers = buffers._replace(q_stages=1, tma_store=False)
            if buffers.k_stages > 2 and 2 * buffers.keys * buffers.k_stages * sum(qk + v) > SPLIT_KV_BYTES:
                continue
        config = Config(dtype, qk, v, bias, softcap, masked, split_kv, *buffers, ping_pong=False)
        if config.shared_bytes <= SHARED_BYTES and (buffers.keys == 64 or sum(v) <= WIDEST_OUTPUT):
            # A dense bias's pipeline takes the named barriers that ping-pong would need.
            return replace(config, ping_pong=not (split_kv or config.dense))
    raise AssertionError("the last buffers fit any request")
