"""Brings a launch's tables from pinned memory to the device with a kernel.

The driver's copy runs on another engine of the GPU, and handing over to that and back takes about 10 µs: as
long as a short decode step.
"""

import triton
import triton.language as tl

from attnd_kernels.backends.gpu.compiler import Kernel
from attnd_kernels.backends.gpu.work import vector_pointer

VECTOR_BYTES = 16
VECTORS = 128  # for each program


def make_kernel() -> Kernel:
    signature = {"target": "i64", "source": "i64", "words": "i32"}
    return Kernel(_fetch, signature, {"WORDS": VECTORS * VECTOR_BYTES // 4})


def fetch(kernel: Kernel, target: int, source: int, size: int, stream: int) -> None:
    """As `driver.copy`, but it copies whole vectors of 16 bytes, from and to addresses aligned to that."""
    vectors = -(-size // VECTOR_BYTES)
    kernel.launch(-(-vectors // VECTORS), stream, target, source, vectors * VECTOR_BYTES // 4)


@triton.jit
def _fetch(target: tl.tensor, source: tl.tensor, words: tl.tensor, WORDS: tl.constexpr) -> None:
    word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    inside = word < words // 4 * 4  # tells the compiler that it is whole vectors
    content = tl.load(vector_pointer(source, tl.int32) + word, mask=inside)
    tl.store(vector_pointer(target, tl.int32) + word, content, mask=inside)
