"""Room for an inference's outputs, and the answer made of them."""

from attnd.api.decode import Step
from attnd.api.oip.reading import Inference
from attnd.engine.arena import Arena, Block, Slot
from attnd.engine.queue import Lease
from attnd.errors import invalid, too_large
from attnd.wire import json_reader, oip
from attnd.wire.oip import Output, Span
from attnd.wire.tensors import byte_size
from attnd_kernels.spec.problem import TensorInfo


class Answer:
    """All its room is taken before the work, so that nothing is refused after it."""

    outputs: dict[str, Slot]  # all that do not go to shared memory, listed or not
    listed: list[Output]
    header: Block

    def __init__(self, lease: Lease, inference: Inference, limit: int) -> None:
        self._lease, self._places, self._limit = lease, inference.places, limit
        self._blocks: list[Block] = []
        entries = inference.job.answer.entries
        outputs = {name: TensorInfo(entry.shape, entry.dtype) for name, entry in entries.items()}
        self.make_room(outputs, not isinstance(inference.job.problem, Step))  # `probs` grows with the caches

    def make_room(self, outputs: dict[str, TensorInfo], is_exact: bool = True) -> dict[str, Slot]:
        """Also for outputs whose shapes only the engine knew."""
        while self._blocks:
            self._lease.give_back(self._blocks.pop())
        self.listed = [Output(name, *outputs[name], place) for name, place in self._places.items()]
        sizes, bound = (
            {name: byte_size(*info) for name, info in outputs.items()},
            oip.header_bound(self.listed),
        )
        if (total := sum(sizes.values())) > self._limit:
            raise too_large(
                f"the answer ({' and '.join(sizes)}) would take {total} bytes, "
                f"but --max-body-bytes is {self._limit}"
            )
        if not all(self._places.values()) and bound > (limit := min(self._limit, json_reader.MAX_BYTES)):
            raise too_large(
                f"the answer may take {bound} bytes as JSON, but the limit is {limit}: use binary_data"
            )

        self.outputs, self.header = {}, self._take(bound)
        for name, (shape, dtype) in outputs.items():
            place = self._places.get(name)
            if not isinstance(place, Span):
                self.outputs[name] = Slot(*self._take(sizes[name]), shape, dtype)
            elif place.size < sizes[name]:
                raise invalid(
                    f"{name}.shared_memory_byte_size is {place.size}, but {oip.DATATYPES[dtype]} "
                    f"in shape {list(shape)} takes {sizes[name]}"
                    + ("" if is_exact or name != "probs" else ", and more for the keys in the caches")
                )
        return self.outputs

    def binary_parts(self) -> list[Block]:
        return [Block(*self.outputs[output.name][:2]) for output in self.listed if output.place is True]

    def _take(self, size: int) -> Block:
        self._blocks.append(self._lease.take(size))
        return self._blocks[-1]


def write_header(
    arena: Arena, request_id: str | None, listed: list[Output], outputs: dict[str, Slot], room: Block
) -> int:
    """Writes it at the start of `room`, and returns its size. Runs in any process."""
    data = {output.name: arena.array(outputs[output.name]) for output in listed if not output.place}
    text = oip.write_header(request_id, listed, data)
    arena.view(room)[: len(text)] = text
    return len(text)
