"""All that one build of the kernel fixes."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import triton.language as tl

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.backend import triton_dtype
from attnd_kernels.backends.gpu.job import Tile

_BIAS_DTYPES = {
    table.DENSE_FLOAT32: "float32",
    table.DENSE_FLOAT16: "float16",
    table.DENSE_BFLOAT16: "bfloat16",
}


@dataclass(frozen=True)
class Config:
    # What the request needs.
    dtype: str
    qk_widths: tuple[int, ...]  # a head is cut into powers of two: 96 is (64, 32)
    v_widths: tuple[int, ...]
    bias: int  # a kind from `table`
    softcap: bool
    masked: bool  # has `mask_values`
    short: bool  # packs heads and splits keys

    # What `tuning` chose for it.
    keys: int  # in a tile
    q_slots: int  # buffers in shared memory, like the next three
    k_slots: int
    v_slots: int
    bias_slots: int
    staged: bool  # the output leaves through shared memory and the copy engine, not from registers
    turns: bool  # warpgroups take turns at the matrix units

    groups: ClassVar[int] = 2  # warpgroups that compute, each on its own rows
    group_rows: ClassVar[int] = 64  # fixed by the matrix instruction
    launch_registers: ClassVar[int] = 168  # for each thread, before the roles share them out

    def __post_init__(self) -> None:
        if self.barriers[-1] + self.turns * self.groups > 16 or self.k_slots > 4:
            raise ValueError(f"too many slots for the barriers and the ring of tasks: {self}")

    @property
    def rows(self) -> int:
        return self.groups * self.group_rows

    @property
    def barriers(self) -> tuple[int, ...]:
        """The first numbered barrier for q, k, v, the bias and the turns. Triton keeps 0 to 2 for itself."""
        counts = self.q_slots * self.groups, self.k_slots, self.v_slots, self.bias_slots * self.dense
        return tuple(accumulate(counts, initial=3))

    @property
    def tile(self) -> Tile:
        return Tile(self.rows, self.keys)

    @property
    def v_width(self) -> int:
        return sum(self.v_widths)

    @property
    def dense(self) -> bool:
        return self.bias in _BIAS_DTYPES

    @property
    def bias_dtype(self) -> str:
        return _BIAS_DTYPES[self.bias]

    @property
    def element(self) -> Any:
        return triton_dtype(self.dtype)

    @property
    def bias_element(self) -> Any:
        return triton_dtype(self.bias_dtype)

    @property
    def shared_bytes(self) -> int:
        qk, v = sum(self.qk_widths), self.v_width
        by_row = self.rows * (self.q_slots * qk + self.staged * v)
        by_key = self.keys * (self.k_slots * qk + self.v_slots * v)
        bias = self.bias_slots * self.rows * self.keys * self.bias_element.itemsize if self.dense else 0
        return 2 * (by_row + by_key) + bias

    @property
    def loaders(self) -> int:
        """Warps: for keys, for values, and for queries unless the warpgroups gather their own."""
        return 2 if self.short else 3

    @property
    def worker_warps(self) -> tuple[int, ...]:
        """For each role but the first warpgroup's, which is the launch's own."""
        return (4,) * (self.groups - 1) + (1,) * (1 + self.loaders)

    @property
    def worker_registers(self) -> tuple[int, ...]:
        """For each thread, likewise. Together the roles use all that `launch_registers` reserves."""
        return (232,) * (self.groups - 1) + (40,) * (1 + self.loaders)


@dataclass(frozen=True)
class Constants:
    """A `Config` as the kernel's `C`: Triton's compiler wants each attribute wrapped as a constant."""

    config: Config

    def __getattr__(self, name: str) -> Any:
        if name == "config" or name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self.config, name)
        return (
            tl.tuple([tl.constexpr(item) for item in value])
            if isinstance(value, tuple)
            else tl.constexpr(value)
        )
