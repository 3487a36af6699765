"""The decode kernel's settings. `python -m benchmarks.decode --try` measures them beside the alternatives."""

from typing import NamedTuple

from attnd_kernels.backends.portable import tuning as portable

FEW_ROWS = 16  # the smallest M that the tensor cores take
MOST_ROWS = 128  # for a key head; past this the work is compute-bound, and the other kernels are faster


class Settings(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    precision: str = "ieee"  # as for `portable`
    warp_splits: int = 1  # parts of each key tile with a softmax of their own: 1, or one for each warp
    split_keys: int = 4096  # the keys to aim for in a split, since a program takes microseconds to start
    split_waves: int = 1  # a sequence is split into at most this many work tiles for each SM


# All fit the 99 KB of shared memory of any Ampere. Triton spreads `num_stages` over the page-table look-up
# and the load that depends on it, so 5 stages are 2 buffers.
_HALF = {
    64: Settings(FEW_ROWS, 128, 4, 5, warp_splits=4),
    128: Settings(FEW_ROWS, 64, 4, 5, warp_splits=4),
    256: Settings(FEW_ROWS, 32, 4, 5, split_keys=1024, split_waves=2),
    512: Settings(FEW_ROWS, 32, 8, 1, split_keys=512, split_waves=3),
}


def configure(dtype: str, width: int, rows: int, capability: int = 0) -> Settings:
    """`rows` counts those of all the query heads that share a key head."""
    if dtype != "float32" and (rows <= FEW_ROWS or width > 128):
        return _HALF[width]
    usual = Settings(*portable.configure(dtype, width, capability))
    # These shapes are compute-bound, not memory-bound, so they do best with many short programs.
    return usual._replace(rows=FEW_ROWS if rows <= FEW_ROWS else usual.rows, split_keys=512, split_waves=3)
