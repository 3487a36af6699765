"""Launches the portable kernel."""

from typing import NamedTuple

from attnd_kernels.backends.base import Tensors
from attnd_kernels.backends.gpu.backend import SIGNATURE, TritonBackend, triton_dtype
from attnd_kernels.backends.gpu.compiler import INTERPRETED, Kernel
from attnd_kernels.backends.gpu.job import MASK_TENSORS, GpuJob, Tile
from attnd_kernels.backends.gpu.launch import Tables
from attnd_kernels.backends.portable import tuning
from attnd_kernels.backends.portable.kernel import portable_kernel
from attnd_kernels.spec.layouts import MAX_LATENT_DIM
from attnd_kernels.spec.problem import Problem


class PortableVariant(NamedTuple):
    dtype: str
    v_width: int  # the padded head size, of q and k as well
    rich: bool  # takes softcap, biases, mask tensors, `probs` and pages
    capability: int = 0  # of the GPU, such as 90
    positions: bool = False  # has `token_positions`
    tail: int = 0  # columns of q and k past `v_width`

    @property
    def settings(self) -> tuning.Settings:
        return tuning.configure(self.dtype, self.v_width + self.tail, self.capability)

    @property
    def tile(self) -> Tile:
        return Tile(self.settings.rows, self.settings.keys)

    @property
    def masked(self) -> bool:
        return self.rich

    @property
    def split_kv(self) -> bool:
        return True


class PortableBackend(TritonBackend[PortableVariant]):
    name = "portable"
    max_head_dim = MAX_LATENT_DIM

    def refusal(self, problem: Problem, inputs: Tensors) -> str | None:
        return "does not take float64" if problem.dtype == "float64" else None

    def common_variants(self) -> list[PortableVariant]:
        dtypes = "float32", "float16", "bfloat16"
        return [
            PortableVariant(dtype, width, rich, self._capability)
            for dtype in dtypes
            for width in (64, 128)
            for rich in (True, False)
        ]

    def _variant(self, problem: Problem, inputs: Tensors) -> PortableVariant:
        size = max(problem.head_dim, problem.v_head_dim)
        width = next((width for width in tuning.WIDTHS if width >= size), tuning.WIDTHS[-1])
        rich = (
            problem.bias != "none"
            or problem.softcap > 0
            or not MASK_TENSORS.isdisjoint(inputs)
            or "probs" in problem.outputs
            or "k" not in inputs
        )
        positions = "token_positions" in inputs
        tail = tuning.TAIL if size > width else 0
        return PortableVariant(problem.dtype, width, rich or positions, self._capability, positions, tail)

    def _make_kernel(self, variant: PortableVariant) -> Kernel:
        settings = variant.settings
        constants = {
            "DTYPE": triton_dtype(variant.dtype),
            "ROWS": settings.rows,
            "KEYS": settings.keys,
            "WIDTH": variant.v_width,
            "TAIL": variant.tail,
            "RICH": variant.rich,
            "POSITIONS": variant.positions,
            "PRECISION": "ieee" if INTERPRETED else settings.precision,  # the interpreter has no tensor cores
        }
        return Kernel(
            portable_kernel, SIGNATURE, constants, num_warps=settings.warps, num_stages=settings.stages
        )

    def _launch(
        self, kernel: Kernel, job: GpuJob, tables: Tables, bases: tuple[int, ...], stream: int
    ) -> None:
        kernel.launch(tables.work_count, stream, tables.work, bases)
