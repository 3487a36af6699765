"""Launches the wide kernel, with the plan and the merge kernel of `decode`."""

from attnd_kernels.backends.base import Tensors
from attnd_kernels.backends.decode.backend import (
    SIGNATURE,
    DecodeBackend,
    DecodeVariant,
    needs_rich_kernel,
    sharing_rows,
)
from attnd_kernels.backends.decode.tuning import FEW_ROWS, Settings
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.compiler import Kernel
from attnd_kernels.backends.portable.tuning import TAIL, WIDTHS
from attnd_kernels.backends.wide.kernel import LAUNCH_REGISTERS, wide_kernel
from attnd_kernels.spec.kv_layout import KVLayout
from attnd_kernels.spec.problem import Problem

NARROW, WIDTH = WIDTHS[-2:]
MOST_SEQUENCES = 1024  # with no cache: `portable` plans more in far less of the host's time

# A split leaves 2 KB for each row in scratch memory, as much as two latent keys. So many rows get long ones.
_MANY = Settings(64, 64, 4, 2, folds=False, spreads=False)
_FEW = _MANY._replace(short_split_keys=512)


def configure(rows: int) -> Settings:
    return _FEW if rows <= 2 * FEW_ROWS else _MANY


class WideBackend(DecodeBackend):
    name = "wide"
    sparse_masks = frozenset({"key_indices", "token_positions"})

    def refusal(self, problem: Problem, inputs: Tensors) -> str | None:
        if problem.head_dim <= NARROW and problem.v_head_dim <= NARROW:
            return f"takes only head sizes above {NARROW}"
        if problem.dtype not in ("float16", "bfloat16"):
            return "takes only float16 and bfloat16"
        if "probs" in problem.outputs:
            return "does not return probs"
        if "k" not in inputs or "key_indices" in inputs:
            return super().refusal(problem, inputs)
        if "mask_values" in inputs:  # `portable` skips the tiles that it hides
            return "takes mask_values only over a cache, or with key_indices"
        return f"takes at most {MOST_SEQUENCES} sequences" if problem.batch > MOST_SEQUENCES else None

    def reads(self, layout: KVLayout) -> bool:
        is_aligned_latent = "v" not in layout.parts and not layout.parts["k"].width % table.ALIGN
        return not layout.is_quantised or (is_aligned_latent and super().reads(layout))

    def is_fastest(self, problem: Problem, inputs: Tensors, layout: KVLayout | None) -> bool:
        """`decode` widens fp8 faster, which counts for more where there are few rows."""
        if layout and layout.is_quantised:
            return self.reads(layout) and sharing_rows(problem, inputs) > FEW_ROWS
        return True

    def common_variants(self) -> list[DecodeVariant]:
        return []

    def _variant(self, problem: Problem, inputs: Tensors, is_fp8: bool = False) -> DecodeVariant:
        positions, latent = "token_positions" in inputs, bool(problem.v_from_k)
        has_tail = problem.head_dim > (problem.v_head_dim if is_fp8 else WIDTH)
        return DecodeVariant(
            problem.dtype,
            WIDTH,
            needs_rich_kernel(problem, inputs),
            configure(sharing_rows(problem, inputs)),
            has_tail * TAIL,
            latent,
            is_fp8,
            positions=positions,
            listed="key_indices" in inputs,
        )

    def _make_kernels(self, variant: DecodeVariant) -> list[Kernel]:
        constants = {"C": self._constants(variant, paged=False)}
        kernel = Kernel(wide_kernel, SIGNATURE, constants, maxnreg=LAUNCH_REGISTERS)
        return [kernel, self._merger(variant, False)]
