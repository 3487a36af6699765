"""What `attnd check` found, as the data that `--format json` prints."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from attnd.cli.commands.checking import diagnosis
from attnd.cli.commands.checking.blocks import exact_row
from attnd.cli.commands.checking.case import Case, Place
from attnd.cli.commands.checking.comparison import Comparison, Verdict
from attnd.cli.commands.checking.hints import hints
from attnd.errors import invalid

Json = dict[str, Any]

LOOSE = 0.1  # of the largest value. Plain PyTorch is usually off by an epsilon or two of it.


def examine(case: Case, tile: tuple[int, int], swapped: Case | None = None) -> Json:
    """`swapped` is the same files, read with the head and row axes swapped."""
    comparison, problem = Comparison(case), case.problem
    if comparison.spoiled.any() and _all_spoiled(comparison):
        raise invalid(
            "the inputs make the reference NaN or infinite in every head, so nothing can be checked"
        )
    verdicts = comparison.verdicts()
    ok = all(verdict.ok for verdict in verdicts.values())
    causes = [] if ok else diagnosis.explanation(comparison, tile[1])
    if swapped and not ok and not causes:
        causes = diagnosis.other_layout(swapped, verdicts["out"])
    results = {name: _result(comparison, name, verdict, tile[0]) for name, verdict in verdicts.items()}
    sizes = ("dtype", "layout", "batch", "heads", "kv_heads", "rows", "keys", "head_dim", "v_head_dim")
    return {
        "ok": ok,
        "request": {name: getattr(problem, name) for name in (*sizes, "scale", "softcap", "bias")}
        | {"mask": case.mask.canonical()},
        "results": results,
        "not_compared": [{"sequence": n, "head": head} for n, head in comparison.spoiled_heads()],
        "loose": _loose(comparison, verdicts["out"]),
        "explanation": [cause._asdict() for cause in causes],
        "hints": [] if ok or causes else hints(comparison, verdicts["out"], tile[1]),
    }


def _loose(comparison: Comparison, verdict: Verdict) -> Json | None:
    """The place where plain PyTorch is so far off that the bound would pass a wrong kernel, if any."""
    if not (verdict.ok and verdict.plain):
        return None
    plain, sizes = (
        comparison[name].nan_to_num(0, 0).masked_fill(comparison.spoiled, 0) for name in ("plain out", "size")
    )
    return comparison.worst(plain)._asdict() if verdict.plain > LOOSE * float(sizes.max()) else None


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
    actual = case.rows_of(name, place.sequence)[place.head, place.row].double().reshape(-1)
    expected = exact_row(case, name, place)
    column = int((actual - expected).abs().nan_to_num(math.inf).argmax())
    numbers = {"came": _strict(float(actual[column])), "wanted": _strict(float(expected[column]))}
    return numbers if name == "lse" else {"column": column} | numbers


def _picture(wrong: Tensor, tile_rows: int) -> list[str]:
    """A line for each head, and a letter for each tile of rows."""
    firsts = np.arange(0, wrong.shape[1], tile_rows)
    some, every = (rule.reduceat(wrong.numpy(), firsts, axis=1) for rule in (np.logical_or, np.logical_and))
    return ["".join(line) for line in np.where(every, "X", np.where(some, "x", ".")).tolist()]


def _runs(numbers: Tensor) -> list[list[int]]:
    """The first and the last of each run of consecutive numbers."""
    distinct = np.unique(numbers.numpy())
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    return [[int(run[0]), int(run[-1])] for run in runs if len(run)]


def _strict(number: float) -> float | str:
    """Spells NaN and the infinities as strings, as the server's JSON does."""
    return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(str(number), number)
