"""Tile sizes and pipeline depths. `python -m benchmarks.tune` measures them beside the alternatives."""

from functools import cache
from typing import NamedTuple

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.hopper.config import Config

# A head size is padded to the first of these sums that holds it.
WIDTHS = ((32,), (64,), (64, 16), (64, 32), (128,), (128, 64), (256,))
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
    store_passes: int


# The fastest first. A request takes the first that fits.
BUFFERS = (
    Buffers(128, 2, 3, 3, 2, 1),
    Buffers(128, 2, 2, 2, 2, 1),
    Buffers(128, 1, 2, 2, 2, 1),
    Buffers(128, 1, 2, 2, 2, 2),
    Buffers(128, 1, 2, 2, 2, 0),
    Buffers(64, 2, 2, 2, 2, 1),
    Buffers(64, 1, 2, 2, 2, 1),
    Buffers(64, 1, 2, 2, 2, 2),
    Buffers(64, 1, 2, 2, 2, 0),
    Buffers(64, 1, 2, 2, 1, 0),
)
# Small tiles have 64 rows and 64 keys. A program then has one consumer, and shares its SM with others, whose
# mainloops hide the start and end of its work tiles. The fastest first: how many programs, and their buffers.
SMALL_TILES = (
    (3, Buffers(64, 2, 2, 2, 2, 1)),
    (2, Buffers(64, 2, 2, 2, 2, 1)),
    (2, Buffers(64, 1, 2, 2, 2, 1)),
)
SM_SHARED_BYTES, PROGRAM_BYTES = 228 << 10, 4 << 10  # all of an SM's; and what a program takes besides tiles
# Heads up to this size take small tiles where the mean row sees at most so many keys.
SMALL_HEAD, FEW_KEYS = 64, 512
# Larger heads take them only where the mean row sees at most FEWER_KEYS keys, and the request is small: its
# rows over all heads, at most SMALL_REQUEST, would give an SM little more than one large tile.
FEWER_KEYS, SMALL_REQUEST = 384, 24576


@cache
def configure(
    dtype: str,
    head_dim: int,
    v_head_dim: int,
    bias: int,
    softcap: bool,
    masked: bool,
    split_kv: bool,
    positions: bool = False,
    small_tiles: bool = False,
) -> Config:
    """`small_tiles` asks for those of SMALL_TILES, which not every request can have."""
    qk, v = (next(widths for widths in WIDTHS if sum(widths) >= size) for size in (head_dim, v_head_dim))
    needs = dtype, qk, v, bias, softcap, masked, split_kv, positions
    # With packed GQA, a consumer loads its own Q and stores its own output.
    packed = {"q_stages": 1, "store_passes": 0} if split_kv else {}
    if small_tiles and not positions and sum(v) <= WIDEST_OUTPUT:
        is_lean = sum(v) <= SMALL_HEAD and bias in (table.NO_BIAS, table.ALIBI) and not split_kv
        for programs, buffers in SMALL_TILES:
            config = Config(*needs, 1, *buffers._replace(**packed), ping_pong=False, programs_per_sm=programs)
            has_registers = programs == 2 or is_lean
            if has_registers and programs * (config.shared_bytes + PROGRAM_BYTES) <= SM_SHARED_BYTES:
                return config
    # A wide output, or the keys' positions, leave no registers for the scores of 128 keys.
    most_keys = 64 if positions or sum(v) > WIDEST_OUTPUT else 128
    for buffers in BUFFERS:
        if buffers.keys > most_keys or (buffers.store_passes == 2 and len(v) > 1):
            continue
        if split_kv:
            buffers = buffers._replace(**packed)
            if buffers.k_stages > 2 and 2 * buffers.keys * buffers.k_stages * sum(qk + v) > SPLIT_KV_BYTES:
                continue
        elif bias >= table.DENSE_FLOAT32:  # its pipeline takes two of the named barriers
            buffers = buffers._replace(v_stages=2)
        config = Config(*needs, 2, *buffers, ping_pong=True, programs_per_sm=1)
        if config.shared_bytes <= SHARED_BYTES:
            return config
    raise AssertionError("the last buffers fit any request")
