"""Puts the routers together."""

from typing import cast

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from attnd import __version__
from attnd.api import openapi
from attnd.api.cors import CorsRequestMiddleware
from attnd.api.middleware import RequestMiddleware, RouteTable
from attnd.api.oip import infer, metadata, regions
from attnd.api.routes import attention, cache_transfer, caches, explain, health, static, tensors
from attnd.api.state import AppState
from attnd.errors import ServiceError, shown

_MODULES = attention, tensors, caches, cache_transfer, explain, health, static, metadata, infer, regions


def create_app(service: AppState) -> RequestMiddleware:
    app = FastAPI(
        title="attnd",
        version=__version__,
        summary="Attention as a service.",
        openapi_url=None,  # `static` serves it, and /docs
        redirect_slashes=False,
        separate_input_output_schemas=False,
        exception_handlers={404: _on_no_route, Exception: _on_error},
    )
    app.state.attnd = service
    for module in _MODULES:
        app.include_router(module.router)
    app.openapi_schema = openapi.build(app, service.tenants.needs_key)

    # FastAPI's routing and dependencies would take as long as the rest of a decode step. So the middleware
    # calls these routes' endpoints itself, which is all that their functions do.
    short_circuits: dict[str, ASGIApp] = {attention.PATH: attention.AttentionEndpoint(service)}
    short_circuits |= {path: infer.InferEndpoint(service, model) for path, model in infer.PATHS.items()}
    routes = [cast(APIRoute, route) for module in _MODULES for route in module.router.routes]
    middleware = CorsRequestMiddleware if service.settings.cors_origins else RequestMiddleware
    return middleware(service, app, RouteTable(routes, short_circuits))


async def _on_error(request: Request, error: Exception) -> Response:
    raise error  # to `RequestMiddleware`, which responds to every error


async def _on_no_route(request: Request, error: Exception) -> Response:
    path, advice = request.scope["path"], "/docs lists the routes"
    if path.startswith("/v2/models/"):
        advice = "/metrics has the statistics" if path.endswith("/stats") else metadata.ONE_MODEL
    raise ServiceError("not_found", f"there is no route {shown(path)}: {advice}")
