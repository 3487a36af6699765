"""Room for a job's outputs, and the answer made of them."""

from typing import NamedTuple

from attnd.engine.arena import Arena, Block, Slot
from attnd.engine.queue import Lease
from attnd.errors import too_large
from attnd.wire import json_reader, json_writer, safetensors
from attnd.wire.json_reader import Form
from attnd_kernels.spec.problem import Problem

QUICK_JSON_BYTES = 512 << 10  # of `json_bound`: about a millisecond on the event loop


class Answer(NamedTuple):
    file: Block  # the outputs as safetensors: the engine fills in the data, and it can be sent as it is
    outputs: dict[str, Slot]
    json_bound: int  # bytes; 0 unless the answer is JSON


def reserve(arena: Arena, lease: Lease, problem: Problem, form: Form | None, limit: int) -> Answer:
    """`form` is None for safetensors. Refuses an answer that may pass `limit`, before any work is done."""
    header, entries = safetensors.write_header(problem.outputs)
    size = len(header) + max(entry.stop for entry in entries.values())
    names = " and ".join(problem.outputs)
    json_bound = 0
    if form is not None:
        json_bound = sum(json_writer.size_bound(*output, form) for output in problem.outputs.values())
        if json_bound > (json_limit := min(limit, json_reader.MAX_BYTES)):
            raise too_large(
                f"the answer ({names}) may take {json_bound} bytes as JSON, but the limit is {json_limit}: "
                f"ask for less, or accept {safetensors.MEDIA_TYPE}"
            )
    elif size > limit:
        raise too_large(f"the answer ({names}) would take {size} bytes, but --max-body-bytes is {limit}")

    file = lease.take(size)
    arena.view(file)[: len(header)] = header
    data, outputs = file.offset + len(header), {}
    for name in problem.outputs:
        shape, dtype, start, stop = entries[name]
        outputs[name] = Slot(data + start, stop - start, shape, dtype)
    return Answer(file, outputs, json_bound)


def write_json(arena: Arena, outputs: dict[str, Slot], form: Form, room: Block) -> int:
    """Writes the answer at the start of `room`, and returns its size. Runs in any process."""
    text = json_writer.write({name: arena.array(slot) for name, slot in outputs.items()}, form)
    arena.view(room)[: len(text)] = text
    return len(text)
