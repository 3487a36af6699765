"""The cases of `benchmarks.decode`, and their targets."""

from dataclasses import dataclass, replace

from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.kv_layout import FP8

GQA = CacheShape(8, 128, 128, "bfloat16")
MLA = CacheShape(1, 576, 512, "bfloat16", v_from_k=512)
FP8_GQA = GQA._replace(storage_dtype=FP8)


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    shape: CacheShape = GQA
    heads: int = 32
    rows: int = 1
    shared: int = 0  # the sequences are forks of one cache of so many tokens, in whole pages
    listed: int = 0  # the length of each row's `key_indices`, drawn at random
    target: float | None = None  # over the fastest peer that reads pages; with no cache, over any
    baseline: "Case | None" = None  # another case that we run, to compare with
    baseline_target: float | None = None


def _steps(batch: int, length: int, target: float = 1.0) -> Case:
    return Case(f"{batch}x{length}", (length,) * batch, target=target)


def _in_fp8(case: Case, over_bfloat16: float | None = None) -> Case:
    shape = case.shape._replace(storage_dtype=FP8)
    return replace(case, name=f"fp8, {case.name}", shape=shape, baseline=case, baseline_target=over_bfloat16)


def _latent(length: int, heads: int, target: float | None = None) -> Case:
    return Case(f"MLA 64x{length}, {heads} heads", (length,) * 64, MLA, heads, target=target)


def _forks(batch: int, shared: int, over_copies: float) -> Case:
    name, copies = f"{batch} forks of {shared}, each with 256 more", Case("copies", (shared + 256,) * batch)
    return replace(copies, name=name, shared=shared, target=2.0, baseline=copies, baseline_target=over_copies)


SUITES = {
    "bfloat16": [
        _steps(64, 4096),
        _steps(1, 131072),
        _steps(256, 512),
        _steps(1, 2048, 0.9),
        Case("1x8192", (8192,)),
        Case("8x2048", (2048,) * 8),
        Case("9x8192", (8192,) * 9),
        Case("ragged: 32768, and 63 of 512 to 4224", (32768, *(512 + 128 * (n % 30) for n in range(63)))),
    ],
    "fp8": [_in_fp8(_steps(64, 4096), 1.75), _in_fp8(_steps(1, 131072), 1.75), _in_fp8(_steps(256, 512))],
    "mla": [
        _latent(8192, 16, 1.0),
        _latent(8192, 128, 1.05),
        _in_fp8(_latent(8192, 16)),
        _in_fp8(_latent(8192, 128)),
        replace(
            _latent(131072, 128),
            name="MLA, 2048 listed keys of 64x131072, 128 heads",
            listed=2048,
            baseline=_latent(2048, 128),
            baseline_target=1 / 1.4,
        ),
    ],
    "forks": [_forks(64, 16384, 5.0), _forks(256, 4096, 3.5)],
    # No setting may be chosen for these. Once one has been, others take their place.
    "untuned": [
        Case("5x14000", (14000,) * 5),
        Case("2x3300", (3300,) * 2),
        Case("60x2700, 40/8", (2700,) * 60, heads=40),
        Case("36x4400, 32/4, d64", (4400,) * 36, CacheShape(4, 64, 64, "bfloat16")),
        Case("6x9000, 8/4, d256", (9000,) * 6, CacheShape(4, 256, 256, "bfloat16"), 8),
        _in_fp8(Case("22x7000", (7000,) * 22)),
        Case("MLA 12x7000, 64 heads", (7000,) * 12, MLA, 64),
        Case("24 forks of 6144, each with 450 more", (6144 + 450,) * 24, shared=6144),
    ],
}
UNCACHED = [
    Case("One row on 256 keys, batch 256", (256,) * 256, target=1.0),
    Case("causal 2x4096, 8/2, d512", (4096,) * 2, CacheShape(2, 512, 512, "bfloat16"), 8, 4096, target=3.0),
]
