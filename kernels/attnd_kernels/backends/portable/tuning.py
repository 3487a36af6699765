"""The settings for each element size and head size. All fit the 99 KB of shared memory of any Ampere."""

from typing import NamedTuple

WIDTHS = (64, 128, 256, 512)  # head sizes round up to these


class Settings(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    # How float32 is multiplied. "bf16x6" cuts each number into three bfloat16s, which hold all of its 24
    # bits, and sums the six products that matter on the tensor cores. "ieee" uses plain float32 FMAs.
    precision: str = "ieee"


# For Ampere, Triton also keeps four float32 tiles of scores in shared memory, which bounds rows * keys.
HALF = {
    64: Settings(64, 64, 4, 2),
    128: Settings(64, 32, 4, 3),
    256: Settings(64, 32, 4, 1),
    512: Settings(32, 32, 8, 1),
}
SINGLE = {
    64: Settings(64, 64, 4, 1, "bf16x6"),
    128: Settings(64, 32, 4, 1, "bf16x6"),
    256: Settings(32, 32, 8, 1),
    512: Settings(16, 32, 8, 1),
}
