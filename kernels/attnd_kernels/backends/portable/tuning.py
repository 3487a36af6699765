"""The settings for each element size, head size and GPU. They must fit its shared and tensor memory."""

from typing import NamedTuple

WIDTHS = (64, 128, 256, 512)  # head sizes round up to these
TAIL = 64  # more columns of q and k, beside the widest: DeepSeek's keys are 512 + 64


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
    512 + TAIL: Settings(32, 32, 8, 1),
}
SINGLE = {
    64: Settings(64, 64, 4, 1, "bf16x6"),
    128: Settings(64, 32, 4, 1, "bf16x6"),
    256: Settings(32, 32, 8, 1),
    512: Settings(16, 32, 8, 1),
    512 + TAIL: Settings(8, 32, 8, 1),
}
# Where a GPU has tensor memory, Triton puts there the sums and left operands of every product of 64 rows or
# more. Those of "bf16x6" would overflow its 512 columns. With fewer rows they stay in registers.
SINGLE_WITH_TENSOR_MEMORY = SINGLE | {width: SINGLE[width]._replace(rows=32) for width in (64, 128)}


def has_tensor_memory(capability: int) -> bool:
    """Blackwell for data centres has it, such as a B200 (sm_100). An RTX 5090 (sm_120) does not."""
    return 100 <= capability < 120


def configure(dtype: str, width: int, capability: int) -> Settings:
    if dtype != "float32":
        return HALF[width]
    return (SINGLE_WITH_TENSOR_MEMORY if has_tensor_memory(capability) else SINGLE)[width]
