"""From a received body to a checked job whose tensors lie in the arena. Runs in any process."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from attnd.api import encode, options
from attnd.api.contents import MASK, QUICK_SEQUENCES, Contents, Slow, Source, room_needed
from attnd.api.schemas import MAX_ID_LENGTH, Options
from attnd.engine.arena import Arena, Block, Slot
from attnd.engine.commands import MAX_CACHES
from attnd.engine.messages import Refs, Shared
from attnd.errors import invalid, shown, too_large
from attnd.refusals import refused
from attnd.wire.json_reader import Form
from attnd.wire.tensors import FLOATS, byte_size, check_extent
from attnd_kernels import InvalidRequest
from attnd_kernels.spec.cached import check_cached
from attnd_kernels.spec.check import check
from attnd_kernels.spec.merging import check_merge
from attnd_kernels.spec.problem import Problem, TensorInfo

__all__ = ["Slow", "room_needed"]


class Step(NamedTuple):
    """Attention over caches."""

    problem: bytes  # a pickled `CachedProblem`
    dtype: str
    caches: list[str]
    layer: int
    positions: list[int] | None


class Decoded(NamedTuple):
    problem: Problem | Step | None  # None for a merge
    inputs: dict[str, Slot]
    form: Form  # that a JSON answer takes
    timeout_ms: float | None
    work: int  # a `Problem`'s; asked for here since it is slow for very many sequences
    refs: Refs
    answer: encode.Layout
    scratch_bytes: int  # about what the engine needs besides the tensors that came
    shared: Shared | None = None


class Upload(NamedTuple):
    inputs: dict[str, Slot]
    ids: dict[str, str]


def attention(source: Source) -> Decoded:
    return attention_of(Contents(source, options.ATTENTION), source.quick)


def attention_of(contents: Contents[Options], quick: bool) -> Decoded:
    tensors, given, checked = contents.tensors, contents.given, contents.checked
    if quick and "q" in tensors and max(tensors["q"].shape, default=0) > QUICK_SEQUENCES:
        raise Slow  # any axis may be the batch
    contents.require_dtype("q")
    _check_cache_options(checked)
    shared: dict[str, Any] = {
        "mask": given.get("mask"),
        "bias": given.get("bias"),
        "layout": checked.layout,
        "v_layout": checked.v_layout,
        "q_lens": checked.q_lens,
        "kv_lens": checked.kv_lens,
        "scale": checked.scale,
        "softcap": checked.softcap,
        "return_lse": bool(checked.return_lse),
        "return_probs": bool(checked.return_probs),
    }
    problem: Problem | Step
    if checked.caches is None:
        problem = check(tensors, **shared)
        outputs, work, scratch = problem.outputs, problem.work, _scratch_bytes(problem)
    else:
        cached = check_cached(tensors, len(checked.caches), mask_span=checked.mask_span, **shared)
        pickled = pickle.dumps(cached, pickle.HIGHEST_PROTOCOL)
        problem = Step(pickled, cached.new.dtype, checked.caches, checked.layer or 0, checked.positions)
        outputs, work, scratch = cached.new.outputs, 0, _scratch_bytes(cached.new)
    answer, form = _layout(outputs), contents.forms.get("q", "nested")
    return Decoded(problem, contents.inputs(), form, checked.timeout_ms, work, contents.refs, answer, scratch)


def merge(source: Source) -> Decoded:
    contents = Contents(source, options.MERGE)
    contents.require_dtype("out")
    answer, form = _layout(check_merge(contents.tensors)), contents.forms.get("out", "nested")
    return Decoded(
        None, contents.inputs(), form, contents.checked.timeout_ms, 0, contents.refs, answer, answer.size
    )


def upload(source: Source) -> Upload:
    contents = Contents(source, options.UPLOAD)
    if not contents.tensors:
        raise invalid(f"the body holds no tensor, but must hold at least one: send {options.UPLOAD.example}")
    if (mask := contents.tensors.get(MASK)) and mask.dtype in FLOATS:
        raise invalid(
            f"{MASK} is {mask.dtype}, but must be bool or integers 0 and 1: "
            "a mask to add to the scores goes in bias_values"
        )
    dtype = contents.checked.dtype
    if dtype and "nested" not in contents.forms.values():
        for name, tensor in contents.tensors.items():
            if tensor.dtype in FLOATS and tensor.dtype != dtype:
                raise invalid(
                    f"dtype is {dtype}, but {shown(name)} came as {tensor.dtype}: dtype is for nested lists"
                )
    return Upload(*contents.place(contents.tensors))


Decoder = Callable[[Source], Any]


def decode_quickly(
    arena: Arena, body: Block, query: bytes, take: Callable[[int], Block], decoder: Decoder = attention
) -> Any:
    """`take` gives room for JSON's tensors. Raises Slow where `decode_slowly` is needed."""
    return _decode(decoder, Source(arena, body, query, take, quick=True))


def decode_slowly(arena: Arena, body: Block, query: bytes, room: Block, decoder: Decoder = attention) -> Any:
    """JSON's tensors go to the start of `room`, whose size is `room_needed`."""

    def take(size: int) -> Block:
        assert size <= room.size
        return room

    return _decode(decoder, Source(arena, body, query, take, quick=False))


def _decode(decoder: Decoder, source: Source) -> Any:
    try:
        return decoder(source)
    except InvalidRequest as error:
        raise refused(error) from None


def _scratch_bytes(problem: Problem) -> int:
    """The engine's own outputs, and its tables: which, for many empty sequences, outweigh the tensors."""
    outputs = sum(byte_size(*output) for output in problem.outputs.values())
    tiles = problem.heads * (int(problem.ranges.sq.sum()) // 64 + problem.batch)
    return outputs + 256 * problem.batch + 32 * tiles


def _layout(outputs: dict[str, TensorInfo]) -> encode.Layout:
    for name, output in outputs.items():
        check_extent(name, output.shape)
    return encode.lay_out(outputs)


def _check_cache_options(checked: Options) -> None:
    if checked.caches is None:
        for name in "layer", "positions", "mask_span":
            if getattr(checked, name) is not None:
                raise invalid(f"{name} came, but means nothing without caches: list them, or drop it")
        return
    if len(checked.caches) > MAX_CACHES:
        raise too_large(f"caches lists {len(checked.caches)} ids, but a replica holds at most {MAX_CACHES}")
    seen = set()
    for cache_id in checked.caches:
        if len(cache_id) > MAX_ID_LENGTH:
            raise invalid(f"caches holds {len(cache_id)} characters as one id, but must list ids of caches")
        if cache_id in seen:
            raise invalid(f"caches lists {shown(cache_id)} twice, but may list a cache once: fork it first")
        seen.add(cache_id)
    if checked.positions is not None and len(checked.positions) != len(seen):
        raise invalid(
            f"positions lists {len(checked.positions)} lengths, but must list {len(seen)}, one for each cache"
        )
