"""The decode kernel's settings. `python -m benchmarks.decode --try` measures them beside the alternatives."""

from typing import NamedTuple

from attnd_kernels.backends.portable import tuning as portable

FEW_ROWS = 16  # the smallest M that the tensor cores take; Triton pads fewer
MOST_ROWS = 128  # for a key head; past this the work is compute-bound, and the other kernels are faster
MOST_FP8_ROWS = 512  # the other kernels must first have the pages widened
# For a thread. An SM then has room for three programs of four warps, or two and an early merge.
THIRD_OF_REGISTERS = 168


class Settings(NamedTuple):
    rows: int
    keys: int
    warps: int
    # Triton spreads its stages over a load and the look-ups that it depends on. With the page table's, 3
    # stages are 1 buffer and 5 are 2.
    stages: int
    precision: str = "ieee"  # as for `portable`
    split_keys: int = 2048  # the fewest keys of a whole split, since a program takes microseconds to start
    split_waves: int = 2  # a sequence is split into at most this many work tiles for each SM
    short_split_keys: int = 0  # if not 0, a short sequence gets up to four splits of at least this many keys
    # Whether each key tile has a softmax of its own, as `partials.py` describes. That needs a second
    # accumulator, so tiles of many rows keep a running softmax instead.
    folds: bool = True
    spreads: bool = True  # whether a launch with little work may share a split's key tiles among programs
    prefix_rows: int = 0  # of a tile over a shared prefix, or 0 not to share
    registers: int | None = None  # the most for a thread; with a limit, the plan chooses `per_sm`
    needs_three: bool = False  # whether two programs on an SM are too slow to keep the memory busy


UNSET = Settings(0, 0, 0, 0)  # of a variant that is yet to be configured

_USUAL = Settings(FEW_ROWS, 128, 4, 5, prefix_rows=32, registers=THIRD_OF_REGISTERS)

# These fit the 99 KB of shared memory of any Ampere.
_HALF = {
    64: _USUAL,
    128: _USUAL._replace(keys=64),
    256: Settings(FEW_ROWS, 32, 4, 5, split_keys=1024),
    512: Settings(FEW_ROWS, 32, 8, 1, split_keys=512, split_waves=4),
}
_FP8 = {
    64: _USUAL._replace(needs_three=True),
    128: _USUAL._replace(needs_three=True),
    256: Settings(FEW_ROWS, 64, 4, 5, split_keys=1024),
    512: Settings(FEW_ROWS, 32, 8, 5, split_keys=1024),
}
_LATENT = Settings(FEW_ROWS, 64, 8, 5)  # for the widest keys, where a GPU has 227 KB


def configure(
    dtype: str, width: int, rows: int, capability: int = 0, fp8: bool = False, latent: bool = False
) -> Settings:
    """`rows` counts those of all the query heads that share a key head."""
    if dtype != "float32" and latent and width == 512 and capability == 90:
        return _LATENT
    if dtype != "float32" and (rows <= FEW_ROWS or width > 128):
        settings = (_FP8 if fp8 else _HALF)[width]
        if fp8 and rows <= FEW_ROWS // 2:  # widening leaves few issue slots for the softmax of padding
            settings = settings._replace(rows=FEW_ROWS // 2)
        if not 90 <= capability < 120:  # these have no shared memory for a third program
            settings = settings._replace(registers=None)
        # 64 rows take Hopper's `wgmma`, which rounds its sums as the `mma` of fewer rows does.
        has_wgmma = capability == 90 and settings.prefix_rows and not fp8
        return settings._replace(prefix_rows=64) if has_wgmma else settings
    # These shapes are compute-bound, not memory-bound, so they do best with many short programs.
    usual = Settings(*portable.configure(dtype, width, capability), split_keys=512, split_waves=4)
    if rows <= FEW_ROWS or width == 512:
        return usual._replace(rows=FEW_ROWS, keys=16 if width == 512 else usual.keys)
    return usual._replace(folds=fp8, spreads=False)
