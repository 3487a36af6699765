"""A request and its results, with the axes in one order. A candidate bug is a copy with a field changed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnd.cli.commands.files import FileRequest
from attnd.client.tensors import to_torch
from attnd_kernels import reference
from attnd_kernels.mask_tensors import normalise
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.masks import Mask
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import Ints, KeyRanges
from attnd_kernels.views import canonical, like_scores, sparse_masks


class Place(NamedTuple):
    sequence: int
    head: int
    row: int


@dataclass(frozen=True, slots=True)
class Case:
    problem: Problem  # used for the sizes, which no candidate bug changes
    device: torch.device
    tensors: dict[
        str, Tensor
    ]  # views of the files, as [b, h, s, d], [b, h, s], [b, h, sq, sk] or `SparseMasks`
    first_rows: Ints  # each sequence's offset along s: nonzero only for "thd", where b is 1
    first_keys: Ints
    mask: Mask
    ranges: KeyRanges
    scale: float
    softcap: float
    key_heads: Tensor  # the KV head that each query head reads
    bias_factor: float = 1
    mask_values_mean: bool = True  # the value in mask_values that marks a visible key
    by_position: KeyRanges | None = None  # with token_positions: the mask, which `ranges` then lacks

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors["q"].dtype

    def without(self, *names: str) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in names}

    def rows_of(self, name: str, sequence: int) -> Tensor:
        """One sequence of q, out, lse or probs, with its padding: `[h, rows, ...]`."""
        if not self.problem.packed or name == "probs":
            return self.tensors[name][sequence]
        return self.tensors[name][0].narrow(1, int(self.first_rows[sequence]), int(self.ranges.sq[sequence]))

    def keys_of(self, name: str, sequence: int) -> Tensor:
        """k or v from a sequence's first key on: `[h, keys, d]`."""
        return self.tensors[name][0 if self.problem.packed else sequence, :, int(self.first_keys[sequence]) :]


def make_case(request: FileRequest, problem: Problem, device: torch.device) -> Case:
    tensors = {name: to_torch(array) for name, array in (request.inputs | request.outputs).items()}
    normalise(problem, tensors)
    tensors |= {
        name: view for name, view in sparse_masks(problem, tensors)._asdict().items() if view is not None
    }
    for name, tensor in tensors.items():
        if name in ("q", "k", "v", "out"):
            tensors[name] = canonical(tensor, problem.v_layout if name == "v" else problem.layout)
        elif name == "lse":
            tensors[name] = canonical(tensor, problem.layout.replace("d", ""), "bhs")
        elif name in ("probs", "mask_values") or (name == "bias_values" and not problem.relative):
            scores = problem.batch, problem.heads, problem.rows, problem.keys
            tensors[name] = like_scores(tensor, problem).expand(scores)
    if problem.bias == "alibi":
        usual = torch.tensor(reference.paper_slopes(problem.heads), dtype=torch.float64)
        tensors["alibi_slopes"] = tensors.get("alibi_slopes", usual).expand(problem.batch, problem.heads)

    ranges = problem.ranges
    first_rows, first_keys = ((np.cumsum(n) - n) * problem.packed for n in (ranges.sq, ranges.sk))
    key_heads = torch.arange(problem.heads) // (problem.heads // problem.kv_heads)
    mask = parse_mask(request.options.get("mask"))
    return Case(
        problem,
        device,
        tensors,
        first_rows,
        first_keys,
        mask,
        ranges,
        problem.scale,
        problem.softcap,
        key_heads,
        by_position=problem.sparse.by_position if problem.sparse else None,
    )
