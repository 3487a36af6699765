"""Rough speeds of each device, from which the engine judges what is long and how much may run together.

They only order the work. The scheduler bounds each round and slice by the clock too.
"""

from typing import NamedTuple

from attnd_kernels.spec.problem import Problem

BLOCK_ROWS = 64
ITEM_SECONDS = 30e-6  # the host's time for each cache that a request names, or each layer that it changes


class CostModel(NamedTuple):
    flops: float  # each second
    read_bytes: float  # of keys and values each second
    copy_bytes: float  # each second, between the arena and the device
    float32_factor: float  # how much slower float32 is than 16 bits
    block_seconds: float  # the least that a sequence's block of rows takes, however few keys it sees
    tile_seconds: float  # and then each of its heads
    slice_seconds: float  # longer work is cut into launches of this length
    round_seconds: float  # the most short work that runs between two slices
    turn_seconds: float  # a tenant's part of a round while others are busy; on a GPU, enough to fill a batch

    def seconds(self, work: int, key_bytes: int, dtype: str) -> float:
        factor = self.float32_factor if dtype == "float32" else 1
        return work * factor / self.flops + key_bytes / self.read_bytes

    def job_seconds(self, problem: Problem, key_bytes: int, work: int, mask_heads: int = 1) -> float:
        """Many tiny sequences, or a very narrow mask, cost far more than their flops.

        `mask_heads` is how many heads have sparse masks of their own, and so blocks of their own.
        """
        blocks = int((-(-problem.ranges.sq // BLOCK_ROWS)).sum()) if problem.batch > 1 else 1
        blocks = max(blocks, problem.batch, -(-problem.rows // BLOCK_ROWS))
        overhead = blocks * (mask_heads * self.block_seconds + problem.heads * self.tile_seconds)
        return max(self.seconds(work, key_bytes, problem.dtype), overhead)

    @property
    def piece_bytes(self) -> int:
        """The most that is copied without yielding to the scheduler."""
        return int(self.slice_seconds * self.copy_bytes / 2)


COST_MODELS = {
    "cuda": CostModel(6e14, 4e12, 1e10, 12, 2e-7, 5e-8, 0.001, 0.004, 0.001),
    "cpu": CostModel(1e11, 5e9, 2e9, 1, 4e-4, 2e-6, 0.02, 0.04, 0.002),
}
