"""A route that computes, as plain ASGI: the body streams into shared memory, and nothing copies it again."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from attnd.api import accept, encode
from attnd.api.body import declared_size, receive_body, send_body
from attnd.api.connection import Connection, connection_of
from attnd.api.decode import Decoded, Step
from attnd.api.service import Service
from attnd.engine.arena import Arena, Block
from attnd.engine.client import Submission, Timing
from attnd.engine.queue import Lease
from attnd.errors import ServiceError
from attnd.metrics import STAGES
from attnd.wire import json_reader, safetensors

SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()  # milliseconds


# An answer and its media type; when its request had been decoded; the engine's times; and when they ended.
Answered = tuple[Block, str, float, Timing, float]


class Request(NamedTuple):
    lease: Lease
    connection: Connection
    body: Block
    query: bytes
    accepted: bytes
    began: float


class ComputingEndpoint(ABC):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._arena = service.queue.arena

    @abstractmethod
    async def _answer(self, request: Request) -> Answered:
        """Decodes it, for `_run`."""

    @abstractmethod
    def _submit(self, lease: Lease, job: Decoded, answer: encode.Outputs) -> Submission[Timing]: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = perf_counter()
        service, headers = self._service, dict(scope["headers"])
        limit = service.settings.max_body_bytes
        size = declared_size(headers, limit)
        lease, connection = service.admit(scope), connection_of(scope)
        try:
            body = await receive_body(receive, self._arena, lease, size, limit, scope)
            received = perf_counter()
            connection.listen()

            request = Request(
                lease, connection, body, scope["query_string"], headers.get(b"accept", b""), began
            )
            content, media_type, decoded, timing, computed = await self._answer(request)
            stages = (received - began, decoded - received, *timing, perf_counter() - computed)
            answer_headers = [
                (b"content-type", media_type.encode()),
                (b"content-length", b"%d" % content.size),
                (b"server-timing", SERVER_TIMING % tuple([1000 * seconds for seconds in stages])),
            ]
            service.metrics.count_stages(stages)
            await send({"type": "http.response.start", "status": 200, "headers": answer_headers})
            await send_body(send, self._arena.view(content))
        finally:
            lease.release()

    async def _run(self, request: Request, job: Decoded) -> Answered:
        lease, connection, body, _, accepted, began = request
        media_type = self._answer_type(body, accepted)
        form = job.form if media_type == json_reader.MEDIA_TYPE else None
        answer = encode.Answer(self._arena, lease, job.answer, form, self._service.settings.max_body_bytes)
        lease.charge(job.scratch_bytes)
        decoded = perf_counter()

        timing = await self._compute(lease, job, answer, began, connection)
        computed = perf_counter()
        content = answer.file
        if answer.text:
            write = partial(encode.write_json, outputs=answer.outputs, form=job.form, room=answer.text)
            content = await self._encode(lease, job, write, answer.text)
        return content, media_type, decoded, timing, computed

    def _answer_type(self, body: Block, accepted: bytes) -> str:
        if safetensors.recognises(self._arena.view(body)):
            return accept.choose(accepted, safetensors.MEDIA_TYPE, json_reader.MEDIA_TYPE)
        return accept.choose(accepted, json_reader.MEDIA_TYPE, safetensors.MEDIA_TYPE)

    async def _compute(
        self, lease: Lease, job: Decoded, answer: encode.Outputs, began: float, connection: Connection
    ) -> Timing:
        if connection.lost:
            raise ClientDisconnect
        seconds_left = None if job.timeout_ms is None else began + job.timeout_ms / 1000 - perf_counter()
        if seconds_left is not None and seconds_left <= 0:
            raise _timed_out(job)

        submission = self._submit(lease, job, answer)
        timer = None
        if seconds_left is not None:
            loop = asyncio.get_running_loop()
            timer = loop.call_later(seconds_left, lambda: submission.abandon(_timed_out(job)))
        try:
            return await result_for(connection, submission)
        finally:
            if timer:
                timer.cancel()
            self._service.stay_awake_if_alone()  # for its next request

    async def _encode(self, lease: Lease, job: Decoded, write: Callable[[Arena], int], room: Block) -> Block:
        """`write` fills the start of `room`, in any process, and returns the size."""
        if room.size <= encode.QUICK_JSON_BYTES:
            return lease.shrink(room, write(self._arena))
        try:
            async with self._service.codecs.acquire() as codec:
                size = await codec.call(write)
        except (ServiceError, OSError):
            if not isinstance(job.problem, Step):
                raise
            # The caches have changed, and an error would say that they have not.
            size = await asyncio.to_thread(write, self._arena)
        return lease.shrink(room, size)


async def result_for(connection: Connection, submission: Submission[Timing]) -> Timing:
    connection.on_lost = lambda: submission.abandon(ClientDisconnect())
    try:
        return await submission.result
    finally:
        connection.on_lost = None


def _timed_out(job: Decoded) -> ServiceError:
    return ServiceError(
        "timed_out", f"timeout_ms is {job.timeout_ms:g}, which passed before the answer was ready"
    )
