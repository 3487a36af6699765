"""A checked request, without its tensors' data."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from attnd_kernels.spec.ranges import KeyRanges, OneRange, area_of, repeated
from attnd_kernels.spec.relative import Relative

BiasKind = Literal["none", "elementwise", "alibi", "relative"]

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as NumPy and torch name it: "bfloat16", "float32", "bool", "int64"


class Sparse(NamedTuple):
    """What a request says of its sparse masks and `token_positions`, besides their values."""

    tensors: frozenset[str]  # the names of those that came
    block_size: tuple[int, int] | None  # the rows and keys in a block of `block_mask`
    # With `token_positions`, the structured mask, which `Problem.ranges` then lacks. Its `start` and `stop`
    # take a row's position, and bound the positions of the keys that the row sees.
    by_position: KeyRanges | None


class Form(NamedTuple):
    """The fields of a `Problem` that lengths, the batch size and the mask leave alone.

    What follows from a form, such as the kernel to use, is worked out once and kept under it.
    """

    dtype: str
    layout: str
    v_layout: str
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    scale: float
    softcap: float
    bias: BiasKind
    relative: Relative | None
    v_from_k: int
    return_lse: bool
    return_probs: bool

    def scores_shape(self, batch: int, rows: int, keys: int) -> tuple[int, ...]:
        """The shape of `probs`, whether or not it is asked for."""
        layout = self.layout
        return (batch,) * ("b" in layout or "t" in layout) + (self.heads,) * ("h" in layout) + (rows, keys)

    def outputs(self, q: tuple[int, ...], batch: int, rows: int, keys: int) -> dict[str, TensorInfo]:
        """`Problem.outputs`, given the shape of q."""
        if self.v_head_dim == self.head_dim and not (self.return_lse or self.return_probs):
            return {"out": TensorInfo(q, self.dtype)}
        return self.all_outputs(q, batch, rows, keys)

    def all_outputs(self, q: tuple[int, ...], batch: int, rows: int, keys: int) -> dict[str, TensorInfo]:
        """As `outputs`. It compares no sizes, so they may be torch's symbolic integers."""
        d_axis = self.layout.index("d")
        before, after = q[:d_axis], q[d_axis + 1 :]
        wide = "float64" if self.dtype == "float64" else "float32"
        outputs = {"out": TensorInfo((*before, self.v_head_dim, *after), self.dtype)}
        if self.return_lse:
            outputs["lse"] = TensorInfo((*before, *after), wide)
        if self.return_probs:
            outputs["probs"] = TensorInfo(self.scores_shape(batch, rows, keys), wide)
        return outputs


@dataclass(slots=True, eq=False)  # not frozen, which would make it several times slower to build
class Problem:
    """What to compute: a form, and lengths. `check` makes one, and nothing changes it.

    It pickles, so that it can cross to another process.
    """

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
    v_from_k: int = 0  # `v_head_dim` if v is the first values of k; otherwise 0
    sparse: Sparse | None = None  # `ranges`, `area`, `flops` and `work` leave these masks out
    form: Form = field(init=False, repr=False)
    # The range that all the sequences have, if the request gave them all one length; or else None. Plain
    # integers are much faster than arrays of one entry, so `ranges` is then built only if it is read.
    shared_range: OneRange | None = field(default=None, init=False, repr=False)
    _area: int | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        *fields, _, _ = (getattr(self, name, None) for name in Form._fields)
        self.form = Form._make((*fields, "lse" in self.outputs, "probs" in self.outputs))

    @staticmethod
    def of(
        form: Form,
        batch: int,
        rows: int,
        keys: int,
        ranges: KeyRanges | OneRange,
        outputs: dict[str, TensorInfo],
        area: int | None = None,
        sparse: Sparse | None = None,
    ) -> "Problem":
        """The problem of that form with these lengths."""
        self = object.__new__(Problem)
        (
            self.dtype,
            self.layout,
            self.v_layout,
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.v_head_dim,
            self.scale,
            self.softcap,
            self.bias,
            self.relative,
            self.v_from_k,
            _,
            _,
        ) = self.form = form
        self.batch, self.rows, self.keys = batch, rows, keys
        self.outputs, self._area, self.sparse = outputs, area, sparse
        if isinstance(ranges, KeyRanges):
            self.ranges, self.shared_range = ranges, None
        else:
            self.shared_range = ranges
        return self

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name != "ranges":
                raise AttributeError(f"'Problem' object has no attribute {name!r}")
            self.ranges = repeated(self.shared_range, self.batch)
            return self.ranges

    def __reduce__(self) -> tuple[Any, ...]:
        lengths = self.batch, self.rows, self.keys, self.shared_range or self.ranges
        return Problem.of, (self.form, *lengths, self.outputs, self._area, self.sparse)

    @property
    def packed(self) -> bool:
        return self.layout == "thd"

    @property
    def has_padding(self) -> bool:
        """Whether some rows of `q` lie past their sequence's end."""
        if self.shared_range or self.packed or not self.batch:
            return False
        return bool((self.ranges.sq.item() if self.batch == 1 else self.ranges.sq.min()) < self.rows)

    @property
    def score_axes(self) -> str:
        """The leading axes of `probs`, and so of all that broadcasts to it: "bh", "b", "h" or ""."""
        return "bh" if self.packed else "".join(axis for axis in "bh" if axis in self.layout)

    @property
    def area(self) -> int:
        """The pairs that the structured mask shows, for one head of every sequence."""
        if self._area is None:
            self._area = self.batch * area_of(self.shared_range) if self.shared_range else self.ranges.area()
        return self._area

    @property
    def total_keys(self) -> int:
        """The keys of all the sequences together, without padding."""
        return self.batch * self.keys if self.shared_range else int(self.ranges.sk.sum())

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
