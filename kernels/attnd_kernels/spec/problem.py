"""A checked request, less its tensors' data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from attnd_kernels.spec.ranges import KeyRanges


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as NumPy and torch name it: "bfloat16", "float32", "bool", "int64"


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    """What to compute. `check` makes one; it pickles, so that it can cross to another process."""

    dtype: str
    layout: str  # of q, k and out: an order of "sd", "hsd", "bsd" or "bhsd"; or "thd"
    v_layout: str
    batch: int  # sequences; 1 where the layout has no batch axis
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    rows: int  # q's length with its padding; under "thd", the longest sequence's
    keys: int  # likewise for k and v
    ranges: KeyRanges
    scale: float
    softcap: float  # 0 for none
    bias: Literal["none", "elementwise", "alibi"]
    outputs: dict[str, TensorInfo]  # "out", then "lse" and "probs" if asked for

    @property
    def packed(self) -> bool:
        return self.layout == "thd"

    @property
    def score_axes(self) -> str:
        """The leading axes of `probs`, and so of all that broadcasts to it: "bh", "b", "h" or ""."""
        return "bh" if self.packed else "".join(axis for axis in "bh" if axis in self.layout)
