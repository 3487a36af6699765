"""The stages of a request that computes: receive, parse, run on the engine, encode and send.

The body streams into the arena and the response leaves from it, so no tensor is copied in this process.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter
from typing import Generic, NamedTuple, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from attnd.api import cache_ids
from attnd.api.http.body import receive_body
from attnd.api.http.compression import open_body
from attnd.api.http.connection import Connection, connection_of
from attnd.api.state import AppState
from attnd.api.templates import HeaderKey
from attnd.errors import ServiceError, too_much_work
from attnd.ipc.admission import Lease
from attnd.ipc.arena import Arena, Block
from attnd.ipc.commands import FindTensors
from attnd.ipc.engine_client import Timing
from attnd.ipc.messages import InvokeTemplate
from attnd.metrics import STAGES
from attnd.parsing import jobs
from attnd.parsing.body import NeedsOffload, room_needed
from attnd.parsing.jobs import Parsed, ParsedRequest, Parser
from attnd.parsing.response import INLINE_JSON_BYTES, ResponseBuffer, write_text

SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()  # milliseconds

Headers = dict[bytes, bytes]
Buffer = TypeVar("Buffer", bound=ResponseBuffer)


class Received(NamedTuple):
    lease: Lease
    body: Block
    query: bytes
    headers: Headers


class TensorEndpoint(ABC, Generic[Buffer]):
    """An ASGI app. A subclass gives the wire format: how to parse the body, and how to send the response."""

    def __init__(self, state: AppState) -> None:
        self._state = state

    def framing(self, headers: Headers, receive: Receive) -> tuple[Receive, int | None, int | None]:
        """Where to read the body, its size if that is known, and its `data_start` for `receive_body`."""
        return *open_body(headers, receive, self._state.settings.max_body_bytes), None

    @abstractmethod
    async def parse(self, received: Received) -> ParsedRequest: ...

    @abstractmethod
    def reserve_response(self, received: Received, request: ParsedRequest) -> Buffer: ...

    @abstractmethod
    async def send(self, send: Send, received: Received, response: Buffer, server_timing: bytes) -> None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, state, headers = perf_counter(), self._state, dict(scope["headers"])
        receive, size, data_start = self.framing(headers, receive)
        lease, connection, limit = state.admit(scope), connection_of(scope), state.settings.max_body_bytes
        try:
            body = await receive_body(receive, state.arena, lease, size, limit, scope, data_start)
            received, received_at = Received(lease, body, scope["query_string"], headers), perf_counter()
            connection.resume_reading()

            request = await self.parse(received)
            max_work = self._check_limits(request)
            response = self.reserve_response(received, request)
            lease.charge(request.template.scratch_bytes)
            parsed_at = perf_counter()

            timing = await self._compute(lease, request, response, max_work, began, connection)
            computed_at = perf_counter()
            if response.text:
                size = await self._encode(response.text_writer(), response.text, request.caches is not None)
                response.text = lease.shrink(response.text, size)

            stages = received_at - began, parsed_at - received_at, *timing, perf_counter() - computed_at
            state.metrics.count_stages(stages)
            await self.send(send, received, response, SERVER_TIMING % tuple([1000 * each for each in stages]))
        finally:
            lease.release()

    async def _parse_once(
        self,
        received: Received,
        key: HeaderKey | None,
        parser: Parser[ParsedRequest],
        room: int | None = None,
    ) -> ParsedRequest:
        """As `parse_body`, but a request like an earlier one only has its template looked up."""
        state = self._state
        if key and (request := state.templates.get(key)):
            state.metrics.template_hits.inc()
            return request
        request = await parse_body(state, received.lease, received.body, received.query, parser, room)
        if key:
            state.metrics.template_misses.inc()
            state.templates.put(key, request)
        return request

    def _check_limits(self, request: ParsedRequest) -> int:
        """Returns --max-flops for the device that will run the request."""
        state, template = self._state, request.template
        if request.caches:
            cache_ids.require_local(state.replica, request.caches)
        device = state.engine.require_ready().device
        if template.work > (
            limit := state.settings.flops_limit("cpu" if template.dtype == "float64" else device)
        ):
            raise too_much_work(template.work, limit)
        return limit

    async def _compute(
        self,
        lease: Lease,
        request: ParsedRequest,
        response: Buffer,
        max_work: int,
        began: float,
        connection: Connection,
    ) -> Timing:
        """Sends the request to the engine and waits. A disconnect or `timeout_ms` cancels it."""
        engine, (template, base, caches, layer, positions) = self._state.engine, request
        if connection.lost:
            raise ClientDisconnect
        timeout_ms = template.timeout_ms
        if timeout_ms and (seconds_left := began + timeout_ms / 1000 - perf_counter()) <= 0:
            raise _timed_out(timeout_ms)

        offsets = [base + ref.offset for ref in template.inputs.values()]
        offsets += [ref.offset for ref in response.outputs.values()]
        message = InvokeTemplate(
            engine.new_flags(), template.for_engine, offsets, caches or (), layer, positions, max_work
        )
        submission, timer = engine.invoke(lease, message, response.resize), None
        if timeout_ms:
            timer = asyncio.get_running_loop().call_later(
                seconds_left, submission.cancel, _timed_out(timeout_ms)
            )
        connection.on_lost = lambda: submission.cancel(ClientDisconnect())
        try:
            return await submission.result
        finally:
            connection.on_lost = None
            if timer:
                timer.cancel()
            self._state.stay_awake_if_alone()  # for this client's next request

    async def _encode(self, writer: Callable[[Arena], bytes], room: Block, has_appended: bool) -> int:
        """Writes the response's JSON to `room`, and returns its size."""
        if room.size <= INLINE_JSON_BYTES:
            return write_text(self._state.arena, writer, room)
        try:
            async with self._state.offload.acquire() as offload:
                return await offload.call(write_text, writer, room)
        except (ServiceError, OSError):
            if not has_appended:
                raise
            # The caches have changed, and an error would tell the client that they have not.
            return await asyncio.to_thread(write_text, self._state.arena, writer, room)


async def parse_body(
    state: AppState,
    lease: Lease,
    body: Block,
    query: bytes,
    parser: Parser[Parsed],
    room_bytes: int | None = None,
) -> Parsed:
    """Parses a small body on the event loop, and a large one in an offload process."""
    try:
        with contextlib.suppress(NeedsOffload):
            return jobs.parse_inline(state.arena, body, query, lease.take, parser)
        async with state.offload.acquire() as offload:
            room = lease.take(room_bytes or room_needed(state.arena, body))
            parsed = await offload.call(jobs.parse_offloaded, body, query, room, parser)
    except ServiceError as error:
        if error.code == "ref_not_found" and isinstance(ids := error.fields.get("ids"), list):
            await state.engine.ask(lease, FindTensors(ids)).result  # its error lists only the missing ones
        raise
    if room.size:
        ends = (ref.offset + ref.size - room.offset for ref in parsed.inputs.values())
        lease.shrink(room, max((end for end in ends if 0 <= end <= room.size), default=0))
    return parsed


def _timed_out(timeout_ms: float) -> ServiceError:
    return ServiceError(
        "timed_out", f"timeout_ms is {timeout_ms:g}, which passed before the answer was ready"
    )
