"""A checked request, without its tensors' data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from attnd_kernels.spec.ranges import KeyRanges
from attnd_kernels.spec.relative import Relative

BiasKind = Literal["none", "elementwise", "alibi", "relative"]

FLOATS = ("float32", "float16", "bfloat16", "float64")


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
    bias: BiasKind
    relative: Relative | None  # the settings of a relative bias
    outputs: dict[str, TensorInfo]  # "out", then "lse" and "probs" if asked for
    _area: int | None = field(default=None, init=False, repr=False)

    @property
    def packed(self) -> bool:
        return self.layout == "thd"

    @property
    def has_padding(self) -> bool:
        """Whether some rows of `q` lie past their sequence's end."""
        if self.packed or not self.batch:
            return False
        return bool((self.ranges.sq.item() if self.batch == 1 else self.ranges.sq.min()) < self.rows)

    @property
    def score_axes(self) -> str:
        """The leading axes of `probs`, and so of all that broadcasts to it: "bh", "b", "h" or ""."""
        return "bh" if self.packed else "".join(axis for axis in "bh" if axis in self.layout)

    @property
    def area(self) -> int:
        """The pairs that the structured mask shows, for one head of every sequence."""
        area = self._area
        if area is None:
            area = self.ranges.area()
            object.__setattr__(self, "_area", area)
        return area

    @property
    def flops(self) -> int:
        """The floating-point operations of both matrix products, over visible pairs only."""
        return self.area * self.pair_flops

    @property
    def work(self) -> int:
        """What `--max-flops` limits. A small head takes about as long as one of size 64."""
        return self.area * self.pair_work

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * (self.head_dim + self.v_head_dim)

    @property
    def pair_work(self) -> int:
        return 4 * self.heads * max(self.head_dim, self.v_head_dim, 64)
