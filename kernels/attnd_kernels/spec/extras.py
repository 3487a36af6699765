"""Checks the tensors that change the scores: biases, `mask_values` and `sink_logits`."""

from collections.abc import Mapping

from attnd_kernels.spec.biases import ALIBI, ELEMENTWISE, NO_BIAS, Bias, parse_bias
from attnd_kernels.spec.errors import InvalidRequest, shape_text, shown
from attnd_kernels.spec.problem import FLOATS, INTEGERS, TensorInfo

Shape = tuple[int, ...]

_MASK_DTYPES = frozenset({"bool", *INTEGERS})


def resolve_bias(spec: object, tensors: Mapping[str, TensorInfo]) -> Bias:
    """The request's one bias: as stated, or else as its tensors imply."""
    values, slopes = "bias_values" in tensors, "alibi_slopes" in tensors
    if spec is None:
        if values and slopes:
            raise InvalidRequest(
                "bias_values and alibi_slopes both came, but a request has one bias: drop one"
            )
        return ELEMENTWISE if values else ALIBI if slopes else NO_BIAS
    bias = parse_bias(spec)
    kind = "elementwise" if bias.relative else bias.kind  # both take bias_values
    for name, came, user in (("bias_values", values, "elementwise"), ("alibi_slopes", slopes, "alibi")):
        if came and kind != user:
            raise InvalidRequest(
                f'{name} came, but bias {bias.kind} would not use it: drop it, or set "{user}"'
            )
    if bias.kind == "elementwise" and not values:
        raise InvalidRequest("bias_values is missing, but an elementwise bias needs it")
    if bias.relative and not values:
        raise InvalidRequest("bias_values is missing, but a relative bias needs it, as [buckets, heads]")
    return bias


def check_extras(tensors: Mapping[str, TensorInfo], bias: Bias, probs: Shape, batch: int, heads: int) -> None:
    """`probs` is that output's shape, whether or not it is asked for."""
    if values := tensors.get("bias_values"):
        _require_float("bias_values", values)
        if bias.relative:
            _require_table(values.shape, heads)
            bias.relative.check_buckets(values.shape[0])
        else:
            _require_broadcast("bias_values", values.shape, probs)
        if bias.rank is not None:
            _require_rank("bias_values", values.shape, bias, _ranked_shape(bias.rank, probs, batch, heads))
    if slopes := tensors.get("alibi_slopes"):
        _require_float("alibi_slopes", slopes)
        if slopes.shape not in ((heads,), (1, heads), (batch, heads)):
            raise InvalidRequest(
                f"alibi_slopes has shape {shape_text(slopes.shape)}, but must have [{heads}], one for each "
                f"query head, or [{batch}, {heads}] for each sequence's own"
            )
        if bias.rank is not None:
            _require_rank("alibi_slopes", slopes.shape, bias, (batch if bias.rank else 1, heads))
    if visible := tensors.get("mask_values"):
        if visible.dtype not in _MASK_DTYPES:
            raise InvalidRequest(
                f"mask_values is {shown(visible.dtype)}, but must be bool or integers 0 and 1: "
                "a mask to add to the scores goes in bias_values"
            )
        _require_broadcast("mask_values", visible.shape, probs)
    if sinks := tensors.get("sink_logits"):
        _require_float("sink_logits", sinks)
        if sinks.shape != (heads,):
            raise InvalidRequest(
                f"sink_logits has shape {shape_text(sinks.shape)}, but must have [{heads}], one a query head"
            )


def _ranked_shape(rank: int, probs: Shape, batch: int, heads: int) -> Shape:
    """The shape that a written rank stands for, less the axes that the layout lacks."""
    if len(probs) == 4:
        return (batch if rank == 2 else 1, heads if rank else 1, *probs[2:])
    # With one leading axis, the absent one has size 1 and drops out of the product.
    leading = (batch if rank == 2 else 1) * (heads if rank else 1)
    return (leading, *probs[1:]) if len(probs) == 3 else probs


def _require_float(name: str, tensor: TensorInfo) -> None:
    if tensor.dtype not in FLOATS:
        raise InvalidRequest(f"{name} is {shown(tensor.dtype)}, but must be one of {', '.join(FLOATS)}")


def _require_broadcast(name: str, shape: Shape, probs: Shape) -> None:
    if len(shape) > len(probs) or any(
        n not in (1, m) for n, m in zip(shape[::-1], probs[::-1], strict=False)
    ):
        raise InvalidRequest(
            f"{name} has shape {shape_text(shape)}, but must broadcast to the scores' {shape_text(probs)}"
        )


def _require_table(shape: Shape, heads: int) -> None:
    if len(shape) != 2 or shape[1] != heads:
        raise InvalidRequest(
            f"bias_values has shape {shape_text(shape)}, but a relative bias needs [buckets, {heads}], "
            "a column for each query head"
        )


def _require_rank(name: str, shape: Shape, bias: Bias, wanted: Shape) -> None:
    if (1,) * (len(wanted) - len(shape)) + shape != wanted:
        raise InvalidRequest(
            f"{name} has shape {shape_text(shape)}, but bias rank {bias.rank} needs {shape_text(wanted)}"
        )
