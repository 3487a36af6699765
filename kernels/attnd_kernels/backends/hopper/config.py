"""The compile-time configuration of the Hopper kernel."""

from dataclasses import dataclass
from functools import cached_property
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


SM_REGISTERS = 1 << 16
PRODUCER_REGISTERS = 40  # for each thread of a producer or the tile scheduler
NAMED_BARRIERS = 16  # for one program
TRITON_BARRIERS = 3  # Triton keeps named barriers 0 to 2 for itself


@dataclass(frozen=True)
class NamedBarriers:
    """The id of the first named barrier for each use. A pipeline has one for each of its stages."""

    q: int
    k: int
    v: int
    bias: int
    ping_pong: int  # one for each consumer


@dataclass(frozen=True)
class Config:
    # What the request needs.
    dtype: str
    qk_widths: tuple[int, ...]  # a head is cut into powers of two: 96 is (64, 32)
    v_widths: tuple[int, ...]
    bias: int  # `table.NO_BIAS`, `table.ALIBI` and so on
    softcap: bool
    masked: bool  # has a mask tensor, and so tile lists
    split_kv: bool  # for few rows on many keys: split-KV, with packed GQA
    positions: bool  # has `token_positions`

    # What `tuning` chose for it.
    consumers: int  # warpgroups, each with its own rows of the work tile
    keys: int  # in one tile of K or V
    q_stages: int  # pipeline stages in shared memory, like the next three
    k_stages: int
    v_stages: int
    bias_stages: int
    # The epilogue stores through shared memory and TMA, in one pass, or in two through half the memory. With
    # 0, it stores straight from registers.
    store_passes: int
    ping_pong: bool  # the consumers alternate on the tensor cores
    programs_per_sm: int

    consumer_rows: ClassVar[int] = 64  # the M dimension of `wgmma`

    def __post_init__(self) -> None:
        if self.barriers.ping_pong + self.ping_pong * self.consumers > NAMED_BARRIERS or self.k_stages > 4:
            raise ValueError(f"too many stages for the named barriers or the tile scheduler: {self}")

    def __hash__(self) -> int:
        """Each launch looks its variant up several times, and these fields tell nearly all apart."""
        return hash((self.dtype, self.qk_widths, self.bias, self.masked, self.split_kv, self.keys))

    @property
    def pack_gqa(self) -> bool:
        """Whether a tile may interleave the rows of all the query heads that share a key head."""
        return self.split_kv

    @property
    def pairs_heads(self) -> bool:
        """Whether the two consumers may take the same rows of two heads that share a key head.

        The work tile then spans half as many rows, so it visits fewer keys at a mask's edges. A dense bias's
        tile belongs to one head.
        """
        return self.consumers == 2 and not (self.split_kv or self.dense or self.positions)

    @property
    def tma_store(self) -> bool:
        return self.store_passes > 0

    @property
    def out_widths(self) -> tuple[int, ...]:
        """The width of each of the epilogue's buffers."""
        return tuple(width // self.store_passes for width in self.v_widths) if self.tma_store else ()

    @property
    def rows(self) -> int:
        return self.consumers * self.consumer_rows

    @property
    def barriers(self) -> NamedBarriers:
        counts = self.q_stages * self.consumers, self.k_stages, self.v_stages, self.bias_stages * self.dense
        return NamedBarriers(*accumulate(counts, initial=TRITON_BARRIERS))

    @cached_property
    def tile(self) -> Tile:
        return Tile(self.rows, self.keys, self.pairs_heads, self.programs_per_sm)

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
        by_row = self.rows * (self.q_stages * qk + sum(self.out_widths))
        by_key = self.keys * (self.k_stages * qk + self.v_stages * v)
        bias = self.bias_stages * self.rows * self.keys * self.bias_element.itemsize if self.dense else 0
        return 2 * (by_row + by_key) + bias

    @property
    def producers(self) -> int:
        """One each for K and V, and one for Q unless the consumers gather their own packed rows."""
        return 2 if self.pack_gqa else 3

    @property
    def worker_warps(self) -> tuple[int, ...]:
        """The warps of each `warp_specialize` worker: every role but the one that runs on the launch's own
        warps.
        """
        return (4,) * (self.consumers - 1) + (1,) * (1 + self.producers)

    @property
    def launch_registers(self) -> int:
        """For each thread, before `setmaxnreg` moves them. The one-warp roles together fill a warpgroup."""
        return SM_REGISTERS // (self.programs_per_sm * 128 * (self.consumers + 1)) // 8 * 8

    @property
    def worker_registers(self) -> tuple[int, ...]:
        """The registers for each thread of each worker. The roles use up all that the launch reserves."""
        consumer = (self.launch_registers * (self.consumers + 1) - PRODUCER_REGISTERS) // self.consumers
        return (consumer,) * (self.consumers - 1) + (PRODUCER_REGISTERS,) * (1 + self.producers)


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
