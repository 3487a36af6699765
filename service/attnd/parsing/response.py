"""Room in the arena for a request's outputs, and the body of the response made of them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, Protocol

from attnd.errors import ServiceError, too_large
from attnd.ipc.admission import Lease
from attnd.ipc.arena import Arena, Block, TensorRef
from attnd.wire import json_reader, json_writer, safetensors
from attnd.wire.json_reader import Form
from attnd.wire.tensors import check_extent
from attnd_kernels.spec.problem import TensorInfo

INLINE_JSON_BYTES = 512 << 10  # the most JSON that is written on the event loop: about a millisecond's worth


class ResponseLayout(NamedTuple):
    """The outputs as a safetensors file."""

    header: bytes
    entries: dict[str, safetensors.Entry]  # in the order that JSON lists them
    size: int
    padding: int  # bytes before the file, which align `out` so that a kernel can write it in place


def lay_out(outputs: dict[str, TensorInfo]) -> ResponseLayout:
    for name, output in outputs.items():
        check_extent(name, output.shape)
    header, entries = safetensors.write_header(outputs)
    size = len(header) + max(entry.stop for entry in entries.values())
    padding = -(len(header) + entries["out"].start) % 16
    return ResponseLayout(header, {name: entries[name] for name in outputs}, size, padding)


class ResponseBuffer(Protocol):
    """All the room that a response needs. It is taken before the work, so no 429 can follow an append."""

    outputs: dict[str, TensorRef]  # where the engine writes
    text: Block | None  # room for the response's JSON, if it has any

    def resize(self, outputs: dict[str, TensorInfo]) -> dict[str, TensorRef]:
        """Takes other room, for outputs whose shapes only the engine knew."""

    def text_writer(self) -> Callable[[Arena], bytes]:
        """A function that makes the JSON once the outputs are there. It can be sent to an offload process."""


class TensorResponse:
    """The `ResponseBuffer` of /v1: a safetensors file that the engine fills in, and room for any JSON."""

    __slots__ = ("_arena", "_block", "_form", "_lease", "_limit", "file", "outputs", "text")

    def __init__(
        self, arena: Arena, lease: Lease, layout: ResponseLayout, form: Form | None, limit: int
    ) -> None:
        """`form` is None for safetensors. Refuses a response that may pass `limit`."""
        self._arena, self._lease, self._form, self._limit = arena, lease, form, limit
        self._reserve(layout)

    def resize(self, outputs: dict[str, TensorInfo]) -> dict[str, TensorRef]:
        self._lease.give_back(self._block)
        if self.text:
            self._lease.give_back(self.text)
        self._reserve(lay_out(outputs))
        return self.outputs

    def text_writer(self) -> Callable[[Arena], bytes]:
        assert self._form is not None
        return partial(_as_json, self.outputs, self._form)

    def _reserve(self, layout: ResponseLayout) -> None:
        header, entries, size, padding = layout
        if self._form is not None:
            bound = sum(json_writer.size_bound(e.shape, e.dtype, self._form) for e in entries.values())
            if bound > (limit := min(self._limit, json_reader.MAX_BYTES)):
                raise too_large(
                    f"the answer ({' and '.join(entries)}) may take {bound} bytes as JSON, but the limit is "
                    f"{limit}: ask for less, or accept {safetensors.MEDIA_TYPE}"
                )
        elif size > self._limit:
            raise response_too_large(entries, size, self._limit)
        self._block: Block = self._lease.take(padding + size)
        self.text: Block | None = self._lease.take(bound) if self._form else None
        self.file = Block(self._block.offset + padding, size)
        data = self.file.offset + len(header)
        self._arena.memory[self.file.offset : data] = header
        self.outputs: dict[str, TensorRef] = {
            name: TensorRef(data + start, stop - start, shape, dtype)
            for name, (shape, dtype, start, stop) in entries.items()
        }


def response_too_large(names: Iterable[str], size: int, limit: int) -> ServiceError:
    return too_large(
        f"the answer ({' and '.join(names)}) would take {size} bytes, but --max-body-bytes is {limit}"
    )


def write_text(arena: Arena, writer: Callable[[Arena], bytes], room: Block) -> int:
    """Writes a response's JSON at the start of `room`, and returns its size."""
    text = writer(arena)
    arena.view(room)[: len(text)] = text
    return len(text)


def _as_json(outputs: dict[str, TensorRef], form: Form, arena: Arena) -> bytes:
    return json_writer.write({name: arena.array(ref) for name, ref in outputs.items()}, form)
