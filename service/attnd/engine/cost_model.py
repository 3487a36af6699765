"""Rough speeds of each device, from which the engine judges what is long and how much may run together."""

from typing import NamedTuple


class CostModel(NamedTuple):
    flops: float  # each second
    read_bytes: float  # of keys and values each second
    copy_bytes: float  # each second, between the arena and the device
    float32_factor: float  # how much slower float32 is than 16 bits
    slice_seconds: float  # longer work is cut into launches of this length
    round_seconds: float  # the most short work that runs between two slices

    def seconds(self, work: int, key_bytes: int, dtype: str) -> float:
        factor = self.float32_factor if dtype == "float32" else 1
        return work * factor / self.flops + key_bytes / self.read_bytes

    @property
    def piece_bytes(self) -> int:
        """The most that is copied without yielding to the scheduler."""
        return int(self.slice_seconds * self.copy_bytes / 2)


COST_MODELS = {
    "cuda": CostModel(6e14, 4e12, 1e10, 12, 0.001, 0.004),
    "cpu": CostModel(1e11, 5e9, 2e9, 1, 0.02, 0.04),
}
