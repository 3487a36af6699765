"""What the decode kernels are compiled for."""

from dataclasses import dataclass

import triton.language as tl


@dataclass(frozen=True)
class Constants:
    """A kernel's `C`. Most fields are those of `DecodeVariant` and `tuning.Settings`, as constants."""

    dtype: tl.constexpr
    size: tl.constexpr  # of that dtype, in bytes
    width: tl.constexpr
    tail: tl.constexpr
    latent: tl.constexpr
    fp8: tl.constexpr
    rich: tl.constexpr
    sparse: tl.constexpr
    positions: tl.constexpr
    listed: tl.constexpr
    probs: tl.constexpr
    full_width: tl.constexpr
    paged: tl.constexpr  # whether the keys always lie in pages
    rows: tl.constexpr
    keys: tl.constexpr
    folds: tl.constexpr
    precision: tl.constexpr
    converts_fp8: tl.constexpr  # whether the GPU has an instruction for that
    pdl: tl.constexpr  # whether it has programmatic dependent launch
