"""From a received body to a checked job whose tensors lie in the arena. Runs in any process."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from attnd.api import options
from attnd.api.schemas import Options
from attnd.engine.arena import Arena, Block, Slot
from attnd.errors import invalid
from attnd.refusals import refused
from attnd.wire import json_reader, safetensors
from attnd.wire.json_reader import Form
from attnd.wire.tensors import INTEGERS, Array, check_extent, converted, rounded
from attnd_kernels import InvalidRequest
from attnd_kernels.spec.check import TENSOR_NAMES, check
from attnd_kernels.spec.problem import Problem, TensorInfo

_FLOAT_TENSORS = frozenset(TENSOR_NAMES) - {"mask_values"}
_LENGTHS = ("q_lens", "kv_lens")
_ALIGNMENT = 64

# The most that is decoded on the event loop: about a millisecond of work each.
_QUICK_TEXT_BYTES = 128 << 10
_QUICK_MASK_BYTES = 2 << 20
_QUICK_SEQUENCES = 1 << 14


class Decoded(NamedTuple):
    problem: Problem
    inputs: dict[str, Slot]
    form: Form  # that a JSON answer takes
    timeout_ms: float | None
    work: int  # the problem's; asked for here since it is slow for very many sequences


class Slow(Exception):
    """The request would hold up the event loop. Nothing has been changed."""


def decode_quickly(arena: Arena, body: Block, query: bytes, take: Callable[[int], Block]) -> Decoded:
    """`take` gives room for JSON's tensors. Raises Slow where `decode_slowly` is needed."""
    return _decode(arena, body, query, take, quick=True)


def decode_slowly(arena: Arena, body: Block, query: bytes, room: Block) -> Decoded:
    """JSON's tensors go to the start of `room`, whose size is `room_needed`."""

    def take(size: int) -> Block:
        assert size <= room.size
        return room

    return _decode(arena, body, query, take, quick=False)


def room_needed(arena: Arena, body: Block) -> int:
    if safetensors.recognises(arena.view(body)):
        return 0
    return 4 * body.size + _ALIGNMENT * len(TENSOR_NAMES)  # at worst, the two bytes "0," become a float64


def _decode(arena: Arena, body: Block, query: bytes, take: Callable[[int], Block], quick: bool) -> Decoded:
    overrides = options.from_text(options.query_pairs(query)) if query else {}
    try:
        if safetensors.recognises(arena.view(body)):
            return _from_safetensors(arena, body, overrides, quick)
        return _from_json(arena, body, overrides, take, quick)
    except InvalidRequest as error:
        raise refused(error) from None


def _from_json(
    arena: Arena, body: Block, overrides: dict[str, Any], take: Callable[[int], Block], quick: bool
) -> Decoded:
    if quick and body.size > _QUICK_TEXT_BYTES:
        raise Slow
    document = json_reader.read(bytes(arena.view(body)), _FLOAT_TENSORS, ["mask_values"], options.check_name)
    given = document.options | overrides
    checked = options.validate(given)

    arrays = document.tensors
    for name in TENSOR_NAMES:  # q comes first, and the others may follow its dtype
        if document.forms.get(name) == "nested" and name in _FLOAT_TENSORS:
            arrays[name] = _typed(name, arrays, checked.dtype or "float32")
    infos = {name: TensorInfo(array.shape, array.dtype.name) for name, array in arrays.items()}
    problem = _check(infos, given, checked, quick)
    if "mask_values" in arrays:
        arrays["mask_values"] = _as_bool(arrays["mask_values"])

    sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
    offset, inputs = take(sum(sizes)).offset, {}
    for (name, array), size in zip(arrays.items(), sizes, strict=True):
        dtype = "bool" if name == "mask_values" else infos[name].dtype
        inputs[name] = Slot(offset, array.nbytes, array.shape, dtype)
        arena.array(inputs[name])[...] = array
        offset += size
    return Decoded(problem, inputs, document.forms["q"], checked.timeout_ms, problem.work)


def _from_safetensors(arena: Arena, body: Block, overrides: dict[str, Any], quick: bool) -> Decoded:
    data = safetensors.data_offset(arena.view(body))
    if quick and data > _QUICK_TEXT_BYTES:
        raise Slow
    entries, metadata = safetensors.read_header(arena.view(body))
    metadata.pop("format", None)
    given = options.from_text(metadata.items())

    inputs = {}
    for name, (shape, dtype, start, stop) in entries.items():
        slot = Slot(body.offset + data + start, stop - start, shape, dtype)
        if name in TENSOR_NAMES:
            inputs[name] = slot
        else:
            given[name] = _lengths(arena, name, slot, given, quick)
    given |= overrides
    checked = options.validate(given)
    problem = _check(
        {name: TensorInfo(s.shape, s.dtype) for name, s in inputs.items()}, given, checked, quick
    )

    if mask := inputs.get("mask_values"):
        if quick and mask.size > _QUICK_MASK_BYTES:
            raise Slow
        visible = _as_bool(arena.array(mask))
        if mask.dtype != "bool":  # no larger than the integers, so it takes their place
            inputs["mask_values"] = Slot(mask.offset, visible.size, mask.shape, "bool")
            arena.array(inputs["mask_values"])[...] = visible
    return Decoded(problem, inputs, "nested", checked.timeout_ms, problem.work)


def _lengths(arena: Arena, name: str, slot: Slot, metadata: dict[str, Any], quick: bool) -> Any:
    if name not in _LENGTHS:
        options.check_name(name)
        raise invalid(
            f"{name} came as a tensor, but is an option: put it in the metadata or the query string"
        )
    if name in metadata:
        raise invalid(f"{name} came both as a tensor and in the metadata, but may come once")
    if slot.dtype not in INTEGERS or len(slot.shape) != 1:
        raise invalid(f"{name} is {slot.dtype} in shape {list(slot.shape)}, but must be integers on one axis")
    if quick and slot.shape[0] > _QUICK_SEQUENCES:
        raise Slow
    return arena.array(slot).tolist()


def _check(
    tensors: Mapping[str, TensorInfo], given: dict[str, Any], checked: Options, quick: bool
) -> Problem:
    if q := tensors.get("q"):
        if quick and max(q.shape, default=0) > _QUICK_SEQUENCES:  # any axis may be the batch
            raise Slow
        if checked.dtype not in (None, q.dtype):
            raise invalid(f"dtype is {checked.dtype}, but q came as {q.dtype}: dtype is for nested lists")
    problem = check(
        tensors,
        mask=given.get("mask"),
        bias=given.get("bias"),
        layout=checked.layout,
        v_layout=checked.v_layout,
        q_lens=checked.q_lens,
        kv_lens=checked.kv_lens,
        scale=checked.scale,
        softcap=checked.softcap,
        return_lse=bool(checked.return_lse),
        return_probs=bool(checked.return_probs),
    )
    for name, output in problem.outputs.items():
        check_extent(name, output.shape)
    return problem


def _typed(name: str, arrays: dict[str, Array], dtype: str) -> Array:
    """A nested list's float64 values, in the dtype to compute with."""
    values = arrays[name]
    if name in ("q", "k", "v"):
        return converted(name, values, dtype)
    if "q" in arrays and arrays["q"].dtype == np.float64:
        return values
    # Scores are float32 for every narrower q; float64 is kept for the numbers past its range.
    narrow = rounded(values, "float32")
    return values if narrow is None else narrow


def _as_bool(mask: Array) -> Array:
    numbers = mask.view(np.uint8) if mask.dtype == np.bool_ else mask  # a bool's byte may be anything
    if numbers.size and (numbers.min() < 0 or numbers.max() > 1):
        raise invalid("mask_values holds integers other than 0 and 1: use bias_values to weight keys")
    return mask.astype(np.bool_, copy=False)
