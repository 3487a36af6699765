"""From an inference request to a checked job. Runs in any process."""

import pickle
from itertools import pairwise
from typing import Any, NamedTuple

from attnd.api import decode, options
from attnd.api.contents import QUICK_MASK_BYTES, QUICK_TEXT_BYTES, Contents, Slow, Source
from attnd.api.decode import Decoded
from attnd.api.schemas import Options
from attnd.engine.arena import Block, Slot
from attnd.engine.messages import RegionSlot, Shared
from attnd.errors import invalid, shown
from attnd.wire import oip
from attnd.wire.oip import Place, Span
from attnd.wire.tensors import byte_size
from attnd_kernels.spec.problem import Problem, TensorInfo

OUTPUT_NAMES = "out", "lse", "probs"
MAX_REPEATED = 256  # sequences in a request that is remembered: its size grows with them

# Triton's own parameters, which mean nothing while they are 0, false or empty.
_UNSERVED = {
    "priority": "requests have no priorities here",
    **dict.fromkeys(("sequence_id", "sequence_start", "sequence_end"), "use caches to keep a sequence"),
}


class Inference(NamedTuple):
    job: Decoded
    id: str | None
    places: dict[str, Place]  # of the outputs that the answer lists, in its order

    @property
    def inputs(self) -> dict[str, Slot]:
        return self.job.inputs


def read(header_bytes: int, source: Source) -> Inference:
    contents = _Contents(source, header_bytes)
    request, job = contents.request, decode.attention_of(contents, source.quick)
    entries, places = job.answer.entries, dict(request.outputs)
    for name in entries:
        if name != "out" or not request.outputs:
            places.setdefault(name, request.is_binary)

    spans = {name: place for name, place in places.items() if isinstance(place, Span)}
    _require_apart(spans)
    outputs = {
        name: RegionSlot(*span, entries[name].shape, entries[name].dtype) for name, span in spans.items()
    }
    shared = Shared(contents.shared, outputs) if contents.shared or outputs else None
    is_all_shared = not (job.inputs or job.refs) and outputs.keys() == entries.keys()
    if shared and is_all_shared and isinstance(job.problem, Problem) and job.problem.batch <= MAX_REPEATED:
        shared = shared._replace(key=pickle.dumps((job.problem, shared)))
    return Inference(job._replace(shared=shared), request.id, places)


class _Contents(Contents[Options]):
    def __init__(self, source: Source, header_bytes: int) -> None:
        self._header_bytes = header_bytes
        self.shared: dict[str, RegionSlot] = {}
        super().__init__(source, options.ATTENTION)
        self.tensors |= {name: TensorInfo(slot.shape, slot.dtype) for name, slot in self.shared.items()}

    def _read(self, overrides: dict[str, Any]) -> dict[str, Any]:
        arena, body, _, _, quick = self._source
        if quick and self._header_bytes > QUICK_TEXT_BYTES:
            raise Slow
        header = bytes(arena.view(Block(body.offset, self._header_bytes)))
        request = self.request = oip.read(header, body.size - len(header), _check_input)
        given = _options(request.parameters)

        for name, (shape, dtype, place) in request.inputs.items():
            if isinstance(place, Span):
                if not options.ATTENTION.is_tensor(name):
                    raise invalid(f"{name} is in shared memory, but is an option: send it in the request")
                self.shared[name] = RegionSlot(*place, shape, dtype)
                continue
            slot = None
            if isinstance(place, int):
                slot = Slot(body.offset + len(header) + place, byte_size(shape, dtype), shape, dtype)
                place = arena.array(slot)
            if not options.ATTENTION.is_tensor(name):
                given[name] = self._lengths(name, place, given, "parameters")
            elif slot:
                self._slots[name] = slot
            else:
                self._arrays[name] = place
        if self._arrays:  # one copy takes the tensors to the device, so they must lie together
            if quick and body.size > QUICK_MASK_BYTES:
                raise Slow
            self._arrays |= {name: arena.array(slot) for name, slot in self._slots.items()}
            self._slots, self.forms = {}, dict.fromkeys(self._arrays, "flat")

        for name in request.outputs:
            if name not in OUTPUT_NAMES:
                raise options.unknown_name(name, OUTPUT_NAMES, where=" in outputs")
        return given | overrides | {f"return_{name}": True for name in request.outputs if name != "out"}

    def _read_refs(self) -> dict[str, str]:
        refs = super()._read_refs()
        for name in refs.keys() & self.shared.keys():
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
