"""Small requests with a known result, which a new engine must get right before the server is ready."""

import math
import pickle

import numpy as np

from attnd.ipc.admission import AdmissionController, Lease
from attnd.ipc.arena import Arena, TensorRef
from attnd.ipc.engine_client import EngineClient
from attnd.ipc.messages import InvokeTemplate, Template
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo

_SHAPE = (1, 2, 8, 64)
_POSITIONS = np.arange(_SHAPE[2], dtype=np.float32)[:, None]


async def run(engine: EngineClient, admission: AdmissionController) -> None:
    """Real requests show that the whole path works, and load what torch loads on first use."""
    for dtype in "float32", "float16", "bfloat16":
        lease = Lease(admission, bounded=False)  # stalled uploads must not fail a restart
        try:
            await _check(engine, admission.arena, lease, dtype)
        finally:
            lease.release()


async def _check(engine: EngineClient, arena: Arena, lease: Lease, dtype: str) -> None:
    """With equal scores and `v[j] = j`, causal row `i` averages to `i / 2`."""
    info, size = TensorInfo(_SHAPE, dtype), math.prod(_SHAPE) * np.dtype(dtype).itemsize
    block, inputs = lease.take(4 * size), dict.fromkeys("qkv", info)
    offsets = list(range(block.offset, block.offset + block.size, size))
    q, k, v, out = (arena.array(TensorRef(offset, size, *info)) for offset in offsets)
    q[...], k[...], v[...], out[...] = 0, 0, _POSITIONS, np.nan
    problem = check(inputs, mask="causal")
    template = pickle.dumps(Template(problem, inputs, problem.outputs, {}, None))
    await engine.invoke(lease, InvokeTemplate(engine.new_flags(), template, offsets)).result
    if not (error := np.abs(out.astype(np.float32) - _POSITIONS / 2).max()) < 0.05:
        raise RuntimeError(f"the {dtype} output is off by {error}")
