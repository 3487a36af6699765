"""Checks the parts of a merge."""

from collections.abc import Mapping

from attnd_kernels.spec.errors import InvalidRequest, shown
from attnd_kernels.spec.problem import FLOATS, TensorInfo


def check_merge(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """The merged `out` and `lse`, given the stacked ones. Each keeps its dtype."""
    for name in "out", "lse":
        if name not in tensors:
            raise InvalidRequest(f"{name} is missing, but out and lse are both required")
        if tensors[name].dtype not in FLOATS:
            raise InvalidRequest(
                f"{name} is {shown(tensors[name].dtype)}, but must be one of {', '.join(FLOATS)}"
            )
    out, lse = tensors["out"], tensors["lse"]
    if len(out.shape) < 2:
        raise InvalidRequest(f"out has {len(out.shape)} axes, but must have the parts first and d last")
    if lse.shape != out.shape[:-1]:
        raise InvalidRequest(
            f"lse has shape {shown(str(list(lse.shape)))}, but must have that of out without its last "
            f"axis, {shown(str(list(out.shape[:-1])))}"
        )
    return {"out": TensorInfo(out.shape[1:], out.dtype), "lse": TensorInfo(lse.shape[1:], lse.dtype)}
