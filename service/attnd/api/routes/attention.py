"""POST /v1/attention and /v1/merge."""

from fastapi import Response
from starlette.types import Send

from attnd.api import openapi
from attnd.api.http import negotiation
from attnd.api.http.body import body_message, send_body
from attnd.api.pipeline import Received, TensorEndpoint, parse_body
from attnd.api.routes.dependencies import AsgiResponse, State, engine_router
from attnd.parsing import requests, schemas
from attnd.parsing.requests import ParsedRequest
from attnd.parsing.response import TensorResponse
from attnd.wire import safetensors
from attnd.wire.json_reader import MEDIA_TYPE as JSON
from attnd.wire.safetensors import MEDIA_TYPE as SAFETENSORS

PATH = "/v1/attention"
CORKED_BYTES = 64 << 10  # the largest body that is copied to join its head

router = engine_router(tags=["Attention"])


class V1Endpoint(TensorEndpoint[TensorResponse]):
    """Takes JSON or safetensors, and responds in the same unless Accept names the other."""

    def reserve_response(self, received: Received, request: ParsedRequest) -> TensorResponse:
        arena, limit, template = self._state.arena, self._state.settings.max_body_bytes, request.template
        is_binary = safetensors.recognises(arena.view(received.body))
        same, other = (SAFETENSORS, JSON) if is_binary else (JSON, SAFETENSORS)
        is_json = negotiation.choose(received.headers.get(b"accept", b""), same, other) == JSON
        return TensorResponse(
            arena, received.lease, template.response, template.form if is_json else None, limit
        )

    async def send(
        self, send: Send, received: Received, response: TensorResponse, server_timing: bytes
    ) -> None:
        content = response.text or response.file
        headers = [
            (b"content-type", (JSON if response.text else SAFETENSORS).encode()),
            (b"content-length", b"%d" % content.size),
            (b"server-timing", server_timing),
        ]
        body = self._state.arena.view(content)
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        if content.size > CORKED_BYTES:
            await send(start)
            await send_body(send, body)
        else:
            received.connection.cork()
            await send(start)
            await send(body_message(bytes(body), more=False))


class AttentionEndpoint(V1Endpoint):
    async def parse(self, received: Received) -> ParsedRequest:
        key = self._state.templates.key_of_step(received.body, received.query)
        return await self._look_up_or_parse(received, key, requests.attention)


class MergeEndpoint(V1Endpoint):
    async def parse(self, received: Received) -> ParsedRequest:
        return await parse_body(self._state, received, requests.merge)


@router.post(
    PATH,
    response_model=schemas.AttentionAnswer,
    responses=openapi.COMPUTED | openapi.errors(*openapi.ATTENTION_ERRORS),
    openapi_extra=openapi.request(schemas.AttentionRequest, schemas.Options, openapi.FILE),
)
async def attention(state: State) -> Response:
    """Computes softmax(scale * q @ k^T + bias) @ v over the keys that the mask shows.

    With caches, k and v are appended first, and q attends to each whole cache.
    """
    return AsgiResponse(AttentionEndpoint(state))


@router.post(
    "/v1/merge",
    response_model=schemas.MergeAnswer,
    responses=openapi.COMPUTED | openapi.errors("ref_not_found", "timed_out"),
    openapi_extra=openapi.request(schemas.MergeRequest, schemas.MergeOptions, openapi.FILE),
)
async def merge(state: State) -> Response:
    """Joins attention computed over disjoint sets of keys."""
    return AsgiResponse(MergeEndpoint(state))
