"""From a received body to a checked request whose tensors lie in the arena."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from attnd.errors import invalid, shown, too_large
from attnd.ipc.arena import Arena, Block, TensorRef
from attnd.ipc.commands import MAX_CACHES
from attnd.ipc.messages import Refs, RegionTensors, Template
from attnd.parsing import options
from attnd.parsing.body import INLINE_SEQUENCES, MASK, BodySource, NeedsOffload, ParsedBody
from attnd.parsing.response import ResponseLayout, lay_out
from attnd.parsing.schemas import MAX_ID_LENGTH, Options
from attnd.refusals import to_service_error
from attnd.wire.json_reader import Form
from attnd.wire.oip import Place
from attnd.wire.tensors import FLOATS, byte_size
from attnd_kernels import InvalidRequest
from attnd_kernels.spec.cached import CachedProblem, check_cached
from attnd_kernels.spec.check import check
from attnd_kernels.spec.merging import check_merge
from attnd_kernels.spec.problem import Problem, TensorInfo

NAMED_CACHE_BYTES = 2048  # about what the worker and the engine hold for each cache that a request names


class Envelope(NamedTuple):
    """What a response under /v2 needs besides the outputs."""

    model: str
    id: str | None
    places: dict[str, Place]  # how each output that it lists is returned, in their order


class RequestTemplate(NamedTuple):
    """All that a worker knows of a checked request, less what changes from one decode step to the next."""

    for_engine: bytes  # a pickled `ipc.messages.Template`
    inputs: dict[str, TensorRef]  # their offsets count from `ParsedRequest.base`
    response: ResponseLayout
    form: Form  # that tensors take in a JSON response
    dtype: str
    work: int  # 0 over caches or under sparse masks, where only the engine can count it
    scratch_bytes: int  # about what the engine needs besides the tensors that came
    timeout_ms: float | None
    refs: Refs
    regions: RegionTensors | None
    envelope: Envelope | None


class ParsedRequest(NamedTuple):
    template: RequestTemplate
    base: int  # where its inputs start in the arena
    caches: list[str] | None = None
    layer: int = 0
    positions: list[int] | None = None

    @property
    def inputs(self) -> dict[str, TensorRef]:
        return {
            name: ref._replace(offset=self.base + ref.offset) for name, ref in self.template.inputs.items()
        }


class Upload(NamedTuple):
    inputs: dict[str, TensorRef]
    ids: dict[str, str]


Parsed = TypeVar("Parsed", ParsedRequest, Upload)
Parser = Callable[[BodySource], Parsed]


def attention(source: BodySource) -> ParsedRequest:
    body = ParsedBody(source, options.ATTENTION)
    return attention_request(body, check_attention(body, source.is_inline))


def check_attention(body: ParsedBody[Options], is_inline: bool) -> Problem | CachedProblem:
    tensors, given, checked = body.tensors, body.given, body.checked
    if is_inline and "q" in tensors and max(tensors["q"].shape, default=0) > INLINE_SEQUENCES:
        raise NeedsOffload  # any axis may be the batch
    body.require_dtype("q")
    _check_cache_options(checked)
    keywords: dict[str, Any] = {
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
        "block_size": checked.block_size,
        "v_from_k": checked.v_from_k,
    }
    if checked.caches is None:
        return check(tensors, **keywords)
    return check_cached(tensors, len(checked.caches), mask_span=checked.mask_span, **keywords)


def attention_request(
    body: ParsedBody[Options],
    problem: Problem | CachedProblem,
    regions: RegionTensors | None = None,
    envelope: Envelope | None = None,
) -> ParsedRequest:
    sent, checked = without_caches(problem), body.checked
    scratch_bytes = _scratch_bytes(sent) + NAMED_CACHE_BYTES * len(checked.caches or ())
    template, base = _template(body, problem, sent.outputs, "q", scratch_bytes, regions, envelope)
    return ParsedRequest(template, base, checked.caches, checked.layer or 0, checked.positions)


def without_caches(problem: Problem | CachedProblem) -> Problem:
    """The problem as far as the request alone shows it."""
    return problem if isinstance(problem, Problem) else problem.new


def merge(source: BodySource) -> ParsedRequest:
    body = ParsedBody(source, options.MERGE)
    body.require_dtype("out")
    outputs = check_merge(body.tensors)
    return ParsedRequest(*_template(body, None, outputs, "out", _total_bytes(outputs)))


def upload(source: BodySource) -> Upload:
    body = ParsedBody(source, options.UPLOAD)
    if not body.tensors:
        raise invalid(f"the body holds no tensor, but must hold at least one: send {options.UPLOAD.example}")
    if (mask := body.tensors.get(MASK)) and mask.dtype in FLOATS:
        raise invalid(
            f"{MASK} is {mask.dtype}, but must be bool or integers 0 and 1: "
            "a mask to add to the scores goes in bias_values"
        )
    dtype = body.checked.dtype
    if dtype and "nested" not in body.forms.values():
        for name, tensor in body.tensors.items():
            if tensor.dtype in FLOATS and tensor.dtype != dtype:
                raise invalid(
                    f"dtype is {dtype}, but {shown(name)} came as {tensor.dtype}: dtype is for nested lists"
                )
    return Upload(*body.place(body.tensors))


def parse_inline(
    arena: Arena, body: Block, query: bytes, take: Callable[[int], Block], parser: Parser[Parsed]
) -> Parsed:
    """`take` allocates room for JSON's tensors. Raises NeedsOffload where `parse_offloaded` is needed."""
    return _parse(parser, BodySource(arena, body, query, take, is_inline=True))


def parse_offloaded(arena: Arena, body: Block, query: bytes, room: Block, parser: Parser[Parsed]) -> Parsed:
    """JSON's tensors go to the start of `room`, whose size is `room_needed`."""

    def take(size: int) -> Block:
        assert size <= room.size
        return room

    return _parse(parser, BodySource(arena, body, query, take, is_inline=False))


def _parse(parser: Parser[Parsed], source: BodySource) -> Parsed:
    try:
        return parser(source)
    except InvalidRequest as error:
        raise to_service_error(error) from None


def _template(
    body: ParsedBody[Any],
    problem: Problem | CachedProblem | None,
    outputs: dict[str, TensorInfo],
    lead: str,
    scratch_bytes: int,
    regions: RegionTensors | None = None,
    envelope: Envelope | None = None,
) -> tuple[RequestTemplate, int]:
    """Returns it with its base. The response takes its dtype and its form from the input `lead`."""
    response, placed = lay_out(outputs), body.inputs()
    base = min([ref.offset for ref in placed.values()], default=0)
    inputs = {name: ref._replace(offset=ref.offset - base) for name, ref in placed.items()}
    infos = {name: TensorInfo(ref.shape, ref.dtype) for name, ref in placed.items()}
    in_arena = {name: info for name, info in outputs.items() if not (regions and name in regions.outputs)}
    # It is counted first, so that it is pickled too.
    work = problem.work if isinstance(problem, Problem) and not problem.sparse else 0
    pickled = pickle.dumps(Template(problem, infos, in_arena, body.refs, regions))
    form, dtype = body.forms.get(lead, "nested"), body.tensors[lead].dtype
    timeout_ms = body.checked.timeout_ms
    template = RequestTemplate(
        pickled, inputs, response, form, dtype, work, scratch_bytes, timeout_ms, body.refs, regions, envelope
    )
    return template, base


def _scratch_bytes(problem: Problem) -> int:
    """The engine's own outputs, and its tables, which for many empty sequences outweigh the tensors."""
    tiles = problem.heads * (int(problem.ranges.sq.sum()) // 64 + problem.batch)
    return _total_bytes(problem.outputs) + 256 * problem.batch + 32 * tiles


def _total_bytes(tensors: dict[str, TensorInfo]) -> int:
    return sum(byte_size(*info) for info in tensors.values())


def _check_cache_options(checked: Options) -> None:
    if checked.caches is None:
        for name in "layer", "positions", "mask_span":
            if getattr(checked, name) is not None:
                advice = "; the tokens' own positions go in token_positions" if name == "positions" else ""
                raise invalid(f"{name} came, but means nothing without caches: list them, or drop it{advice}")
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
