"""`attnd check`: compares a file's results with the float64 reference, and says where and why they differ."""

import json

from attnd.cli.commands.files import SERVER_OPTIONS, FileRequest, read
from attnd.cli.invocation import FAILED, OK
from attnd.errors import invalid, shown
from attnd.wire.tensors import FLOATS
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.tiles import DEFAULT_TILE


def main(
    files: list[str],
    lse_layout: str | None = None,
    tile: tuple[int, int] = (DEFAULT_TILE, DEFAULT_TILE),
    device: str = "auto",
    format: str = "text",
    **flags: object,
) -> int:
    request = read(files, flags)
    problem = _checked(request, lse_layout)

    # Imported late, so that bad input is refused before torch takes seconds to load.
    from attnd.cli.commands.checking import findings, report
    from attnd.cli.commands.checking.case import make_case
    from attnd.device import open_device

    place = open_device(device)
    # probs has the same axes in every layout, so its shape has already confirmed this layout.
    other = None if "probs" in request.outputs else request.in_other_layout()
    swapped = make_case(request, other, place) if other else None
    found = findings.examine(make_case(request, problem, place), tile, swapped)
    print(json.dumps(found, indent=2) if format == "json" else report.as_text(found))
    return OK if found["ok"] else FAILED


def _checked(request: FileRequest, lse_layout: str | None) -> Problem:
    """Validates the inputs and the outputs' shapes. Also transposes `lse` from `lse_layout` to q's order."""
    for name in SERVER_OPTIONS:
        if name in request.options and name != "timeout_ms":
            raise invalid(f"{name} came, but check needs every tensor whole in the files, and has no server")
    outputs = request.outputs
    problem = request.problem(return_lse=True, return_probs=True)
    if "out" not in outputs:
        raise invalid(
            "out is missing, but is what gets checked: save it beside q, k and v, or name its file too"
        )
    for name in "lse", "probs":
        if request.options.get(f"return_{name}") and name not in outputs:
            raise invalid(
                f"{name} is missing, but return_{name} is true: save {name} too, or drop the option"
            )

    usual = problem.layout.replace("d", "")
    if lse_layout is not None:
        if "lse" not in outputs:
            raise invalid("--lse-layout came, but there is no lse")
        if sorted(lse_layout) != sorted(usual):
            raise invalid(
                f'--lse-layout is {shown(lse_layout)}, but must be an order of the letters "{usual}"'
            )
    order = lse_layout or usual
    for name, array in outputs.items():
        expected, axes = problem.outputs[name].shape, {"out": problem.layout, "lse": order}.get(name)
        if name == "lse":
            expected = tuple(expected[usual.index(axis)] for axis in order)
        if array.dtype.name not in FLOATS:
            raise invalid(f"{name} is {array.dtype.name}, but must be one of {', '.join(FLOATS)}")
        if array.shape != expected:
            reordered = name == "lse" and sorted(array.shape) == sorted(expected)
            raise invalid(
                f"{name} has shape {list(array.shape)}, but must have {list(expected)}"
                + (f', as "{axes}"' if axes else "")
                + (": name another order with --lse-layout" if reordered else "")
            )
    if lse_layout:
        outputs["lse"] = outputs["lse"].transpose([order.index(axis) for axis in usual])
    return problem
