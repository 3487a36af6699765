"""The e4m3 values of fp8 caches inside a kernel. They travel as bytes, so that any GPU can hold them."""

import triton
import triton.language as tl

from attnd_kernels.spec import kv_layout

_INFINITY = tl.constexpr(0x7F800000)  # float32's bits; a NaN's magnitude is above them
_LEAST_NORMAL = tl.constexpr(2.0**-6)  # of e4m3, whose subnormals lie 2^-9 apart


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """float32 magnitudes as integers. They keep their order, and their maximum does not drop a NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The scale of each vector, from the largest of its `magnitude_bits`."""
    scale = tl.div_rn(largest.to(tl.float32, bitcast=True), kv_layout.FP8_MAX)
    return tl.where(largest < _INFINITY, tl.maximum(scale, kv_layout.LEAST_SCALE), 1.0)


@triton.jit
def quantise(values: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """The bytes to store for float32 values, as `appends.quantise`. `largest` is as for `scale_for`.

    It rounds in software on every GPU, which costs little beside the division.
    """
    scaled = tl.div_rn(values, tl.broadcast_to(scale_for(largest), values.shape))
    bits, size = magnitude_bits(scaled), tl.abs(scaled)
    # Drops 20 of the 23 bits of the fraction, with ties to even, and moves the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # float32's numbers just above 2^14 lie 2^-9 apart, so this sum rounds to a count of subnormal steps.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (scaled.to(tl.int32, bitcast=True) >> 24) & 0x80
    stored = sign | tl.where(size < _LEAST_NORMAL, subnormal, normal)
    return tl.where(largest < _INFINITY, stored, kv_layout.FP8_NAN).to(tl.uint8)


@triton.jit
def widen(stored: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    """Stored bytes as float16, which holds every e4m3 value. GPUs convert in HARDWARE from sm_89 on."""
    if HARDWARE:
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # The same fields in a float16 give 2^-8 times the value, subnormals included.
        bits = stored.to(tl.uint16)
        size = bits & 0x7F
        bits = tl.where(size == kv_layout.FP8_NAN, 0x7E00, size << 7) | ((bits & 0x80) << 8)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return values
