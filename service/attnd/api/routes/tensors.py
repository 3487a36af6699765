"""Resident tensors."""

from fastapi import Request

from attnd.api import openapi
from attnd.api.deadlines import Deadline
from attnd.api.http.body import receive_body
from attnd.api.http.compression import open_body
from attnd.api.pipeline import Received, parse_body
from attnd.api.routes.dependencies import Engine, engine_router, read_fields
from attnd.ipc.commands import DropTensor, UploadTensors
from attnd.parsing import options, requests, schemas

router = engine_router(tags=["Resident tensors"])


@router.post(
    "/v1/tensors",
    response_description="All are resident.",
    responses=openapi.errors("cache_full"),
    openapi_extra=openapi.request(schemas.UploadRequest, schemas.UploadOptions, openapi.FILE),
)
async def upload_tensors(request: Request, engine: Engine) -> schemas.UploadAnswer:
    """Keeps tensors on the device, for the option refs."""
    (state, lease, connection), scope, limit = engine, request.scope, engine.state.settings.max_body_bytes
    receive, size = open_body(dict(scope["headers"]), request.receive, limit)
    body = await receive_body(receive, state.arena, lease, size, limit, scope)
    received = Received(lease, body, scope["query_string"], {}, Deadline(connection, 0))
    upload = await parse_body(state, received, requests.upload)
    await engine.ask(UploadTensors({upload.ids[name]: ref for name, ref in upload.inputs.items()}))
    return schemas.UploadAnswer(refs=upload.ids)


@router.delete("/v1/tensors/{id}", status_code=204, responses=openapi.errors("ref_not_found"))
async def delete_tensor(request: Request, engine: Engine, id: str) -> None:
    """Drops a resident tensor."""
    await read_fields(request, engine, options.NOTHING)
    await engine.ask(DropTensor(id))
