"""The stages of a request that computes: receive, parse, run on the engine, encode and send.

The body streams into the arena and the response leaves from it, so no tensor is copied in this process.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from functools import partial
from time import perf_counter
from typing import Generic, NamedTuple, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from attnd.api import cache_ids
from attnd.api.deadlines import Deadline, offloaded, timeout_in_json, timeout_in_query
from attnd.api.http.body import receive_body
from attnd.api.http.compression import open_body
from attnd.api.http.connection import Connection, connection_of
from attnd.api.state import AppState
from attnd.api.templates import HeaderKey
from attnd.errors import ServiceError, timed_out, too_much_work
from attnd.ipc.admission import Lease
from attnd.ipc.arena import Arena, Block
from attnd.ipc.commands import FindTensors
from attnd.ipc.engine_client import Timing
from attnd.ipc.messages import InvokeTemplate
from attnd.metrics import STAGES
from attnd.offload.client import OffloadSession
from attnd.parsing import requests
from attnd.parsing.body import PARSE_FACTOR, NeedsOffload, json_of, room_for_json, room_needed
from attnd.parsing.requests import Parsed, ParsedRequest, Parser
from attnd.parsing.response import INLINE_JSON_BYTES, ResponseBuffer, write_text

SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()  # milliseconds

Headers = dict[bytes, bytes]
Buffer = TypeVar("Buffer", bound=ResponseBuffer)


class Received(NamedTuple):
    lease: Lease
    body: Block
    query: bytes
    headers: Headers
    deadline: Deadline  # as far as the query string shows it

    @property
    def connection(self) -> Connection:
        return self.deadline.connection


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
            query, deadline = scope["query_string"], Deadline(connection, began)
            receiving = receive_body(receive, state.arena, lease, size, limit, scope, data_start)
            if b"timeout_ms" in query:
                deadline = deadline._replace(timeout_ms=timeout_in_query(query))
                receiving = _receive_in_time(receiving, deadline)
            received, received_at = Received(lease, await receiving, query, headers, deadline), perf_counter()
            connection.resume_reading()

            request = await self.parse(received)
            max_work = self._check_limits(request)
            response = self.reserve_response(received, request)
            lease.charge(request.template.scratch_bytes)
            parsed_at = perf_counter()

            timing = await self._compute(received, request, response, max_work)
            computed_at = perf_counter()
            if response.text:
                size = await self._encode(received, request, response.text_writer(), response.text)
                response.text = lease.shrink(response.text, size)

            stages = received_at - began, parsed_at - received_at, *timing, perf_counter() - computed_at
            state.metrics.count_stages(stages)
            await self.send(send, received, response, SERVER_TIMING % tuple([1000 * each for each in stages]))
        finally:
            lease.release()

    async def _look_up_or_parse(
        self,
        received: Received,
        key: HeaderKey | None,
        parser: Parser[ParsedRequest],
        json_bytes: int | None = None,
    ) -> ParsedRequest:
        """As `parse_body`, but a request like an earlier one only has its template looked up."""
        state = self._state
        if key and (request := state.templates.get(key)):
            state.metrics.template_hits.inc()
            return request
        request = await parse_body(state, received, parser, json_bytes)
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
        limit = state.settings.flops_limit("cpu" if template.dtype == "float64" else device)
        if template.work > limit:
            raise too_much_work(template.work, limit)
        return limit

    async def _compute(
        self, received: Received, request: ParsedRequest, response: Buffer, max_work: int
    ) -> Timing:
        """Sends the request to the engine and waits. A disconnect or `timeout_ms` cancels it."""
        engine, (template, base, caches, layer, positions) = self._state.engine, request
        connection, began, _ = received.deadline
        if connection.lost:
            raise ClientDisconnect
        timeout_ms = template.timeout_ms
        if timeout_ms and (seconds_left := began + timeout_ms / 1000 - perf_counter()) <= 0:
            raise timed_out(timeout_ms)

        offsets = [base + ref.offset for ref in template.inputs.values()]
        offsets += [ref.offset for ref in response.outputs.values()]
        message = InvokeTemplate(
            engine.new_flags(), template.for_engine, offsets, caches or (), layer, positions, max_work
        )
        submission, timer = engine.invoke(received.lease, message, response.resize), None
        if timeout_ms:
            timer = asyncio.get_running_loop().call_later(
                seconds_left, submission.cancel, timed_out(timeout_ms)
            )
        connection.on_lost = lambda: submission.cancel(ClientDisconnect())
        try:
            return await submission.result
        finally:
            connection.on_lost = None
            if timer:
                timer.cancel()
            self._state.stay_awake_if_alone()  # for this client's next request

    async def _encode(
        self, received: Received, request: ParsedRequest, writer: Callable[[Arena], bytes], room: Block
    ) -> int:
        """Writes the response's JSON to `room`, and returns its size."""
        state, lease = self._state, received.lease
        if room.size <= INLINE_JSON_BYTES:
            return write_text(state.arena, writer, room)

        async def write(offload: OffloadSession) -> int:
            with lease.charged(2 * room.size, may_refuse=False):  # the writer's own copies
                return await offload.call(write_text, writer, room)

        # Once caches or shared memory have changed, an error would tell the client that they have not.
        has_appended = request.caches is not None
        timeout_ms = None if has_appended or request.template.regions else request.template.timeout_ms
        deadline = received.deadline._replace(timeout_ms=timeout_ms)
        try:
            return await offloaded(state, lease, deadline, room.size, write)
        except (ServiceError, OSError):
            if not has_appended:
                raise
            return await asyncio.to_thread(write_text, state.arena, writer, room)


async def _receive_in_time(receiving: Coroutine[None, None, Block], deadline: Deadline) -> Block:
    try:
        async with deadline.enforced():
            return await receiving
    finally:
        receiving.close()
        deadline.connection.discard_rest()


async def parse_body(
    state: AppState, received: Received, parser: Parser[Parsed], json_bytes: int | None = None
) -> Parsed:
    """Parses a small body on the event loop, and a large one in an offload process.

    A /v2 body gives the `json_bytes` that start it.
    """
    (lease, body, query, _, deadline), arena = received, state.arena

    async def parse(text: Block, offload: OffloadSession) -> tuple[Parsed, Block]:
        with lease.charged(PARSE_FACTOR * text.size):
            room = lease.take(
                room_for_json(json_bytes) + body.size if json_bytes else room_needed(arena, body)
            )
            return await offload.call(requests.parse_offloaded, body, query, room, parser), room

    try:
        with contextlib.suppress(NeedsOffload):
            return requests.parse_inline(arena, body, query, lease.take, parser)
        text = Block(body.offset, json_bytes) if json_bytes else json_of(arena, body)
        if parser is not requests.upload and b"timeout_ms" not in query:
            deadline = deadline._replace(timeout_ms=await timeout_in_json(arena, text))
        parsed, room = await offloaded(state, lease, deadline, body.size, partial(parse, text))
    except ServiceError as error:
        if error.code == "ref_not_found" and isinstance(ids := error.fields.get("ids"), list):
            await state.engine.ask(lease, FindTensors(ids)).result  # its error lists only the missing ones
        raise
    if room.size:
        ends = (ref.offset + ref.size - room.offset for ref in parsed.inputs.values())
        lease.shrink(room, max((end for end in ends if 0 <= end <= room.size), default=0))
    return parsed
