"""Finds the common bug, or the other convention, under which a file's results would be right."""

import math
from typing import NamedTuple

import torch

from attnd.cli.commands.checking.case import Case, Place
from attnd.cli.commands.checking.common_bugs import Bug, common_bugs
from attnd.cli.commands.checking.comparison import Comparison, Verdict

MOST_TRIALS = 4  # candidate bugs that get a full pass of the reference

_LSE_FORMS = {1.0: "", math.log(2): "lse is in base 2, not e", -1.0: "lse has the wrong sign"}


class Cause(NamedTuple):
    kind: str
    text: str


def explanation(comparison: Comparison, tile_keys: int) -> list[Cause]:
    """Causes that together account for every error beyond the allowed one, or an empty list."""
    if causes := _conventions(comparison, lenient=True):
        return causes
    # Each candidate is first tried on the worst row alone, which is cheap.
    verdicts = _most_forgiving(comparison)
    name = next((name for name, verdict in verdicts.items() if not verdict.ok), None)
    if name is None:
        return []
    verdict = verdicts[name]
    place = comparison.worst(verdict.errors)
    promising: list[tuple[float, int, Bug]] = []
    for bug in common_bugs(comparison.case, tile_keys):
        row = Comparison(bug.case, only=place)
        error = _most_forgiving(row)[name].largest
        if error <= verdict.allowed or error < verdict.largest / 2:
            promising.append((max(error, verdict.allowed), len(promising), bug))
    for *_, bug in sorted(promising)[:MOST_TRIALS]:
        trial = Comparison(bug.case)
        if torch.equal(trial.spoiled, comparison.spoiled) and (causes := _conventions(trial)) is not None:
            return [Cause(bug.kind, bug.text), *causes]
    return []


def other_layout(swapped: Case, out: Verdict) -> list[Cause]:
    """Tests whether heads and rows are swapped. The first sequence's last row is the cheap trial."""
    rows = int(swapped.ranges.sq[0])
    if out.ok or not rows:
        return []
    row = Comparison(swapped, only=Place(0, swapped.problem.heads - 1, rows - 1))
    if row.verdicts()["out"].largest > out.largest / 2:
        return []
    trial, layout = Comparison(swapped), swapped.problem.layout
    if trial.spoiled.any() or (causes := _conventions(trial)) is None:
        return []
    return [Cause("layout", f"heads and rows are the other way round, as with --layout {layout}"), *causes]


def _conventions(comparison: Comparison, lenient: bool = False) -> list[Cause] | None:
    """The other conventions (lse's base or sign, empty or padding rows) that make all right, or None.

    Unless `lenient`, a wrong empty row must be NaN: else a bug that empties rows would explain anything.
    """
    empty, nan = comparison["empty"].bool(), comparison["nan"].bool()
    excused = {"padding": comparison["padding"].bool(), "empty": empty}
    for factor, form in _LSE_FORMS.items():
        causes, right = [Cause("lse_form", form)] if form else [], True
        for name, verdict in comparison.verdicts(factor).items():
            wrong = verdict.errors > verdict.allowed
            if name == "out" and not lenient:
                right &= not (wrong & empty & ~nan).any()
            for kind, rows in excused.items():
                if (wrong & rows).any():
                    causes.append(Cause(f"{kind}_rows", _about_rows(comparison, name, kind, wrong & rows)))
                verdict = verdict.without(rows)
            right &= verdict.ok
        if right:
            return causes
    return None


def _about_rows(comparison: Comparison, name: str, kind: str, rows: torch.Tensor) -> str:
    which = "rows that see no key" if kind == "empty" else "padding rows past q_lens"
    if name == "lse":
        own, exact = (comparison[figure][rows] for figure in ("lse", "exact lse"))
        return f"lse is {_one_of(own, 'other numbers')} on {which}, not {_one_of(exact, 'the sink logit')}"
    if name == "out" and comparison["nan"][rows].all():
        return f"out is NaN on {which}, not 0"
    return f"{name} is not 0 on {which}"


def _one_of(numbers: torch.Tensor, otherwise: str) -> str:
    if numbers.isnan().all():
        return "NaN"
    return f"{float(numbers[0]):.6g}" if (numbers == numbers[0]).all() else otherwise


def _most_forgiving(comparison: Comparison) -> dict[str, Verdict]:
    """Each output's best verdict over all the conventions."""
    rows = dict.fromkeys(("out", "lse", "probs"), (comparison["padding"] + comparison["empty"]).bool())
    each = [comparison.verdicts(factor) for factor in _LSE_FORMS]
    return {
        name: min((verdicts[name].without(rows[name]) for verdicts in each), key=lambda v: v.largest)
        for name in each[0]
    }
