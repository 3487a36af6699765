"""The plainest steps go to the engine with nothing built for them: q, k and v on one cache, as safetensors.

A worker's time for each step bounds the server's steps a second, as the engine's does.
"""

from typing import Any, NamedTuple

from attnd.api.decode import Decoded, Step
from attnd.api.service import Service
from attnd.api.steps import Sighting
from attnd.engine.arena import Block
from attnd.engine.client import Submission, Timing
from attnd.engine.flat import flatten
from attnd.engine.messages import TICKET_BYTES, CacheCall, CacheOrder
from attnd.engine.queue import Lease

_MAX_FORMS = 512


class Form(NamedTuple):
    pickled: bytes  # as the engine takes it
    inputs: tuple[int, int, int]  # where q, k and v start in the body's data
    data_bytes: int
    header: bytes  # of the answer
    # The rest count from the start of one block, which holds the ticket and then the answer.
    answer: int
    out: int
    lse: int
    size: int


class Shortcut:
    def __init__(self, service: Service) -> None:
        self._engine, self._memory, self._prefix = (
            service.engine,
            service.queue.arena.memory,
            f"{service.replica}.",
        )
        self._forms: dict[tuple[Any, ...], Form] = {}

    def remember(self, seen: Sighting, job: Decoded, max_work: int) -> None:
        """Call it once such a step has been answered in safetensors, and so is within the limits."""
        step, (header, _, size) = job.problem, job.answer
        if (
            not isinstance(step, Step)
            or job.timeout_ms
            or len(step.caches) != 1
            or not set("qkv") == job.inputs.keys() == seen.names.keys()  # last, since it parses the header
        ):
            return
        answer = TICKET_BYTES + job.answer.padding
        outputs = job.answer.slots(answer)
        call = CacheCall(step.problem, step.caches, 0, None, max_work)
        if type(flat := flatten(CacheOrder(0, call, job.inputs, outputs, job.refs))) is tuple:
            pickled, *_, q, k, v, out, lse = flat
            if len(self._forms) >= _MAX_FORMS:
                del self._forms[next(iter(self._forms))]
            inputs = q - seen.data, k - seen.data, v - seen.data
            data_bytes = sum(slot.size for slot in job.inputs.values())
            self._forms[seen.key] = Form(pickled, inputs, data_bytes, header, answer, out, lse, answer + size)

    def submit(self, lease: Lease, seen: Sighting) -> tuple[Submission[Timing], Block] | None:
        """With the block that will hold its answer; or None if it is not such a step."""
        key, _, data, caches, layer, positions = seen
        if (form := self._forms.get(key)) is None or not caches[0].startswith(self._prefix):
            return None
        pickled, (q, k, v), data_bytes, header, answer, out, lse, size = form
        at = lease.take(size).offset
        self._memory[at + answer : at + answer + len(header)] = header
        order = pickled, at, caches[0], layer, positions and positions[0], max(data + data_bytes, at + size)
        places = data + q, data + k, data + v, at + out, at + lse
        return self._engine.submit_flat(lease, at, order + places), Block(at + answer, size - answer)
