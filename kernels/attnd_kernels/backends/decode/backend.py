"""Launches the decode kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import get_ident
from typing import NamedTuple, cast

import torch
import triton.language as tl

from attnd_kernels.backends.base import Job, Tensors
from attnd_kernels.backends.decode import records, tuning
from attnd_kernels.backends.decode.constants import Constants
from attnd_kernels.backends.decode.kernel import decode_kernel, prefix_kernel, spread_kernel
from attnd_kernels.backends.decode.partials import merge_kernel
from attnd_kernels.backends.decode.records import Record, Recorder
from attnd_kernels.backends.gpu import fetch, fp8, table
from attnd_kernels.backends.gpu import operands as forms
from attnd_kernels.backends.gpu.backend import CompiledBackend, triton_dtype
from attnd_kernels.backends.gpu.compiler import INTERPRETED, Kernel
from attnd_kernels.backends.gpu.job import JobRow
from attnd_kernels.backends.gpu.merge import merge_options
from attnd_kernels.backends.gpu.staging import Staging, lasting_copy, ring_for
from attnd_kernels.backends.portable.tuning import TAIL, WIDTHS
from attnd_kernels.pages import GAP, NO_GAP, Paged, Pages
from attnd_kernels.spec.kv_layout import KVLayout
from attnd_kernels.spec.layouts import MAX_LATENT_DIM
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import keys_seen
from attnd_kernels.spec.sparse import SPARSE_NAMES
from attnd_kernels.views import like_scores, sparse_masks

_MERGE_SIGNATURE = {"tables": ("i64",) * 3, "scratch": ("i64",) * 2}
SIGNATURE = _MERGE_SIGNATURE | {"first": "i32"}
_SPREAD_SIGNATURE = SIGNATURE | {"span": "i32"}
KEPT_FLOATS = 1 << 21  # split-KV scratch memory up to this size is reused from launch to launch
# fp8 pages that would need more scratch memory than this for another kernel are read here, however slowly.
MOST_WIDENED_BYTES = 2 << 30
# For a request with no cache. The host makes a record for each sequence, and an entry for each work tile.
MOST_SEQUENCES = 1 << 16
MOST_LISTS = 1 << 25


class DecodeVariant(NamedTuple):
    dtype: str
    width: int  # of v, and of q and k without their tail
    rich: bool  # takes softcap, biases other than ALiBi, and `mask_values`
    settings: tuning.Settings
    tail: int = 0  # more columns of q and k
    latent: bool = False  # has `v_from_k`
    fp8: bool = False
    sparse: bool = False  # has `key_ranges` or `block_mask`
    positions: bool = False  # has `token_positions`
    listed: bool = False  # has `key_indices`
    probs: bool = False
    full_width: bool = False  # whether fp8 rows have all `width` columns, which spares masks and multiplies


@dataclass(slots=True, eq=False)
class DecodeJob(Job):
    parts: JobRow
    ending: bytes  # of its row: the fields that `records.py` adds
    row: bytes
    recorder: Recorder
    records: list[Record]
    lists: torch.Tensor | None = None  # `key_indices`, as the kernel reads it


class Launch(NamedTuple):
    """A batch whose tables are on the device."""

    variant: DecodeVariant
    work: table.Addresses
    work_count: int
    merges: table.Addresses
    merge_count: int
    scratch: records.Scratch
    held: tuple[object, ...]  # keeps alive the memory behind those addresses
    per_sm: int  # this and `spread` are those of `records.Plan`
    spread: int
    prefixes: table.Addresses
    prefix_count: int


class DecodeBackend(CompiledBackend[DecodeVariant]):
    name = "decode"
    sparse_masks = frozenset(SPARSE_NAMES)
    max_head_dim = MAX_LATENT_DIM

    def __init__(self, device: torch.device, capability: int = 0) -> None:
        super().__init__(device, capability)
        self._fetch_kernel = fetch.make_kernel()
        self.fetch = partial(fetch.fetch, self._fetch_kernel)
        self._kept: dict[tuple[int, int], torch.Tensor] = {}  # scratch memory, by stream and thread

    def refusal(self, problem: Problem, inputs: Tensors) -> str | None:
        if problem.dtype == "float64":
            return "does not take float64"
        if "key_indices" in inputs:
            return _too_many_lists(problem, inputs)
        if "k" in inputs:
            return "takes only keys that lie in pages, or that key_indices lists"
        return "returns probs only with key_indices" if "probs" in problem.outputs else None

    def reads(self, layout: KVLayout) -> bool:
        return "k_rotary" not in layout.parts or layout.parts["k_rotary"].width <= TAIL

    def is_fastest(self, problem: Problem, inputs: Tensors, layout: KVLayout | None) -> bool:
        """Whether it should take these pages, although another back end could."""
        rows = sharing_rows(problem, inputs)
        if problem.rows <= 1 or rows <= tuning.MOST_ROWS or "key_indices" in inputs:
            return True
        if not (layout and layout.is_quantised and self.reads(layout)):
            return False
        widened = KVLayout.of(layout.shape._replace(storage_dtype=None)).token_bytes
        keys = sum(map(keys_seen, problem.ranges.each()))
        return rows <= tuning.MOST_FP8_ROWS or keys * widened > MOST_WIDENED_BYTES

    def common_variants(self) -> list[DecodeVariant]:
        return [
            self._configured(DecodeVariant(dtype, width, rich, tuning.UNSET), rows)
            for dtype in ("float32", "float16", "bfloat16")
            for width in (64, 128)
            for rich, rows in ((False, 1), (True, 1), (True, tuning.MOST_ROWS))
        ]

    def prepare(self, problem: Problem, inputs: Tensors, paged: Paged | None = None) -> DecodeJob:
        variant = self._variant(problem, inputs, bool(paged and paged.pages.layout.is_quantised))
        return self.prepare_as(variant, problem, inputs, paged)

    def prepare_as(
        self, variant: DecodeVariant, problem: Problem, inputs: Tensors, paged: Paged | None
    ) -> DecodeJob:
        """For a benchmark, the variant may have other settings than its usual ones."""
        parts, pages = JobRow(problem, inputs, paged), paged.pages if paged else None
        if pages:  # `JobRow` takes K and V to have the dtype of q. PAGES only says that there is a table.
            parts.operands[table.K] = parts.operands[table.PAGES] = forms.operand(pages.k, "_hsd")
            parts.operands[table.V] = forms.operand(pages.v, "_hsd")
        masked_from: Sequence[int] = [table.NO_KEY] * problem.batch
        if "mask_values" in inputs:
            visible = like_scores(inputs["mask_values"], problem)
            parts.operands[table.MASK_BITS] = forms.broadcast(visible)
            parts.mask_step = visible.stride(3) if visible.shape[3] > 1 else 0
            masked_from = (paged and paged.masked_from) or [0] * problem.batch

        lists, group = _key_lists(problem, inputs), problem.heads // problem.kv_heads
        pool, listed = pages and (pages.address, pages.shape), None if lists is None else lists.shape[3]
        recorder = Recorder(
            problem.heads, group, variant.settings, self._num_sms, _pack(problem, inputs), pool, listed
        )
        made, token, key = [], 0, 0
        for index, ranges in enumerate(forms.kernel_ranges(problem).each()):
            q_index, k_index = (token, key) if problem.packed else (index, index)
            outline = recorder.outline(ranges, index, q_index, masked_from[index], 0, 0 if paged else k_index)
            its_pages = paged.kernel_table(index, ranges[table.SK]) if paged else GAP.pack(*NO_GAP)
            made.append((outline, records.NO_PLACES + its_pages))
            token, key = token + ranges[table.SQ], key + ranges[table.SK]
        ending = _job_ending(min(variant.width, parts.format.head_dim), pages, lists)
        arguments = problem, inputs, parts.outputs, self.name, variant, (self.name, variant)
        return DecodeJob(
            *arguments, parts, ending, parts.whole_row() + ending, recorder, made, lists, paged=paged
        )

    def run(self, jobs: Sequence[Job]) -> None:
        with self._on_device():
            is_captured = self._on_gpu and torch.cuda.is_current_stream_capturing()
            launch = self.upload(jobs, captured=is_captured)
            if is_captured:
                self._in_graphs += [launch.held[0], *(cast(DecodeJob, job).parts.cached for job in jobs)]
            self.launch(launch)

    def run_in_slices(self, job: Job, slices: int) -> Iterator[None]:
        with self._on_device():
            launch = self.upload([job], lasting=True)
        programs = launch.prefix_count + launch.work_count
        step = max(-(-programs // slices), 1)
        step += -step % self._num_sms
        for first in range(0, programs, step):
            if first:
                yield
            with self._on_device():
                self.launch(launch, first, step)

    def kernels(self, variant: DecodeVariant) -> list[Kernel]:
        return [*super().kernels(variant), self._fetch_kernel]

    def upload(self, jobs: Sequence[Job], lasting: bool = False, captured: bool = False) -> Launch:
        """Plans a batch and copies its tables. They serve only until this thread's next upload, unless they
        are `lasting`, or are written at once for a CUDA graph that is being `captured`.
        """
        batch = cast(Sequence[DecodeJob], jobs)
        variant = cast(DecodeVariant, batch[0].variant)
        plan = records.make_plan([job.records for job in batch], variant.settings, self._num_sms)
        content = b"".join([plan.work, plan.merges, plan.prefixes, *(job.row for job in batch), plan.records])
        owner: Staging | torch.Tensor | None
        if captured:
            address = (owner := lasting_copy(content, self._device)).data_ptr()
        elif lasting:
            address = (owner := Staging(content, self._device)).address
        else:
            address, owner = ring_for(self._device, self._stream()).send(content, self.fetch)
        merges = address + len(plan.work)
        prefixes = merges + len(plan.merges)
        shared = prefixes + len(plan.prefixes), address + len(content) - len(plan.records)

        scratch, partial_at = None, 0
        if plan.scratch_rows:
            floats = plan.scratch_rows * (variant.width + 2)
            # An in-process call has no pages, and must keep none of torch's memory: see `lasting_copy`.
            may_keep = batch[0].paged and not (lasting or captured)
            scratch = (self._scratch_for_one_launch if may_keep else self._new_scratch)(floats)
            partial_at = scratch.data_ptr()
        return Launch(
            variant,
            table.Addresses(*shared, address),
            len(plan.work) // records.ENTRY_BYTES,
            table.Addresses(*shared, merges),
            len(plan.merges) // records.ENTRY_BYTES,
            records.Scratch(partial_at, partial_at + 4 * plan.scratch_rows * variant.width),
            (owner, scratch),
            plan.per_sm,
            plan.spread,
            table.Addresses(*shared, prefixes),
            plan.prefix_count,
        )

    def launch(self, launch: Launch, first: int = 0, most: int | None = None) -> None:
        """Starts at most `most` programs from `first` on, and the merge kernel if they include the last.

        Those over shared prefixes come last.
        """
        kernels, stream, own = self._kernels(launch.variant), self._stream(), launch.work_count
        attend, merge = kernels[2:4] if launch.spread else kernels[:2]
        programs = own + launch.prefix_count
        stop = programs if most is None else min(programs, first + most)
        if first < own:
            arguments = min(stop, own) - first, stream, launch.work, launch.scratch, first
            if launch.spread:
                attend.launch(*arguments, launch.spread)
            else:  # a kernel with a limit on its registers would otherwise run three programs on an SM
                only_two = launch.per_sm == 2 and launch.variant.settings.registers is not None
                attend.launch(*arguments, reserve=self._sm_shared_bytes // 3 if only_two else 0)
        if (shared := max(first, own)) < stop:
            kernels[-1].launch(stop - shared, stream, launch.prefixes, launch.scratch, shared - own)
        if launch.merge_count and stop == programs:
            merge.launch(launch.merge_count, stream, launch.merges, launch.scratch)

    def _scratch_for_one_launch(self, floats: int) -> torch.Tensor:
        """Small scratch memory can be reused, since the stream runs each merge before the next launch."""
        if floats > KEPT_FLOATS:
            return self._new_scratch(floats)
        if (key := (self._stream(), get_ident())) not in self._kept:
            self._kept[key] = self._new_scratch(KEPT_FLOATS)
        return self._kept[key]

    def _new_scratch(self, floats: int) -> torch.Tensor:
        return torch.empty(floats, dtype=torch.float32, device=self._device)

    def _variant(self, problem: Problem, inputs: Tensors, is_fp8: bool = False) -> DecodeVariant:
        head_dim, latent, listed = problem.head_dim, bool(problem.v_from_k), "key_indices" in inputs
        if is_fp8 and latent:
            main, has_tail = problem.v_head_dim, head_dim > problem.v_head_dim
        else:
            has_tail = head_dim > WIDTHS[-1]
            main = max(head_dim - has_tail * TAIL, problem.v_head_dim)
        rows = sharing_rows(problem, inputs)
        sparse, positions = "key_ranges" in inputs or "block_mask" in inputs, "token_positions" in inputs
        # Many rows mostly come from speculative decoding with a tree mask, so only the rich kernel is built
        # for them. Latent attention has them in every step.
        rich = needs_rich_kernel(problem, inputs) or (rows > tuning.FEW_ROWS and not latent)
        width = next(width for width in WIDTHS if width >= main)
        variant = DecodeVariant(
            problem.dtype,
            width,
            rich,
            tuning.UNSET,
            has_tail * TAIL,
            latent,
            is_fp8,
            sparse,
            positions,
            listed,
            "probs" in problem.outputs,
            is_fp8 and problem.v_head_dim == width and (latent or head_dim == width),
        )
        return self._configured(variant, rows)

    def _configured(self, variant: DecodeVariant, rows: int) -> DecodeVariant:
        dtype, width, fp8, latent = variant.dtype, variant.width, variant.fp8, variant.latent
        settings = tuning.configure(dtype, width, rows, self._capability, fp8, latent)
        if variant.rich or variant.sparse or variant.listed:  # under a limit on registers they would spill
            settings = settings._replace(prefix_rows=0, registers=None)
        if variant.listed:
            # The list is one more look-up before each load. Triton loads a tile of it anew for each layout
            # only if it has fewer entries than there are threads; converting it instead can fail to compile.
            settings = settings._replace(keys=min(settings.keys, 64), stages=settings.stages * 3 // 2)
        if variant.probs:  # they need a row's whole sum, so one program takes all of its keys
            settings = settings._replace(split_waves=0, spreads=False)
        return variant._replace(settings=settings)

    def _make_kernels(self, variant: DecodeVariant) -> list[Kernel]:
        """The attention kernel and its merge; then any pair for spread launches, and any prefix kernel."""
        settings, constants = variant.settings, self._constants(variant, paged=not variant.listed)
        options = {"num_warps": settings.warps, "num_stages": settings.stages}
        limited = options | {"maxnreg": settings.registers}
        kernels = [
            Kernel(decode_kernel, SIGNATURE, {"C": constants}, **limited),
            self._merger(variant, False),
        ]
        if settings.spreads:
            kernels.append(Kernel(spread_kernel, _SPREAD_SIGNATURE, {"C": constants}, **limited))
            kernels.append(self._merger(variant, True))
        if settings.prefix_rows:
            constants = replace(constants, rows=tl.constexpr(settings.prefix_rows))
            early = options | {"launch_pdl": self._capability >= 90}
            kernels.append(Kernel(prefix_kernel, SIGNATURE, {"C": constants}, **early))
        return kernels

    def _constants(self, variant: DecodeVariant, paged: bool) -> Constants:
        values = variant._asdict() | variant.settings._asdict()
        values |= {
            "dtype": triton_dtype(variant.dtype),
            "size": getattr(torch, variant.dtype).itemsize,
            "paged": paged,
            "precision": "ieee" if INTERPRETED else variant.settings.precision,
            "converts_fp8": self._capability >= fp8.LEAST_CAPABILITY,
            "pdl": self._capability >= 90,
        }
        return Constants(**{name: tl.constexpr(values[name]) for name in Constants.__annotations__})

    def _merger(self, variant: DecodeVariant, spread: bool) -> Kernel:
        arguments = variant.dtype, variant.width, spread, self._capability >= 90
        return cast(Kernel, self._shared_kernel(_make_merger, *arguments))


def _make_merger(dtype: str, width: int, spread: bool, pdl: bool) -> Kernel:
    options = merge_options(width, pdl)
    if spread:  # more warps, to fold with
        options |= {"num_warps": 4 if width <= 128 else 8, "maxnreg": tuning.THIRD_OF_REGISTERS}
    constants = {"DTYPE": triton_dtype(dtype), "WIDTH": width, "SPREAD": spread, "PDL": pdl}
    return Kernel(merge_kernel, _MERGE_SIGNATURE, constants, **options)


def needs_rich_kernel(problem: Problem, inputs: Tensors) -> bool:
    has_tensor = "mask_values" in inputs or "token_positions" in inputs
    return problem.bias not in ("none", "alibi") or problem.softcap > 0 or has_tensor


def sharing_rows(problem: Problem, inputs: Tensors) -> int:
    """The rows, over all heads, that may share a key tile."""
    return _pack(problem, inputs) * (1 if "key_indices" in inputs else problem.rows)


def _too_many_lists(problem: Problem, inputs: Tensors) -> str | None:
    if problem.batch > MOST_SEQUENCES:
        return f"takes key_indices for at most {MOST_SEQUENCES} sequences"
    if int(problem.ranges.sq.sum()) * (problem.heads // _pack(problem, inputs)) > MOST_LISTS:
        return f"takes at most {MOST_LISTS} lists of key_indices, over all rows and heads"
    return None


def _pack(problem: Problem, inputs: Tensors) -> int:
    """The query heads that share a tile: those of a key head, unless each lists keys of its own."""
    lists = sparse_masks(problem, inputs).key_indices if "key_indices" in inputs else None
    has_own = lists is not None and lists.shape[1] > problem.kv_heads and lists.stride(1)
    return 1 if has_own else problem.heads // problem.kv_heads


def _key_lists(problem: Problem, inputs: Tensors) -> torch.Tensor | None:
    """`key_indices` as `[b, h, rows, n]`, with each list contiguous."""
    lists = sparse_masks(problem, inputs).key_indices if "key_indices" in inputs else None
    if lists is None or lists.stride(3) == 1:
        return lists
    return (lists if lists.stride(1) else lists[:, :1]).contiguous()


def _job_ending(main_width: int, pages: Pages | None, lists: torch.Tensor | None) -> bytes:
    stored: tuple[int, ...] = main_width, 0, 0, 0, 0
    if pages and pages.layout.is_quantised:
        parts = pages.layout.parts
        k_scales, rotary = parts["k_scale"], parts.get("k_rotary", parts["k"])
        addresses = (
            pages.address + part.offset for part in (k_scales, parts.get("v_scale", k_scales), rotary)
        )
        stored = parts["k"].width, *addresses, rotary.row_bytes
    if lists is None:
        return records.JOB_ENDING.pack(*stored, 0, 0, 0, 0, 0)
    _, address, strides = forms.broadcast(lists)
    return records.JOB_ENDING.pack(*stored, lists.shape[3], address, *strides)
