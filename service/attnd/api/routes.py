"""The routes that ask nothing of the engine."""

import re
from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from attnd import __version__
from attnd.api import accept, openapi
from attnd.api.options import from_text, query_pairs, unknown_name
from attnd.api.schemas import ExplainAnswer, Health, Info, Limits
from attnd.api.service import Service
from attnd.errors import invalid, shown
from attnd.refusals import refused
from attnd.wire import json_reader
from attnd_kernels import InvalidRequest
from attnd_kernels.spec import explain as explaining


def create_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/explain", response_model=ExplainAnswer, openapi_extra=openapi.EXPLAIN)
    async def explain(request: Request) -> Response:
        """Checks a mask and a bias with no tensors, and shows what the mask leaves visible."""
        explanation = _explain(request.scope["query_string"])
        accepted = request.headers.get("accept", "").encode("latin-1")
        if accept.choose(accepted, json_reader.MEDIA_TYPE, openapi.SVG) == openapi.SVG:
            return Response(explaining.svg(explanation), media_type=openapi.SVG, headers={"vary": "Accept"})
        return JSONResponse(asdict(explanation), headers={"vary": "Accept"})

    @router.get("/v1/info", openapi_extra=openapi.errors("unavailable"))
    async def info() -> Info:
        """The version, device, back end and limits. Unavailable until the engine has opened its device."""
        status, settings = service.engine.status or service.engine.require_ready(), service.settings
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

    @router.get("/health/live")
    async def live() -> Health:
        """A worker answers."""
        return Health()

    @router.get("/health/ready", openapi_extra=openapi.errors("unavailable"))
    async def ready() -> Health:
        """The engine is warm and making progress, and the server is not shutting down."""
        service.require_ready()
        return Health()

    @router.get("/metrics", response_class=Response, openapi_extra=openapi.METRICS)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(
            generate_latest(service.metrics.registry),
            media_type=CONTENT_TYPE_LATEST,
        )

    return router


def _explain(query: bytes) -> explaining.Explanation:
    names, given = ("mask", "bias", "sq", "sk"), {}
    for name, text in query_pairs(query):
        if name not in names:
            raise unknown_name(name, names)
        if text.strip() not in ("", "null"):
            given[name] = text
    sq, sk = (_length(name, given.get(name)) for name in ("sq", "sk"))
    specs = from_text((name, given[name]) for name in ("mask", "bias") if name in given)
    try:
        return explaining.explain(specs.get("mask"), specs.get("bias"), sq, sk)
    except InvalidRequest as error:
        raise refused(error) from None


def _length(name: str, text: str | None) -> int:
    if text is None or not re.fullmatch(r"[0-9]{1,100}", text.strip()):
        counted = "rows" if name == "sq" else "keys"
        came = "missing" if text is None else shown(text)
        raise invalid(f"{name} is {came}, but must be the number of {counted}, an integer from 0 up")
    return int(text)
