"""The server's health, limits and metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from attnd import __version__
from attnd.api import openapi
from attnd.api.routes.dependencies import State
from attnd.parsing.schemas import Health, Info, Limits, ReplicaList
from attnd.wire import json_reader

router = APIRouter(tags=["Health and metrics"])

# What a probe's route declares, here and under /v2.
LIVENESS: openapi.Json = {"openapi_extra": openapi.NO_KEY, "response_model_exclude_none": True}
READINESS: openapi.Json = LIVENESS | {"responses": openapi.errors("unavailable")}


@router.get("/v1/info", openapi_extra=openapi.ADMIN_TOO, responses=openapi.errors("unavailable"))
async def info(state: State) -> Info:
    """The version, device, back end and limits. Unavailable until the engine has opened its device."""
    status, settings = state.engine.status or state.engine.require_ready(), state.settings
    return Info(
        version=__version__,
        device=status.device,
        backend=status.backend,
        fallback=status.fallback,
        workers=settings.workers or 1,
        limits=Limits(
            max_body_bytes=settings.max_body_bytes,
            max_json_bytes=min(settings.max_body_bytes, json_reader.MAX_BYTES),
            max_flops=settings.flops_limit(status.device),
            max_queue_bytes=settings.max_queue_bytes,
            max_queue_requests=settings.max_queue_requests,
            cache_bytes=status.cache_bytes,
        ),
    )


@router.get("/v1/replicas", openapi_extra=openapi.NO_KEY)
async def replicas(state: State) -> ReplicaList:
    """The replicas at this address: this one. attnd's proxy answers it itself, with all of its own."""
    return ReplicaList(replicas=[state.replica])


@router.get("/health/live", **LIVENESS)
async def live() -> Health:
    """A worker answers."""
    return Health()


@router.get("/health/ready", **READINESS)
async def ready(state: State) -> Health:
    """The engine is warm and making progress, and the server is not shutting down."""
    state.require_ready()
    return Health()


@router.get("/metrics", response_class=PlainTextResponse, openapi_extra=openapi.NO_KEY)
async def metrics(state: State) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)
