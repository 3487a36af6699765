"""The decode kernel's settings. `python -m benchmarks.decode --try` measures them beside their rivals."""

from typing import NamedTuple

from attnd_kernels.backends.portable import tuning as portable

FEW_ROWS = 16  # the fewest that the matrix units take
MOST_ROWS = 128  # of a key head, past which the matrix units set the pace and other kernels are faster


class Settings(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    precision: str = "ieee"  # as for `portable`
    shares: int = 1  # of a tile's keys: 1, or one for each warp
    split_keys: int = 4096  # about as many as a split has, since a program takes microseconds to start;
    split_waves: int = 1  # until one sequence has this many tiles for each multiprocessor


# All fit the 99 KB of shared memory of any Ampere. Triton shares the stages between the look-up of a
# page and its load, so 5 stages are 2 buffers.
_HALF = {
    64: Settings(FEW_ROWS, 128, 4, 5, shares=4),
    128: Settings(FEW_ROWS, 64, 4, 5, shares=4),
    256: Settings(FEW_ROWS, 32, 4, 5, split_keys=1024, split_waves=2),
    512: Settings(FEW_ROWS, 32, 8, 1, split_keys=512, split_waves=3),
}


def configure(dtype: str, width: int, rows: int) -> Settings:
    """`rows` counts those of all the query heads that share a key head."""
    if dtype != "float32" and (rows <= FEW_ROWS or width > 128):
        return _HALF[width]
    usual = Settings(*(portable.SINGLE if dtype == "float32" else portable.HALF)[width])
    # These wait for their arithmetic more than for the memory, so they want many short programs.
    return usual._replace(rows=FEW_ROWS if rows <= FEW_ROWS else usual.rows, split_keys=512, split_waves=3)
