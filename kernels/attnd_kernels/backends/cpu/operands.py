"""A job's tensors, as the CPU's operators read and write them."""

import math

import torch

from attnd_kernels.backends.base import Job
from attnd_kernels.backends.cpu.scores import ScoreChanges
from attnd_kernels.backends.narrowing import narrowed
from attnd_kernels.views import canonical, like_scores

_LEAST_WIDTH = 128  # elements that a key counts as, since narrow pages cost their count and not their size


class JobTensors:
    """One job's tensors in `bhsd` order. Making it fills in the outputs' padding."""

    def __init__(self, job: Job) -> None:
        problem, inputs, outputs = job.problem, job.inputs, job.outputs
        self.problem, self.paged = problem, job.paged
        self.share = problem.heads // max(problem.kv_heads, 1)  # query heads for each key head
        self.key_width = max(problem.head_dim + problem.v_head_dim, _LEAST_WIDTH)
        self.q = canonical(_aligned(inputs["q"]), problem.layout)
        if not job.paged:
            self.k = canonical(_aligned(inputs["k"]), problem.layout)
            self.v = canonical(_aligned(inputs["v"]), problem.v_layout)
        self.out = canonical(outputs["out"], problem.layout)
        if problem.has_padding:
            self.out.zero_()
        self.lse = self.probs = self.sinks = None
        if "lse" in outputs:
            self.lse = canonical(outputs["lse"].fill_(-math.inf), problem.layout.replace("d", ""))
        if "probs" in outputs:
            self.probs = like_scores(outputs["probs"].zero_(), problem)

        wide = torch.float64 in (self.q.dtype, inputs.get("bias_values", self.q).dtype)
        # The host program may have let torch lower the precision of float32 products. That setting is
        # process-wide and not ours to change, so we compute in float64 instead.
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        wide = wide or precision in ("tf32", "bf16")
        masked_from = job.paged.masked_from if job.paged else None
        self.changes = ScoreChanges(problem, inputs, torch.float64 if wide else torch.float32, masked_from)
        if "sink_logits" in inputs:
            self.sinks = narrowed(inputs["sink_logits"], self.changes.dtype)[:, None, None]
        self.fusable = not problem.softcap and self.probs is None and self.sinks is None


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor that is not on 64 bytes: BLAS rounds differently at different alignments, and a
    request's bits must not depend on where it lies in a buffer.
    """
    return tensor.clone() if tensor.data_ptr() % 64 else tensor
