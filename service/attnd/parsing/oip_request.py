"""From the body of a request under /v2, the Open Inference Protocol, to a checked request."""

from itertools import pairwise
from typing import Any

from attnd.errors import invalid, shown
from attnd.ipc.arena import Block, TensorRef
from attnd.ipc.messages import RegionRef, RegionTensors
from attnd.parsing import options, requests
from attnd.parsing.body import INLINE_MASK_BYTES, INLINE_TEXT_BYTES, BodySource, NeedsOffload, ParsedBody
from attnd.parsing.requests import Envelope, ParsedRequest
from attnd.parsing.schemas import Options
from attnd.wire import oip
from attnd.wire.oip import Span
from attnd.wire.tensors import byte_size
from attnd_kernels.spec.problem import TensorInfo

OUTPUT_NAMES = "out", "lse", "probs"

# Triton's own parameters, which mean nothing while they are 0, false or empty.
_UNSERVED = {
    "priority": "requests have no priorities here",
    **dict.fromkeys(("sequence_id", "sequence_start", "sequence_end"), "use caches to keep a sequence"),
}


def parse(model: str, header_bytes: int, source: BodySource) -> ParsedRequest:
    body = _InferBody(source, model, header_bytes)
    problem = requests.check_attention(body, source.is_inline)
    outputs, places = requests.without_caches(problem).outputs, dict(body.request.outputs)
    for name in outputs:
        if name != "out" or not body.request.outputs:
            places.setdefault(name, body.request.is_binary)

    spans = {name: place for name, place in places.items() if isinstance(place, Span)}
    _require_apart(spans)
    in_regions = {name: RegionRef(*span, *outputs[name]) for name, span in spans.items()}
    regions = RegionTensors(body.in_regions, in_regions) if body.in_regions or in_regions else None
    return requests.attention_request(body, problem, regions, Envelope(model, body.request.id, places))


class _InferBody(ParsedBody[Options]):
    def __init__(self, source: BodySource, model: str, header_bytes: int) -> None:
        self._model, self._header_bytes = model, header_bytes
        self.in_regions: dict[str, RegionRef] = {}
        super().__init__(source, options.ATTENTION)
        self.tensors |= {name: TensorInfo(ref.shape, ref.dtype) for name, ref in self.in_regions.items()}

    def _read(self, overrides: dict[str, Any]) -> dict[str, Any]:
        arena, body, _, _, is_inline = self._source
        if is_inline and self._header_bytes > INLINE_TEXT_BYTES:
            raise NeedsOffload
        header = bytes(arena.view(Block(body.offset, self._header_bytes)))
        request = self.request = oip.read(header, body.size - len(header), _check_input, self._model)
        given = _options(request.parameters)

        for name, (shape, dtype, place) in request.inputs.items():
            if isinstance(place, Span):
                if not options.ATTENTION.is_tensor(name):
                    raise invalid(f"{name} is in shared memory, but is an option: send it in the request")
                self.in_regions[name] = RegionRef(*place, shape, dtype)
                continue
            ref = None
            if isinstance(place, int):
                ref = TensorRef(body.offset + len(header) + place, byte_size(shape, dtype), shape, dtype)
                place = arena.array(ref)
            if not options.ATTENTION.is_tensor(name):
                given[name] = self._lengths(name, place, given, "parameters")
            elif ref:
                self._in_arena[name] = ref
            else:
                self._arrays[name] = place
        if self._arrays:  # one copy takes the tensors to the device, so they must lie together
            if is_inline and body.size > INLINE_MASK_BYTES:
                raise NeedsOffload
            self._arrays |= {name: arena.array(ref) for name, ref in self._in_arena.items()}
            self._in_arena, self.forms = {}, dict.fromkeys(self._arrays, "flat")

        for name in request.outputs:
            if name not in OUTPUT_NAMES:
                raise options.unknown_name(name, OUTPUT_NAMES, where=" in outputs")
        return given | overrides | {f"return_{name}": True for name in request.outputs if name != "out"}

    def _read_refs(self) -> dict[str, str]:
        refs = super()._read_refs()
        for name in refs.keys() & self.in_regions.keys():
            raise invalid(f"{name} is both in shared memory and in refs, but may be in one")
        return refs


def _check_input(name: str) -> None:
    if not options.ATTENTION.is_tensor(name):
        options.check_name(name)


def _options(parameters: dict[str, Any]) -> dict[str, Any]:
    for name, advice in _UNSERVED.items():
        if value := parameters.pop(name, None):
            raise invalid(f"{name} is {shown(value)}, but must be left out: {advice}")
    microseconds = parameters.pop("timeout", 0)
    if type(microseconds) is not int or not 0 <= microseconds < 2**64:
        raise invalid(f"timeout is {shown(microseconds)}, but must be a whole number of microseconds")

    given = options.from_text((name, text) for name, text in parameters.items() if isinstance(text, str))
    for name, value in parameters.items():
        if not isinstance(value, str):
            options.check_name(name)
            given[name] = value
    if microseconds:
        if "timeout_ms" in given:
            raise invalid("timeout and timeout_ms both came, but only one may")
        given["timeout_ms"] = microseconds / 1000
    return given


def _require_apart(spans: dict[str, Span]) -> None:
    ordered = sorted((item for item in spans.items() if item[1].size), key=lambda item: item[1])
    for (name, span), (other, following) in pairwise(ordered):
        if span.region == following.region and span.offset + span.size > following.offset:
            raise invalid(
                f"{name} and {other} overlap in the region {shown(span.region)}, but must lie apart"
            )
