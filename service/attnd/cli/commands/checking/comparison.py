"""Each row's error against the reference, and the accuracy rule over them all."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from attnd.cli.commands.checking.blocks import Block, Inputs, blocks
from attnd.cli.commands.checking.case import Case, Place

# The allowed error is twice plain PyTorch's, plus this many epsilons (1 for the other dtypes).
OUT_EPSILONS = {torch.float64: 256}
# lse and probs are always at least float32, so their own rounding shows only if q is that wide too.
SCORE_EPSILONS = {torch.float32: 8, torch.float64: 512}


class Verdict(NamedTuple):
    errors: Tensor  # [h, rows]; inf where a value is NaN, or is infinite and should not be
    allowed: float
    plain: float  # plain PyTorch's largest error

    @property
    def largest(self) -> float:
        return _largest(self.errors)

    @property
    def ok(self) -> bool:
        return self.largest <= self.allowed

    def without(self, rows: Tensor) -> "Verdict":
        return self._replace(errors=self.errors.masked_fill(rows, 0))


class Comparison:
    """Error statistics for each row of each head, as `[h, rows]` with the sequences concatenated."""

    def __init__(self, case: Case, only: Place | None = None) -> None:
        """With `only`, just that one row is compared."""
        self.case, problem = case, case.problem
        lengths = torch.tensor(problem.ranges.sq if problem.packed else [problem.rows] * problem.batch).long()
        self.lengths, self._firsts = lengths, lengths.cumsum(0) - lengths
        shape = (1, 1) if only else (problem.heads, int(lengths.sum()))
        self._columns: dict[str, Tensor] = {}
        self._shape = shape
        self.spoiled = torch.zeros(shape, dtype=torch.bool)  # rows with a NaN input: any result passes
        if only:
            self._keep(_measure(case, Block.at(only)), slice(None), slice(None))
            return
        for block in _with_progress([*blocks(case), *_padding(case)]):
            first = int(self._firsts[block.sequence])
            self._keep(
                _measure(case, block), block.heads, slice(first + block.rows.start, first + block.rows.stop)
            )
        for sequence in range(problem.batch):
            heads = self.of_sequence(self["spoiled"], sequence).any(1) | _holds_nan(case, sequence)
            self.of_sequence(self.spoiled, sequence)[heads] = True

    def __getitem__(self, name: str) -> Tensor:
        """One of the statistics that `_measure` returns, for every row."""
        if name not in self._columns:
            self._columns[name] = torch.zeros(self._shape, dtype=torch.float64)
        return self._columns[name]

    def of_sequence(self, figures: Tensor, sequence: int) -> Tensor:
        return figures.narrow(1, int(self._firsts[sequence]), int(self.lengths[sequence]))

    def locate(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The sequence and the row of each of these columns."""
        sequences = torch.searchsorted(self._firsts + self.lengths, columns.contiguous(), right=True)
        return sequences, columns - self._firsts[sequences]

    def worst(self, errors: Tensor) -> Place:
        head, column = divmod(int(errors.argmax()), errors.shape[1])
        sequence, row = self.locate(torch.tensor([column]))
        return Place(int(sequence), head, int(row))

    def spoiled_heads(self) -> list[tuple[int, int]]:
        """The (sequence, head) pairs that a NaN input keeps from being compared."""
        sequences = self.lengths.nonzero()[:, 0]
        places = self.spoiled[:, self._firsts[sequences]].T.nonzero().tolist()
        return [(int(sequences[index]), head) for index, head in places]

    def verdicts(self, lse_factor: float = 1) -> dict[str, Verdict]:
        """A verdict for each output in the files. `lse_factor` multiplies the file's lse."""
        dtype, compared = self.case.dtype, ~self.spoiled
        epsilon = torch.finfo(dtype).eps
        slack = dict.fromkeys(("lse", "probs"), epsilon * SCORE_EPSILONS.get(dtype, 1))
        slack["out"] = epsilon * OUT_EPSILONS.get(dtype, 1) * _largest(self["size"][compared])
        errors = {name: (self[name], self[f"plain {name}"]) for name in ("out", "probs")}
        # lse's error is relative once |lse| > 1, so that one huge row does not loosen the others' bound.
        size = self["exact lse"].abs().nan_to_num(1, 1).clamp(min=1)
        lses = self["lse"] * lse_factor, self["plain lse"]
        errors["lse"] = (
            _distance(lses[0], self["exact lse"]) / size,
            _distance(lses[1], self["exact lse"]) / size,
        )

        verdicts: dict[str, Verdict] = {}
        for name in "out", "lse", "probs":
            if name in self.case.tensors:
                own, plain = errors[name]
                # Rows where plain PyTorch overflows do not count towards the bound.
                baseline = _largest(plain[compared & plain.isfinite()])
                verdicts[name] = Verdict(
                    own.masked_fill(self.spoiled, 0), 2 * baseline + slack[name], baseline
                )
        return verdicts

    def _keep(self, figures: dict[str, Tensor], heads: slice, columns: slice) -> None:
        for name, values in figures.items():
            self[name][heads, columns] = values.cpu()


def _measure(case: Case, block: Block) -> dict[str, Tensor]:
    sequence, heads, rows = block
    actual = {
        name: case.rows_of(name, sequence)[heads, rows].to(case.device, torch.float64, copy=True)
        for name in ("out", "lse", "probs")
        if name in case.tensors
    }
    figures = {"nan": actual["out"].isnan().all(2)} | ({"lse": actual["lse"]} if "lse" in actual else {})
    if rows.start >= case.ranges.sq[sequence]:
        nothing = torch.full(actual["out"].shape[:2], -math.inf)
        figures |= {name: _by_row(_distance(actual[name], 0)) for name in actual.keys() - {"lse"}}
        return figures | {"exact lse": nothing, "plain lse": nothing, "padding": torch.ones_like(nothing)}

    inputs = Inputs(case, block)
    exact = inputs.attend()
    plain = exact if case.dtype == torch.float64 else inputs.attend(plain=True)
    figures |= {
        "out": _by_row(_distance(actual["out"], exact.out)),
        "plain out": _by_row(_distance(plain.out, exact.out)),
        "size": _by_row(exact.out.abs()),
        "exact lse": exact.lse,
        "plain lse": plain.lse,
        "empty": exact.probs.sum(2) == 0,
        "spoiled": ~exact.out.isfinite().all(2),
    }
    if "probs" in actual:
        actual["probs"][:, :, inputs.keys] -= exact.probs
        figures["probs"] = _by_row(_distance(actual["probs"], 0))
        figures["plain probs"] = _by_row(_distance(plain.probs, exact.probs))
    return figures


def _holds_nan(case: Case, sequence: int) -> Tensor:
    """For each query head, whether its k or v holds a NaN. Even a masked key's NaN may reach out."""
    sk = int(case.problem.ranges.sk[sequence])
    if not sk:
        return torch.tensor(False)
    k, v = (case.keys_of(name, sequence)[:, :sk].amax((1, 2)).isnan() for name in "kv")
    return (k | v)[case.key_heads]


def _padding(case: Case) -> Iterator[Block]:
    for sequence, sq in enumerate([] if case.problem.packed else case.ranges.sq.tolist()):
        for row in range(sq, case.problem.rows, 256):
            yield Block(sequence, slice(0, case.problem.heads), slice(row, min(row + 256, case.problem.rows)))


def _with_progress(all_blocks: list[Block]) -> Iterator[Block]:
    shape = "{percentage:3.0f}% |{bar}| {remaining} left"
    return iter(tqdm(all_blocks, bar_format=shape, leave=False, disable=None, delay=1))


def _distance(actual: Tensor, expected: Tensor | float) -> Tensor:
    return torch.where(actual == expected, 0, (actual - expected).abs().nan_to_num(math.inf, math.inf))


def _by_row(figures: Tensor) -> Tensor:
    return figures.amax(2) if figures.shape[2] else figures.new_zeros(figures.shape[:2])


def _largest(figures: Tensor) -> float:
    return float(figures.max()) if figures.numel() else 0.0
