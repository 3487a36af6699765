"""Axis orders, and the sizes that q, k and v have under them."""

from collections.abc import Callable
from itertools import permutations
from operator import itemgetter
from typing import NamedTuple

from attnd_kernels.spec.errors import InvalidRequest, quoted
from attnd_kernels.spec.problem import TensorInfo

MAX_HEAD_DIM = 512
MAX_LATENT_DIM = 576  # of q and k, where v is a part of k


class Sizes(NamedTuple):
    """A tensor's axes. Those that its layout lacks have size 1; packed tokens count as `length`."""

    batch: int
    heads: int
    length: int
    dim: int


# Where b, h, s and d stand in each order; -1 for an axis that it lacks.
_PLACES = {
    order: tuple(order.replace("t", "s").find(axis) for axis in "bhsd")
    for letters in ("sd", "hsd", "bsd", "bhsd", "thd")
    for order in map("".join, permutations(letters))
}
_LAYOUTS = frozenset(order for order in _PLACES if "t" not in order) | {"thd"}
_DEFAULTS = {2: "sd", 4: "bhsd"}


def resolve_layouts(layout: object, v_layout: object, axes: int) -> tuple[str, str]:
    """The layouts of q and of v, given the options and the number of q's axes."""
    if layout is None:
        if axes == 3:
            raise InvalidRequest('q has 3 axes, so layout must name them: "hsd", "bsd", "thd" or the like')
        if axes not in _DEFAULTS:
            raise InvalidRequest(f"q has {axes} axes, but must have 2, 3 or 4")
        layout = _DEFAULTS[axes]
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise InvalidRequest(
            f'layout is {quoted(layout)}, but must be an order of "sd", "hsd", "bsd" or "bhsd", or be "thd"'
        )
    if v_layout is None:
        return layout, layout
    if not isinstance(v_layout, str) or v_layout not in _PLACES or set(v_layout) != set(layout):
        raise InvalidRequest(
            f'v_layout is {quoted(v_layout)}, but must be an order of the letters "{layout}"'
        )
    return layout, v_layout


def read_sizes(name: str, tensor: TensorInfo, layout: str, most: int = MAX_HEAD_DIM) -> Sizes:
    check_axes(name, len(tensor.shape), layout)
    sizes = Sizes(*sizes_getter(layout)((*tensor.shape, 1)))
    check_head(name, sizes.heads, sizes.dim, layout, most)
    return sizes


def sizes_getter(layout: str) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    """Picks the fields of `Sizes` from a shape that has a 1 appended, for the axes that the layout lacks."""
    return itemgetter(*_PLACES[layout])


def check_axes(name: str, axes: int, layout: str) -> None:
    if axes != len(layout):
        raise InvalidRequest(f'{name} has {axes} axes, but layout "{layout}" needs {len(layout)}')


def check_head(name: str, heads: int, dim: int, layout: str, most: int = MAX_HEAD_DIM) -> None:
    if not 1 <= dim <= most:
        advice = ", unless v_from_k stands in for v" if name != "v" and most < dim <= MAX_LATENT_DIM else ""
        raise InvalidRequest(
            f'{name} has head size {dim} under layout "{layout}", but it must be 1 to {most}{advice}'
        )
    if heads < 1:
        raise InvalidRequest(f'{name} has no heads under layout "{layout}", but must have at least one')


def check_agreement(q: Sizes, k: Sizes, v: Sizes) -> None:
    if k.batch != q.batch:
        raise InvalidRequest(f"k has batch size {k.batch}, but must have q's, {q.batch}")
    if k.dim != q.dim:
        raise InvalidRequest(f"k has head size {k.dim}, but must have q's, {q.dim}")
    if q.heads % k.heads:
        raise InvalidRequest(f"q has {q.heads} heads, but must have a whole multiple of k's {k.heads}")
    if v[:3] != k[:3]:
        for what, got, wanted in zip(("batch size", "head count", "length"), v, k, strict=False):
            if got != wanted:
                raise InvalidRequest(f"v has {what} {got}, but must have k's, {wanted}")
