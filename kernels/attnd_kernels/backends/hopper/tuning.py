"""The settings for each kind of request. `python -m benchmarks.tune` measures them beside their rivals."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from attnd_kernels.backends.hopper.config import Config

# A head takes the first of these that holds it.
WIDTHS = ((64,), (64, 16), (64, 32), (128,), (128, 64), (256,))
SHARED_BYTES = 224 << 10  # for tiles; tasks and barriers take most of the last 3 KB
SHORT_BYTES = 128 << 10  # short queries stream their keys, and more loads at once only slow the memory down
WIDEST_OUTPUT = 128  # beside which the registers hold scores for 128 keys


class Buffers(NamedTuple):
    keys: int
    q_slots: int
    k_slots: int
    v_slots: int
    bias_slots: int
    staged: bool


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
    dtype: str, head_dim: int, v_head_dim: int, bias: int, softcap: bool, masked: bool, short: bool
) -> Config:
    qk, v = (next(widths for widths in WIDTHS if sum(widths) >= size) for size in (head_dim, v_head_dim))
    for buffers in BUFFERS:
        if short:  # a warpgroup loads its own queries and stores its own output
            buffers = buffers._replace(q_slots=1, staged=False)
            if buffers.k_slots > 2 and 2 * buffers.keys * buffers.k_slots * sum(qk + v) > SHORT_BYTES:
                continue
        config = Config(dtype, qk, v, bias, softcap, masked, short, *buffers, turns=False)
        if config.shared_bytes <= SHARED_BYTES and (buffers.keys == 64 or sum(v) <= WIDEST_OUTPUT):
            return replace(config, turns=not (short or config.dense))  # a bias takes the turns' barriers
    raise AssertionError("the last buffers fit any request")
