"""What `attnd check` found, as the data that `--format json` prints."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnd.commands.checking import diagnosis
from attnd.commands.checking.blocks import Block, Inputs
from attnd.commands.checking.case import Case, Place
from attnd.commands.checking.comparison import Comparison, Verdict
from attnd.errors import invalid

Json = dict[str, Any]

_NEAR = 4  # times the allowance, within which an error looks like rounding
_TF32_EPSILON = 2.0**-10


def examine(case: Case, tile: tuple[int, int]) -> Json:
    comparison, problem = Comparison(case), case.problem
    if comparison.spoiled.any() and _all_spoiled(comparison):
        raise invalid(
            "the inputs make the reference NaN or infinite in every head, so nothing can be checked"
        )
    verdicts = comparison.verdicts()
    ok = all(verdict.ok for verdict in verdicts.values())
    causes = [] if ok else diagnosis.explanation(comparison, tile[1])
    results = {name: _result(comparison, name, verdict, tile[0]) for name, verdict in verdicts.items()}
    sizes = ("dtype", "layout", "batch", "heads", "kv_heads", "rows", "keys", "head_dim", "v_head_dim")
    return {
        "ok": ok,
        "request": {name: getattr(problem, name) for name in (*sizes, "scale", "softcap", "bias")}
        | {"mask": case.mask.canonical()},
        "results": results,
        "not_compared": [{"sequence": n, "head": head} for n, head in comparison.spoiled_heads()],
        "explanation": [cause._asdict() for cause in causes],
        "hints": [] if ok or causes else _hints(comparison, verdicts, tile[1]),
    }


def _all_spoiled(comparison: Comparison) -> bool:
    return bool((comparison.spoiled | comparison["padding"].bool()).all())


def _result(comparison: Comparison, name: str, verdict: Verdict, tile_rows: int) -> Json:
    result: Json = {"ok": verdict.ok, "error": _strict(verdict.largest), "allowed": verdict.allowed}
    result["plain_error"] = verdict.plain
    if verdict.ok:
        return result
    wrong = verdict.errors > verdict.allowed
    (columns,) = wrong.any(0).nonzero(as_tuple=True)
    sequences, rows = comparison.locate(columns)
    place = comparison.worst(verdict.errors)
    return result | {
        "wrong_rows": int(wrong.sum()),
        "all_rows": wrong.numel(),
        "sequences": _runs(sequences),
        "heads": _runs(wrong.any(1).nonzero()),
        "rows": _runs(rows),
        "tile_rows": tile_rows,
        "tiles": _runs(rows // tile_rows),
        "worst": place._asdict() | _worst_number(comparison.case, name, place),
        "picture": _picture(comparison.of_sequence(wrong, place.sequence), tile_rows),
    }


def _worst_number(case: Case, name: str, place: Place) -> Json:
    came = case.rows_of(name, place.sequence)[place.head, place.row].double().reshape(-1)
    wanted = _exact_row(case, name, place, came)
    column = int((came - wanted).abs().nan_to_num(math.inf).argmax())
    numbers = {"came": _strict(float(came[column])), "wanted": _strict(float(wanted[column]))}
    return numbers if name == "lse" else {"column": column} | numbers


def _exact_row(case: Case, name: str, place: Place, like: Tensor) -> Tensor:
    wanted = torch.full_like(like, -math.inf if name == "lse" else 0)
    if place.row < case.ranges.sq[place.sequence]:
        inputs = Inputs(case, Block.at(place))
        wanted[inputs.keys if name == "probs" else slice(None)] = getattr(inputs.attend(), name)[0, 0].cpu()
    return wanted


def _picture(wrong: Tensor, tile_rows: int) -> list[str]:
    """A line for each head, and a letter for each tile of rows."""
    firsts = np.arange(0, wrong.shape[1], tile_rows)
    some, every = (rule.reduceat(wrong.numpy(), firsts, axis=1) for rule in (np.logical_or, np.logical_and))
    return ["".join(line) for line in np.where(every, "X", np.where(some, "x", ".")).tolist()]


def _hints(comparison: Comparison, verdicts: dict[str, Verdict], tile_keys: int) -> list[str]:
    """For errors that no slip explains."""
    case, out = comparison.case, verdicts["out"]
    hints: list[str] = []
    if out.ok:
        return hints
    place = comparison.worst(out.errors)
    came = case.rows_of("out", place.sequence)[place.head, place.row].double()
    (columns,) = (~((came - _exact_row(case, "out", place, came)).abs() <= out.allowed)).nonzero(
        as_tuple=True
    )
    largest = float(comparison["size"][~comparison.spoiled].max())
    live = place.row < case.ranges.sq[place.sequence]
    if not came.any():
        hints.append("The worst row is all 0, as if it was never written.")
    elif live and (keys := diagnosis.missing_tile(case, place, out.allowed, tile_keys)):
        hints.append(f"The worst row is right but for keys {keys[0]} to {keys[1]}: that tile is left out.")
    elif torch.finfo(case.tensors["out"].dtype).eps > torch.finfo(case.dtype).eps:
        hints.append("out has a narrower dtype than q, but is held to the accuracy of q's.")
    elif out.largest <= _NEAR * out.allowed:
        hints.append("The error is near what is allowed, so it may be rounding: look at the sums' precision.")
    elif case.dtype == torch.float32 and out.largest <= _NEAR * _TF32_EPSILON * largest:
        hints.append(
            "The error is of the size that TF32 or 16-bit products give, and float32 allows neither."
        )
    elif len(runs := _runs(columns)) == 1 and len(columns) < len(came):
        hints.append(f"In the worst row, only columns {runs[0][0]} to {runs[0][1]} of {len(came)} are wrong.")
    return hints


def _runs(numbers: Tensor) -> list[list[int]]:
    """The first and the last of each run of consecutive numbers."""
    distinct = np.unique(numbers.numpy())
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    return [[int(run[0]), int(run[-1])] for run in runs if len(run)]


def _strict(number: float) -> float | str:
    """As the server spells what JSON cannot."""
    return (
        number
        if math.isfinite(number)
        else {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[str(number)]
    )
