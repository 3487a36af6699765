"""Puts the routes together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from attnd import __version__
from attnd.api import attention, openapi
from attnd.api.gateway import OPEN_PATHS, Gateway, error_response, internal_error
from attnd.api.routes import create_router
from attnd.api.service import Service
from attnd.errors import ServiceError, invalid, shown


def create_app(service: Service) -> Gateway:
    endpoint = attention.AttentionEndpoint(service)
    app = FastAPI(
        title="attnd",
        version=__version__,
        summary="Attention as a service.",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        redirect_slashes=False,
        exception_handlers={ServiceError: _on_error, HTTPException: _on_no_route, Exception: _on_error},
    )
    app.include_router(create_router(service))
    # The gateway takes the POSTs there itself; the route gives the other methods their 405.
    app.router.add_route(attention.PATH, endpoint, methods=["POST"], include_in_schema=False)  # type: ignore[arg-type]

    document = openapi.describe(app, needs_key=service.settings.api_key is not None)
    app.openapi = lambda: document  # type: ignore[method-assign]
    return Gateway(service, app, {*document["paths"], *OPEN_PATHS}, {attention.PATH: endpoint})


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error if isinstance(error, ServiceError) else internal_error())


async def _on_no_route(request: Request, error: HTTPException) -> Response:
    path = shown(request.scope["path"])
    if error.status_code != 405:
        return error_response(ServiceError("not_found", f"there is no route {path}: /docs lists the routes"))
    allowed = (error.headers or {})["Allow"]
    response = error_response(invalid(f"the method is {request.method}, but {path} takes {allowed}"))
    response.status_code, response.headers["allow"] = 405, allowed
    return response
