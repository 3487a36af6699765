"""POST /v2/models/attention/infer."""

from collections.abc import Mapping
from functools import partial

from fastapi import Request, Response
from starlette.types import Receive, Send

from attnd.api import openapi
from attnd.api.http import compression
from attnd.api.http.body import send_body
from attnd.api.oip.metadata import ALIAS_PATHS, MODEL_PATHS, TAG
from attnd.api.oip.schemas import InferAnswer, InferRequest
from attnd.api.pipeline import Headers, Received, TensorEndpoint
from attnd.api.routes.dependencies import AsgiResponse, State, engine_router
from attnd.api.state import AppState
from attnd.errors import invalid, shown, too_large, unreadable
from attnd.ipc.messages import RegionTensors
from attnd.parsing import oip_request
from attnd.parsing.oip_response import InferResponse
from attnd.parsing.requests import ParsedRequest
from attnd.wire import json_reader
from attnd.wire.oip import HEADER_LENGTH, MODEL

# The model that each path names.
PATHS = {f"{path}/infer": model for path, model in (dict.fromkeys(MODEL_PATHS, MODEL) | ALIAS_PATHS).items()}

_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_BINARY = "application/octet-stream"

router = engine_router(tags=[TAG])


class InferEndpoint(TensorEndpoint[InferResponse]):
    def __init__(self, state: AppState, model: str = MODEL) -> None:
        super().__init__(state)
        self._model = model

    def framing(self, headers: Headers, receive: Receive) -> tuple[Receive, int | None, int | None]:
        receive, size, _ = super().framing(headers, receive)
        return receive, size, _header_length(headers)

    async def parse(self, received: Received) -> ParsedRequest:
        body = received.body
        if (header_bytes := _header_length(received.headers) or body.size) > body.size:
            raise unreadable(f"{HEADER_LENGTH} is {header_bytes}, but the body has {body.size} bytes")
        target = b"%b?%b" % (self._model.encode(), received.query)
        key = self._state.templates.key_of_whole(body, target) if header_bytes == body.size else None
        parser = partial(oip_request.parse, self._model, header_bytes)
        return await self._look_up_or_parse(received, key, parser, header_bytes)

    def reserve_response(self, received: Received, request: ParsedRequest) -> InferResponse:
        if request.template.regions:
            received.lease.charge(self._input_bytes(request.template.regions))
        return InferResponse(received.lease, request, self._state.settings.max_body_bytes)

    async def send(
        self, send: Send, received: Received, response: InferResponse, server_timing: bytes
    ) -> None:
        parts = [*map(self._state.arena.view, response.parts())]
        coding = compression.response_coding(received.headers)
        headers = [(b"server-timing", server_timing)]
        if len(parts) > 1:
            headers += [(b"content-type", _BINARY.encode()), (_HEADER_LENGTH, b"%d" % len(parts[0]))]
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

    def _input_bytes(self, regions: RegionTensors) -> int:
        """The inputs in shared memory count as a body would, since the engine may have to copy them."""
        settings, size = self._state.settings, sum(ref.size for ref in regions.inputs.values())
        if settings.shared_memory == "off":
            raise invalid("a tensor has a shared_memory_region, but the server's --shared-memory is off")
        if size > settings.max_body_bytes:
            raise too_large(
                f"the inputs in shared memory have {size} bytes, "
                f"but --max-body-bytes is {settings.max_body_bytes}"
            )
        return size


async def infer(request: Request, state: State) -> Response:
    """As /v1/attention.

    Binary tensors follow the JSON, whose length is then in the header Inference-Header-Content-Length.
    """
    return AsgiResponse(InferEndpoint(state, PATHS[request.scope["path"]]))


for _path, _name in zip(MODEL_PATHS, ("infer", "infer_with_a_version"), strict=True):
    router.post(
        f"{_path}/infer",
        name=_name,
        response_model=InferAnswer,
        responses={200: {"content": {_BINARY: {"schema": {"type": "string", "format": "binary"}}}}}
        | openapi.errors("not_found", *openapi.ATTENTION_ERRORS),
        openapi_extra=openapi.request(InferRequest),
    )(infer)
for _path in ALIAS_PATHS:
    router.post(f"{_path}/infer", include_in_schema=False)(infer)


def _header_length(headers: Mapping[bytes, bytes]) -> int | None:
    if (text := headers.get(_HEADER_LENGTH)) is None:
        return None
    if not (text.strip().isdigit() and len(text) < 20 and int(text)):
        found = shown(text.decode("latin-1"))
        raise unreadable(f"{HEADER_LENGTH} is {found}, but must be the bytes of JSON that start the body")
    if int(text) > json_reader.MAX_BYTES:
        raise too_large(f"{HEADER_LENGTH} is {int(text)}, but JSON may have {json_reader.MAX_BYTES} bytes")
    return int(text)
