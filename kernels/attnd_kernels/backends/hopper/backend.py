"""Launches the Hopper kernel."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from triton.runtime.jit import mangle_type

from attnd_kernels.backends.base import Tensors
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.gpu.backend import SIGNATURE, TritonBackend
from attnd_kernels.backends.gpu.compiler import Kernel
from attnd_kernels.backends.gpu.job import GpuJob, is_masked
from attnd_kernels.backends.gpu.launch import Bases, Tables
from attnd_kernels.backends.gpu.operands import bias_kind
from attnd_kernels.backends.gpu.sequences import uses_split_kv
from attnd_kernels.backends.hopper import tuning
from attnd_kernels.backends.hopper.config import Config, Constants
from attnd_kernels.backends.hopper.kernel import hopper_kernel
from attnd_kernels.backends.hopper.shared_code import share_consumer_code
from attnd_kernels.backends.hopper.tma import anchor, descriptor
from attnd_kernels.pages import Paged
from attnd_kernels.spec.forms import KEPT_FORMS
from attnd_kernels.spec.problem import Form, Problem

# The kernel takes a row's maximum before it scales, and divides ALiBi's slopes by the scale.
MIN_SCALE, MAX_SCALE = 2.0**-30, 2.0**30


class RowShapes(NamedTuple):
    """What the TMA descriptors fix, and so what jobs must agree on to share a launch."""

    head_dim: int
    v_head_dim: int
    q_stride: int
    k_stride: int
    v_stride: int
    bias_stride: int
    out_stride: int


class HopperBackend(TritonBackend[Config]):
    name = "hopper"
    merge_uses_pdl = True

    def refusal(self, problem: Problem, inputs: Tensors) -> str | None:
        return _refusal(problem.form)

    def common_variants(self) -> list[Config]:
        features = (table.NO_BIAS, False), (table.ALIBI, False), (table.NO_BIAS, True)
        return [
            tuning.configure(dtype, size, size, bias, False, masked, split_kv, small_tiles=small_tiles)
            for dtype in ("float16", "bfloat16")
            for size in (64, 128)
            for bias, masked in features
            for split_kv in (False, True)
            for small_tiles in (False, True)
        ]

    def prepare(self, problem: Problem, inputs: Tensors, paged: Paged | None = None) -> GpuJob:
        job = super().prepare(problem, inputs, paged)
        parts = job.parts
        bias_stride = (
            parts.operands[table.BIAS].strides[table.ROW_AXIS] if table.BIAS in parts.operands else 0
        )
        row_strides = parts.strides[table.ROW_AXIS :: table.AXES]
        job.batch_key = (
            job.variant,
            (parts.format.head_dim, parts.format.v_head_dim, row_strides, bias_stride),
        )
        return job

    def _variant(self, problem: Problem, inputs: Tensors) -> Config:
        return tuning.configure(
            problem.dtype,
            problem.head_dim,
            problem.v_head_dim,
            bias_kind(problem, inputs),
            problem.softcap > 0,
            is_masked(problem, inputs),
            uses_split_kv(problem),
            "token_positions" in inputs,
            _wants_small_tiles(problem),
        )

    def _make_kernel(self, variant: Config) -> Kernel:
        any_shapes = RowShapes(sum(variant.qk_widths), variant.v_width, 16, 16, 16, 16, 16)
        names = [name for name in hopper_kernel.arg_names if name.endswith("_desc")]
        descriptors = dict(zip(names, _descriptors(self._device, variant, any_shapes), strict=True))
        types = {name: mangle_type(value) for name, value in descriptors.items()}
        scalars = {"count": "i32", "dealt": "i32", "counter": "i64", "busy_consumers": "i32"}
        signature = SIGNATURE | {"bases": ("i64",) * (table.OPERANDS + 1)} | scalars | types
        edit = partial(share_consumer_code, variant) if variant.consumers > 1 else None
        constants = {"C": Constants(variant)}
        return Kernel(hopper_kernel, signature, constants, edit, maxnreg=variant.launch_registers)

    def _launch(
        self, kernel: Kernel, job: GpuJob, tables: Tables, bases: tuple[int, ...], stream: int
    ) -> None:
        config: Config = job.variant  # type: ignore[assignment]
        count, counter = tables.work_count, tables.counter
        anchor_base, descriptors = _encoded(kernel, self._device, *job.batch_key)  # type: ignore[misc]
        bases += anchor_base
        busy_consumers = 1 if tables.most_rows <= Config.consumer_rows else config.consumers
        programs = min(count, self._num_sms * config.programs_per_sm)
        # The host cannot tell how many keys a mask tensor leaves to each work tile.
        dealt = int(count <= 2 * programs and not config.masked)
        kernel.launch(
            programs, stream, tables.work, bases, count, dealt, counter, busy_consumers, *descriptors
        )


def _wants_small_tiles(problem: Problem) -> bool:
    """Whether large tiles would be half empty, mix a `block_mask`'s blocks, or have too few iterations."""
    if uses_split_kv(problem):
        return problem.rows * (problem.heads // problem.kv_heads) <= Config.consumer_rows
    block_size = problem.sparse and problem.sparse.block_size
    if block_size and min(block_size) <= Config.consumer_rows:
        return True
    rows = problem.batch * problem.rows if problem.shared_range else int(problem.ranges.sq.sum())
    has_small_head = max(problem.head_dim, problem.v_head_dim) <= tuning.SMALL_HEAD
    if not has_small_head and rows * problem.heads > tuning.SMALL_REQUEST:
        return False
    few_keys = tuning.FEW_KEYS if has_small_head else tuning.FEWER_KEYS
    return problem.keys <= few_keys or problem.area <= few_keys * rows


@lru_cache(KEPT_FORMS)
def _refusal(form: Form) -> str | None:
    if form.dtype not in ("float16", "bfloat16"):
        return "takes only float16 and bfloat16"
    if max(form.head_dim, form.v_head_dim) > sum(tuning.WIDTHS[-1]):
        return f"takes head sizes up to {sum(tuning.WIDTHS[-1])}"
    if form.return_probs:
        return "does not return probs"
    if not (MIN_SCALE <= form.scale <= MAX_SCALE and MIN_SCALE <= (form.softcap or 1) <= MAX_SCALE):
        return "takes a scale and a softcap from 2^-30 to 2^30"
    return None


@lru_cache(1024)
def _encoded(
    kernel: Kernel, device: torch.device, config: Config, sizes: tuple[Any, ...]
) -> tuple[Bases, tuple[Any, ...]]:
    """The anchor as one more base, and the TMA descriptors as the launcher takes them, for a batch key."""
    head_dim, v_head_dim, (q, out, k, v), bias = sizes
    shapes = RowShapes(head_dim, v_head_dim, q, k, v, bias, out)
    return (anchor(device).data_ptr(),), kernel.encode(_descriptors(device, config, shapes))


def _descriptors(device: torch.device, config: Config, shapes: RowShapes) -> list[Any]:
    """The TMA descriptors in the kernel's order: two each for q, k and v, one for the bias, two for out."""

    def pieces(rows: int, widths: tuple[int, ...], size: int, stride: int, passes: int = 1) -> list[Any]:
        used = [
            descriptor(
                device, config.dtype, rows, width, min(size - piece * widths[0], width * passes), stride
            )
            for piece, width in enumerate(widths)
        ]
        return used + [None] * (2 - len(used))

    rows, keys = config.consumer_rows, config.keys
    return [
        *pieces(rows, () if config.pack_gqa else config.qk_widths, shapes.head_dim, shapes.q_stride),
        *pieces(keys, config.qk_widths, shapes.head_dim, shapes.k_stride),
        *pieces(keys, config.v_widths, shapes.v_head_dim, shapes.v_stride),
        descriptor(device, config.bias_dtype, rows, keys, keys, shapes.bias_stride) if config.dense else None,
        *pieces(rows, config.out_widths, shapes.v_head_dim, shapes.out_stride, config.store_passes),
    ]
