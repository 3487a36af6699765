"""Puts the routes together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from attnd import __version__
from attnd.api import attention, caches, merge, moving, oip, openapi, pages, residents
from attnd.api.exchange import endpoint
from attnd.api.gateway import OPEN_PATHS, Gateway, error_response, internal_error, wrong_method
from attnd.api.oip import metadata, paths, regions
from attnd.api.oip.infer import InferEndpoint
from attnd.api.routes import create_router
from attnd.api.service import Service
from attnd.errors import ServiceError, shown


def create_app(service: Service) -> Gateway:
    app = FastAPI(
        title="attnd",
        version=__version__,
        summary="Attention as a service.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={ServiceError: _on_error, HTTPException: _on_no_route, Exception: _on_error},
    )
    app.include_router(create_router(service))
    app.include_router(pages.create_router(service))
    app.include_router(metadata.create_router(service))
    document = openapi.describe(app, service.settings.api_key is not None, paths.describe(), paths.MODELS)
    app.openapi = lambda: document  # type: ignore[method-assign]
    return Gateway(service, app, {*document["paths"], *OPEN_PATHS}, _direct_routes(service))


def _direct_routes(service: Service) -> dict[str, dict[str, ASGIApp]]:
    return {
        attention.PATH: {"POST": attention.AttentionEndpoint(service)},
        merge.PATH: {"POST": merge.MergeEndpoint(service)},
        "/v1/tensors": {"POST": endpoint(service, residents.upload)},
        "/v1/tensors/{id}": {"DELETE": endpoint(service, residents.drop)},
        "/v1/caches": {"POST": endpoint(service, caches.create)},
        "/v1/caches/{id}": {
            "GET": endpoint(service, caches.describe),
            "DELETE": endpoint(service, caches.delete),
        },
        "/v1/caches/{id}/fork": {"POST": endpoint(service, caches.fork)},
        "/v1/caches/{id}/truncate": {"POST": endpoint(service, caches.truncate)},
        "/v1/caches/{id}/export": {"GET": endpoint(service, moving.export_cache, streams=True)},
        "/v1/caches/import": {"POST": endpoint(service, moving.import_cache, streams=True)},
        **{path: {"POST": InferEndpoint(service)} for path in oip.INFER_PATHS},
        **regions.routes(service),
    }


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error if isinstance(error, ServiceError) else internal_error())


async def _on_no_route(request: Request, error: HTTPException) -> Response:
    if error.status_code == 405:
        return wrong_method(request.scope, (error.headers or {})["Allow"])
    path, advice = request.scope["path"], "/docs lists the routes"
    if path.startswith("/v2/models/"):
        advice = "/metrics has the statistics" if path.endswith("/stats") else oip.ONE_MODEL
    return error_response(ServiceError("not_found", f"there is no route {shown(path)}: {advice}"))
