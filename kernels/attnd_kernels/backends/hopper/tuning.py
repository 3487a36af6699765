"""The settings for each kind of request. `benchmarks/tune.py` measures them beside their rivals."""

from functools import cache

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.hopper.config import Config

# A head takes the first of these that holds it.
WIDTHS = ((64,), (64, 16), (64, 32), (128,), (128, 64), (256,))
SHARED_BYTES = 225 << 10  # for tiles; barriers and padding take the last 2 KB


@cache
def configure(dtype: str, head_dim: int, v_head_dim: int, bias: int, softcap: bool, masked: bool, short: bool) -> Config:
    qk, v = (next(widths for widths in WIDTHS if sum(widths) >= size) for size in (head_dim, v_head_dim))
    bias_size = {table.DENSE_FLOAT32: 4, table.DENSE_FLOAT16: 2, table.DENSE_BFLOAT16: 2}.get(bias, 0)
    for keys, q_slots, kv_slots, bias_slots, staged in [
        (128, 2, 3, 2, True), (128, 2, 2, 2, True), (128, 1, 2, 2, False), (64, 2, 3, 3, False), (64, 1, 2, 2, False), (64, 1, 2, 1, False)]:
        if short:
            q_slots, staged = 1, False
        size = 256 * (q_slots * sum(qk) + staged * sum(v)) + 2 * keys * kv_slots * (sum(qk) + sum(v)) + bias_slots * 128 * keys * bias_size
        if size <= SHARED_BYTES and keys + sum(v) <= 320:
            break
    return Config(dtype, qk, v, bias, softcap, masked, short, 2, keys, q_slots, kv_slots, kv_slots, 2 if bias_slots > 2 else bias_slots, staged, False)
