"""Room for a job's outputs, and the answer made of them."""

from typing import NamedTuple, Protocol

from attnd.engine.arena import Arena, Block, Slot
from attnd.engine.queue import Lease
from attnd.errors import too_large
from attnd.wire import json_reader, json_writer, safetensors
from attnd.wire.json_reader import Form
from attnd_kernels.spec.problem import TensorInfo

QUICK_JSON_BYTES = 512 << 10  # of JSON's bound: about a millisecond on the event loop


class Layout(NamedTuple):
    """The outputs as a safetensors file."""

    header: bytes
    entries: dict[str, safetensors.Entry]  # in the order that JSON lists them
    size: int

    @property
    def padding(self) -> int:
        """Before the file. With `out` aligned, a kernel can write it in place."""
        return -(len(self.header) + self.entries["out"].start) % 16

    def slots(self, offset: int) -> dict[str, Slot]:
        """Where the outputs lie if the file starts there."""
        data = offset + len(self.header)
        return {
            name: Slot(data + start, stop - start, shape, dtype)
            for name, (shape, dtype, start, stop) in self.entries.items()
        }


def lay_out(outputs: dict[str, TensorInfo]) -> Layout:
    header, entries = safetensors.write_header(outputs)
    size = len(header) + max(entry.stop for entry in entries.values())
    return Layout(header, {name: entries[name] for name in outputs}, size)


class Outputs(Protocol):
    """Where the engine is to put a job's outputs."""

    outputs: dict[str, Slot]

    def make_room(self, outputs: dict[str, TensorInfo]) -> dict[str, Slot]: ...


class Answer:
    """All the room that an answer needs. It is taken before the work, so that nothing is refused after it."""

    __slots__ = ("_arena", "_block", "_form", "_lease", "_limit", "file", "outputs", "text")

    file: Block  # the engine fills in the data, and it can be sent as it is
    outputs: dict[str, Slot]
    text: Block | None  # for the answer as JSON

    def __init__(self, arena: Arena, lease: Lease, layout: Layout, form: Form | None, limit: int) -> None:
        """`form` is None for safetensors. Refuses an answer that may pass `limit`."""
        self._arena, self._lease, self._form, self._limit = arena, lease, form, limit
        self._reserve(layout)

    def make_room(self, outputs: dict[str, TensorInfo]) -> dict[str, Slot]:
        """For outputs whose shapes only the engine knew."""
        self._lease.give_back(self._block)
        if self.text:
            self._lease.give_back(self.text)
        self._reserve(lay_out(outputs))
        return self.outputs

    def _reserve(self, layout: Layout) -> None:
        header, entries, size = layout
        if self._form is not None:
            bound = sum(json_writer.size_bound(e.shape, e.dtype, self._form) for e in entries.values())
            if bound > (limit := min(self._limit, json_reader.MAX_BYTES)):
                raise too_large(
                    f"the answer ({' and '.join(entries)}) may take {bound} bytes as JSON, but the limit is "
                    f"{limit}: ask for less, or accept {safetensors.MEDIA_TYPE}"
                )
        elif size > self._limit:
            raise too_large(
                f"the answer ({' and '.join(entries)}) would take {size} bytes, "
                f"but --max-body-bytes is {self._limit}"
            )
        padding = layout.padding
        self._block = self._lease.take(padding + size)
        self.file = Block(self._block.offset + padding, size)
        self.text = self._lease.take(bound) if self._form else None
        self._arena.memory[self.file.offset : self.file.offset + len(header)] = header
        self.outputs = layout.slots(self.file.offset)


def write_json(arena: Arena, outputs: dict[str, Slot], form: Form, room: Block) -> int:
    """Writes the answer at the start of `room`, and returns its size. Runs in any process."""
    text = json_writer.write({name: arena.array(slot) for name, slot in outputs.items()}, form)
    arena.view(room)[: len(text)] = text
    return len(text)
