"""POST /v1/attention, as plain ASGI: the body streams into shared memory, and nothing copies it again."""

import asyncio
from time import perf_counter

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from attnd.api import accept, decode, encode
from attnd.api.body import declared_size, receive_body, send_body
from attnd.api.service import Service
from attnd.engine.arena import Block, Slot
from attnd.engine.queue import Lease
from attnd.engine.supervisor import Timing
from attnd.errors import ServiceError, too_large
from attnd.metrics import STAGES
from attnd.wire import json_reader, safetensors
from attnd.wire.json_reader import Form

PATH = "/v1/attention"

_SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()  # milliseconds


class AttentionEndpoint:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._arena = service.queue.arena

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = perf_counter()
        service, headers = self._service, dict(scope["headers"])
        limit = service.settings.max_body_bytes
        size = declared_size(headers, limit)
        device = service.engine.require_ready().device
        lease = service.queue.admit()
        hangup = None
        try:
            body = await receive_body(receive, self._arena, lease, size, limit)
            received = perf_counter()
            hangup = asyncio.create_task(_until_disconnect(receive))

            job = await self._decode(lease, body, scope["query_string"])
            self._limit_work(job, device)
            media_type = self._answer_type(body, headers.get(b"accept", b""))
            form = job.form if media_type == json_reader.MEDIA_TYPE else None
            answer = encode.reserve(self._arena, lease, job.problem, form, limit)
            # Taken before the work, which a full queue would otherwise throw away.
            text = lease.take(answer.json_bound) if form else None
            decoded = perf_counter()

            timing = await self._compute(lease, job, answer.outputs, began, hangup)
            computed = perf_counter()
            content = await self._encode(lease, answer.outputs, job.form, text) if text else answer.file

            stages = (received - began, decoded - received, *timing, perf_counter() - computed)
            service.metrics.count_stages(stages)
            answer_headers = [
                (b"content-type", media_type.encode()),
                (b"content-length", b"%d" % content.size),
                (b"server-timing", _SERVER_TIMING % tuple(1000 * seconds for seconds in stages)),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": answer_headers})
            await send_body(send, self._arena.view(content))
        finally:
            if hangup is not None:
                hangup.cancel()
            lease.release()

    async def _decode(self, lease: Lease, body: Block, query: bytes) -> decode.Decoded:
        try:
            return decode.decode_quickly(self._arena, body, query, lease.take)
        except decode.Slow:
            pass
        async with self._service.codecs.acquire() as codec:
            room = lease.take(decode.room_needed(self._arena, body))
            job = await codec.call(decode.decode_slowly, body, query, room)
        if room.size:
            lease.shrink(room, max(slot.offset + slot.size for slot in job.inputs.values()) - room.offset)
        return job

    def _limit_work(self, job: decode.Decoded, device: str) -> None:
        limit = self._service.settings.flops_limit("cpu" if job.problem.dtype == "float64" else device)
        if job.work > limit:
            raise too_large(f"the request takes {job.work} flops, but --max-flops is {limit}: split it")

    def _answer_type(self, body: Block, accepted: bytes) -> str:
        if safetensors.recognises(self._arena.view(body)):
            return accept.choose(accepted, safetensors.MEDIA_TYPE, json_reader.MEDIA_TYPE)
        return accept.choose(accepted, json_reader.MEDIA_TYPE, safetensors.MEDIA_TYPE)

    async def _compute(
        self,
        lease: Lease,
        job: decode.Decoded,
        outputs: dict[str, Slot],
        began: float,
        hangup: asyncio.Task[None],
    ) -> Timing:
        if hangup.done():
            raise ClientDisconnect
        seconds_left = None if job.timeout_ms is None else began + job.timeout_ms / 1000 - perf_counter()
        if seconds_left is not None and seconds_left <= 0:
            raise _timed_out(job)

        submission = self._service.engine.submit(lease, job.problem, job.inputs, outputs)
        hangup.add_done_callback(lambda _: submission.abandon(ClientDisconnect()))
        if seconds_left is None:
            return await submission.result
        timer = asyncio.get_running_loop().call_later(
            seconds_left, lambda: submission.abandon(_timed_out(job))
        )
        try:
            return await submission.result
        finally:
            timer.cancel()

    async def _encode(self, lease: Lease, outputs: dict[str, Slot], form: Form, room: Block) -> Block:
        if room.size <= encode.QUICK_JSON_BYTES:
            size = encode.write_json(self._arena, outputs, form, room)
        else:
            async with self._service.codecs.acquire() as codec:
                size = await codec.call(encode.write_json, outputs, form, room)
        return lease.shrink(room, size)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _timed_out(job: decode.Decoded) -> ServiceError:
    return ServiceError(
        "timed_out", f"timeout_ms is {job.timeout_ms:g}, which passed before the answer was ready"
    )
