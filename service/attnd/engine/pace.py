"""Rough speeds, from which the engine judges what is long and how much may run together."""

from typing import NamedTuple


class Pace(NamedTuple):
    flops: float  # a second, like the next two
    read_bytes: float  # of keys and values
    copy_bytes: float  # between the arena and the device
    float32_factor: float  # how much slower it is than 16 bits
    slice_seconds: float  # longer work is cut into launches of this length
    round_seconds: float  # of short orders that run together

    def seconds(self, work: int, key_bytes: int, dtype: str) -> float:
        factor = self.float32_factor if dtype == "float32" else 1
        return work * factor / self.flops + key_bytes / self.read_bytes

    @property
    def piece_bytes(self) -> int:
        """The most that is copied without a pause."""
        return int(self.slice_seconds * self.copy_bytes / 2)


PACES = {
    "cuda": Pace(6e14, 4e12, 1e10, 12, 0.001, 0.004),
    "cpu": Pace(1e11, 5e9, 2e9, 1, 0.02, 0.04),
}
