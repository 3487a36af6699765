"""POST /v2/models/attention/infer."""

from collections.abc import Mapping
from functools import partial
from time import perf_counter

from starlette.types import Receive, Scope, Send

from attnd.api.attention import AttentionEndpoint
from attnd.api.body import content_length, receive_body, send_body
from attnd.api.computing import SERVER_TIMING
from attnd.api.connection import connection_of
from attnd.api.contents import room_for_json
from attnd.api.intake import take_in
from attnd.api.oip import compression, reading
from attnd.api.oip.answer import Answer, write_header
from attnd.api.oip.reading import MAX_REPEATED, Inference
from attnd.api.service import Service
from attnd.engine.arena import Block
from attnd.engine.messages import Shared
from attnd.engine.queue import Lease
from attnd.errors import invalid, shown, too_large, unreadable
from attnd.wire import json_reader
from attnd.wire.oip import HEADER_LENGTH
from attnd_kernels.spec.problem import Problem

_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_REMEMBERED, _REMEMBERED_BYTES = 256, 4096


class InferEndpoint(AttentionEndpoint):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        # A request whose tensors are all in shared memory tends to come again, byte for byte.
        self._known: dict[tuple[bytes, bytes], Inference] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = perf_counter()
        service, headers = self._service, dict(scope["headers"])
        limit = service.settings.max_body_bytes
        size, header_bytes = content_length(headers, limit), _header_length(headers)
        if coding := compression.request_coding(headers):
            most = min(limit, json_reader.MAX_BYTES) if header_bytes is None else limit
            receive, size = compression.Inflating(receive, coding, most), None
        lease, connection = service.admit(scope), connection_of(scope)
        try:
            body = await receive_body(receive, self._arena, lease, size, limit, scope, header_bytes)
            received = perf_counter()
            connection.listen()

            inference = await self._read(lease, body, scope["query_string"], header_bytes or body.size)
            job = inference.job
            self._check_limits(job)
            lease.charge(self._shared_bytes(job.shared) if job.shared else 0)
            answer = Answer(lease, inference, limit)
            lease.charge(job.scratch_bytes)
            decoded = perf_counter()

            timing = await self._compute(lease, job, answer, began, connection)
            computed = perf_counter()
            room, outputs = answer.header, answer.outputs
            write = partial(
                write_header, request_id=inference.id, listed=answer.listed, outputs=outputs, room=room
            )
            parts = await self._encode(lease, job, write, room), *answer.binary_parts()
            stages = (received - began, decoded - received, *timing, perf_counter() - computed)
            service.metrics.count_stages(stages)
            await _send(send, [*map(self._arena.view, parts)], stages, compression.answer_coding(headers))
        finally:
            lease.release()

    async def _read(self, lease: Lease, body: Block, query: bytes, header_bytes: int) -> Inference:
        if header_bytes > body.size:
            raise unreadable(f"{HEADER_LENGTH} is {header_bytes}, but the body has {body.size} bytes")
        key = None
        if header_bytes == body.size <= _REMEMBERED_BYTES - len(query):
            key = bytes(self._arena.view(body)), query
            if known := self._known.get(key):
                return known
        decoder, room = partial(reading.read, header_bytes), room_for_json(header_bytes) + body.size
        inference: Inference = await take_in(self._service, lease, body, query, decoder, room)
        problem = inference.job.problem
        if key and not inference.inputs and isinstance(problem, Problem) and problem.batch <= MAX_REPEATED:
            if len(self._known) >= _REMEMBERED:
                del self._known[next(iter(self._known))]
            self._known[key] = inference
        return inference

    def _shared_bytes(self, shared: Shared) -> int:
        """The inputs in shared memory count as a body would, since the engine may have to copy them."""
        settings, size = self._service.settings, sum(slot.size for slot in shared.inputs.values())
        if settings.shared_memory == "off":
            raise invalid("a tensor has a shared_memory_region, but the server's --shared-memory is off")
        if size > settings.max_body_bytes:
            raise too_large(
                f"the inputs in shared memory have {size} bytes, "
                f"but --max-body-bytes is {settings.max_body_bytes}"
            )
        return size


def _header_length(headers: Mapping[bytes, bytes]) -> int | None:
    if (text := headers.get(_HEADER_LENGTH)) is None:
        return None
    if not (text.strip().isdigit() and len(text) < 20 and int(text)):
        found = shown(text.decode("latin-1"))
        raise unreadable(f"{HEADER_LENGTH} is {found}, but must be the bytes of JSON that start the body")
    if int(text) > json_reader.MAX_BYTES:
        raise too_large(f"{HEADER_LENGTH} is {int(text)}, but JSON may have {json_reader.MAX_BYTES} bytes")
    return int(text)


async def _send(send: Send, parts: list[memoryview], stages: tuple[float, ...], coding: bytes | None) -> None:
    """The header, then the binary outputs."""
    headers = [(b"server-timing", SERVER_TIMING % tuple([1000 * seconds for seconds in stages]))]
    if len(parts) > 1:
        headers += [(b"content-type", b"application/octet-stream"), (_HEADER_LENGTH, b"%d" % len(parts[0]))]
    else:
        headers.append((b"content-type", json_reader.MEDIA_TYPE.encode()))
    headers.append(
        (b"content-encoding", coding) if coding else (b"content-length", b"%d" % sum(map(len, parts)))
    )
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if coding:
        await compression.send_compressed(send, parts, coding)
    else:
        for index, part in enumerate(parts, 1):
            await send_body(send, part, more=index < len(parts))
