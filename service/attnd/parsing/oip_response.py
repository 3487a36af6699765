"""Room in the arena for the outputs of a request under /v2, and the body made of them."""

from collections.abc import Callable
from functools import partial

from attnd.errors import invalid, too_large
from attnd.ipc.admission import Lease
from attnd.ipc.arena import Arena, Block, TensorRef
from attnd.parsing.requests import ParsedRequest
from attnd.parsing.response import response_too_large
from attnd.wire import json_reader, oip
from attnd.wire.oip import Output, Span
from attnd.wire.tensors import byte_size
from attnd_kernels.spec.problem import TensorInfo


class InferResponse:
    """The `ResponseBuffer` of /v2."""

    outputs: dict[str, TensorRef]  # all that do not go to shared memory, listed or not
    listed: list[Output]
    text: Block | None  # the JSON that starts the body

    def __init__(self, lease: Lease, request: ParsedRequest, limit: int) -> None:
        assert request.template.envelope is not None
        self._model, self._id, self._places = request.template.envelope
        self._lease, self._limit = lease, limit
        self._blocks: list[Block] = []
        outputs = {
            name: TensorInfo(e.shape, e.dtype) for name, e in request.template.response.entries.items()
        }
        self.resize(outputs, is_exact=request.caches is None)  # `probs` grows with the caches

    def resize(self, outputs: dict[str, TensorInfo], is_exact: bool = True) -> dict[str, TensorRef]:
        while self._blocks:
            self._lease.give_back(self._blocks.pop())
        self.listed = [Output(name, *outputs[name], place) for name, place in self._places.items()]
        sizes, bound = (
            {name: byte_size(*info) for name, info in outputs.items()},
            oip.header_bound(self.listed),
        )
        if (total := sum(sizes.values())) > self._limit:
            raise response_too_large(sizes, total, self._limit)
        if not all(self._places.values()) and bound > (limit := min(self._limit, json_reader.MAX_BYTES)):
            raise too_large(
                f"the answer may take {bound} bytes as JSON, but the limit is {limit}: use binary_data"
            )

        self.outputs, self.text = {}, self._take(bound)
        for name, (shape, dtype) in outputs.items():
            place = self._places.get(name)
            if not isinstance(place, Span):
                self.outputs[name] = TensorRef(*self._take(sizes[name]), shape, dtype)
            elif place.size < sizes[name]:
                raise invalid(
                    f"{name}.shared_memory_byte_size is {place.size}, but {oip.DATATYPES[dtype]} "
                    f"in shape {list(shape)} takes {sizes[name]}"
                    + ("" if is_exact or name != "probs" else ", and more for the keys in the caches")
                )
        return self.outputs

    def text_writer(self) -> Callable[[Arena], bytes]:
        return partial(_header, self._model, self._id, self.listed, self.outputs)

    def parts(self) -> list[Block]:
        """The body, once `text` is written: that, then the binary outputs."""
        assert self.text is not None
        binary = [self.outputs[output.name] for output in self.listed if output.place is True]
        return [self.text, *(Block(ref.offset, ref.size) for ref in binary)]

    def _take(self, size: int) -> Block:
        self._blocks.append(self._lease.take(size))
        return self._blocks[-1]


def _header(
    model: str, request_id: str | None, listed: list[Output], outputs: dict[str, TensorRef], arena: Arena
) -> bytes:
    data = {output.name: arena.array(outputs[output.name]) for output in listed if not output.place}
    return oip.write_header(request_id, listed, data, model)
