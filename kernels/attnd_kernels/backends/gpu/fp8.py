"""The e4m3 values of fp8 caches inside a kernel. They travel as bytes, so that any GPU can hold them."""

import triton
import triton.language as tl

from attnd_kernels.backends.gpu.compiler import INTERPRETED
from attnd_kernels.spec import kv_layout

LEAST_CAPABILITY = 89  # of the GPUs that convert e4m3 in hardware

# A cache's dtype as a number, for the kernels that take any at run time.
FLOAT32, FLOAT16, BFLOAT16 = (tl.constexpr(n) for n in range(3))
DTYPES = {"float32": FLOAT32.value, "float16": FLOAT16.value, "bfloat16": BFLOAT16.value}

_INFINITY = tl.constexpr(0x7F800000)  # float32's bits; a NaN's magnitude is above them
_LEAST_NORMAL = tl.constexpr(2.0**-6)  # of e4m3, whose subnormals lie 2^-9 apart
_INTERPRETED = tl.constexpr(INTERPRETED)

# Each widens the low or the high bytes of the two uint16 in a register. `_widen_high_byte` explains the
# second, which the compiler would otherwise do for one uint16 at a time.
_IN_HARDWARE = """{
    .reg .b32 picked;
    .reg .b16 lows, highs;
    prmt.b32 picked, $1, 0, 0x3120;
    mov.b32 {lows, highs}, picked;
    cvt.rn.f16x2.e4m3x2 $0, BYTES;
}"""
_IN_SOFTWARE = """{
    .reg .b32 high, size, rest, factor;
    shl.b32 high, $1, SHIFT;
    shr.u32 size, high, 1;
    and.b32 size, size, 0x3F803F80;
    add.u32 rest, size, 0x00800080;
    and.b32 rest, rest, 0x40004000;
    and.b32 high, high, 0x80008000;
    or.b32 size, size, rest;
    or.b32 size, size, high;
    mov.b32 factor, 0x5C005C00;
    mul.f16x2 $0, size, factor;
}"""
_HARDWARE_LOW, _HARDWARE_HIGH = (tl.constexpr(_IN_HARDWARE.replace("BYTES", n)) for n in ("lows", "highs"))
_SOFTWARE_LOW, _SOFTWARE_HIGH = (tl.constexpr(_IN_SOFTWARE.replace("SHIFT", n)) for n in ("8", "0"))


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
    """Stored bytes as float16, which holds every e4m3 value."""
    if HARDWARE:
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        values = _widen_high_byte(stored.to(tl.uint16) << 8)
    return values


@triton.jit
def widen_pairs(pairs: tl.tensor, HARDWARE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`widen` for the low and for the high byte of each uint16."""
    if _INTERPRETED:
        low, high = _widen_high_byte(pairs << 8), _widen_high_byte(pairs)
    else:
        LOW: tl.constexpr = _HARDWARE_LOW if HARDWARE else _SOFTWARE_LOW
        HIGH: tl.constexpr = _HARDWARE_HIGH if HARDWARE else _SOFTWARE_HIGH
        low = tl.inline_asm_elementwise(LOW, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
        high = tl.inline_asm_elementwise(HIGH, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    return low, high


@triton.jit
def _widen_high_byte(bits: tl.tensor) -> tl.tensor:
    """The same exponent and fraction in a float16 give 2^-8 times the value, subnormals included."""
    size = (bits >> 1) & 0x3F80
    is_nan = (size + 0x80) & 0x4000  # only all ones carry into the exponent's top bit
    return ((bits & 0x8000) | size | is_nan).to(tl.float16, bitcast=True) * 256.0
