"""The parts of /openapi.json that FastAPI cannot infer, since no route hands it a body to parse."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from attnd.api import attention, merge, schemas
from attnd.api.gateway import OPEN_PATHS
from attnd.errors import STATUS, Code
from attnd.wire import json_reader, safetensors

Json = dict[str, Any]

SVG = "image/svg+xml"
OIP_TAG = "Open Inference Protocol"

_MEANINGS: dict[Code, str] = {
    "unreadable_body": "The body is not sound JSON or safetensors.",
    "unauthorized": "The API key is missing or wrong.",
    "not_found": "A region of shared memory is not registered.",
    "cache_not_found": "A cache was deleted, expired or lost. See ids.",
    "ref_not_found": "A tensor is not resident. See ids.",
    "position_mismatch": "positions is not the caches' lengths, nor is this their last append. See lengths.",
    "too_large": "The request is past a limit, and can never fit.",
    "wrong_replica": "X-Attnd-Replica or a cache's id names another replica.",
    "invalid_request": "The error names the field, what came and what would be right.",
    "overloaded": "The request may fit later. See Retry-After.",
    "engine_fault": "The engine failed while running the request. Do not retry it blindly.",
    "unavailable": "The engine is starting or down, and ran nothing. See Retry-After.",
    "timed_out": "timeout_ms passed.",
    "cache_full": "The memory for caches and resident tensors is full. Nothing has changed.",
}
_COMMON_ERRORS: tuple[Code, ...] = (
    "unreadable_body",
    "too_large",
    "invalid_request",
    "overloaded",
    "engine_fault",
    "unavailable",
)
_MODELS: tuple[type[BaseModel], ...] = (
    schemas.AttentionRequest,
    schemas.AttentionAnswer,
    schemas.MergeRequest,
    schemas.MergeAnswer,
    schemas.UploadRequest,
    schemas.UploadAnswer,
    schemas.CacheRequest,
    schemas.TruncateRequest,
    schemas.CacheAnswer,
    schemas.ErrorAnswer,
)
_FILE = {safetensors.MEDIA_TYPE: {"schema": {"type": "string", "contentMediaType": safetensors.MEDIA_TYPE}}}
_GONE = {"204": {"description": "It is gone."}}
_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}


def as_json(model: type) -> Json:
    return {json_reader.MEDIA_TYPE: {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}


def errors(*codes: Code) -> Json:
    responses = {}
    for status in sorted({STATUS[code] for code in codes}):
        meanings = (f"{code}: {_MEANINGS[code]}" for code in codes if STATUS[code] == status)
        responses[str(status)] = {"description": " ".join(meanings), "content": as_json(schemas.ErrorAnswer)}
    return {"responses": responses}


def _parameter(name: str, description: str | None, schema: Json, required: bool = False) -> Json:
    return {"name": name, "in": "query", "description": description, "required": required, "schema": schema}


def _options(model: type[BaseModel], *names: str) -> list[Json]:
    """Options as the query string takes them."""
    properties, parameters = model.model_json_schema()["properties"], []
    for name in names:
        schema = properties[name].get("anyOf", [properties[name]])[0]
        description = model.model_fields[name].description
        if name in ("mask", "bias") or schema["type"] in ("array", "object"):
            description, schema = f"{description} (lists and objects as JSON text)", {"type": "string"}
        parameters.append(_parameter(name, description, schema))
    return parameters


EXPLAIN = errors("too_large", "invalid_request")
EXPLAIN["responses"]["200"] = {"content": {SVG: {"schema": {"type": "string"}}}}
EXPLAIN["parameters"] = [
    *_options(schemas.Options, "mask", "bias"),
    _parameter("sq", "the number of rows", {"type": "integer", "minimum": 0}, required=True),
    _parameter("sk", "the number of keys", {"type": "integer", "minimum": 0}, required=True),
]

METRICS = {"responses": {"200": {"content": {"text/plain": {"schema": {"type": "string"}}}}}}


def describe(
    app: FastAPI, needs_key: bool, more_paths: Json | None = None, more_models: Sequence[type[BaseModel]] = ()
) -> Json:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    _, models = models_json_schema(
        [(model, "validation") for model in (*_MODELS, *more_models)],
        ref_template="#/components/schemas/{model}",
    )
    document["components"]["schemas"] |= models["$defs"]
    document["paths"] = _direct_paths() | document["paths"] | (more_paths or {})
    if needs_key:
        document["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for entry in operations.values():
            if "{id}" in path:
                entry["parameters"].insert(0, _ID)
            entry["responses"] |= errors("wrong_replica")["responses"]
            if needs_key and path not in OPEN_PATHS:
                entry["security"] = [{"apiKey": []}]
                entry["responses"] |= errors("unauthorized")["responses"]
    return document


def _direct_paths() -> Json:
    either = (
        "The body is JSON, or a safetensors file with the same tensor names and options in its metadata; "
        "it is recognised by its content. Options in the query string win."
    )
    cache = as_json(schemas.CacheAnswer)
    return {
        attention.PATH: {
            "post": operation(
                "Attention",
                "Computes softmax(scale * q @ k^T + bias) @ v over the keys that the mask shows. With "
                f"caches, k and v are appended first, and q attends to each whole cache. {either}",
                {"200": _computed(schemas.AttentionAnswer)},
                ("cache_not_found", "ref_not_found", "position_mismatch", "timed_out", "cache_full"),
                as_json(schemas.AttentionRequest) | _FILE,
                schemas.Options,
            )
        },
        merge.PATH: {
            "post": operation(
                "Merge",
                f"Joins attention computed over disjoint sets of keys. {either}",
                {"200": _computed(schemas.MergeAnswer)},
                ("ref_not_found", "timed_out"),
                as_json(schemas.MergeRequest) | _FILE,
                schemas.MergeOptions,
            )
        },
        "/v1/tensors": {
            "post": operation(
                "Upload tensors",
                f"Keeps tensors on the device, for the option refs. {either}",
                {"200": {"description": "All are resident.", "content": as_json(schemas.UploadAnswer)}},
                ("cache_full",),
                as_json(schemas.UploadRequest) | _FILE,
                schemas.UploadOptions,
            )
        },
        "/v1/tensors/{id}": {
            "delete": operation("Delete tensor", "Drops a resident tensor.", _GONE, ("ref_not_found",))
        },
        "/v1/caches": {
            "post": operation(
                "Create cache",
                "Makes an empty cache for one sequence's keys and values in every layer.",
                {"201": {"description": "The new cache.", "content": cache}},
                ("cache_full",),
                as_json(schemas.CacheRequest),
                schemas.CacheRequest,
            )
        },
        "/v1/caches/{id}": {
            "get": operation(
                "Describe cache",
                "Like every use of a cache, this restarts its idle time.",
                {"200": {"description": "The cache.", "content": cache}},
                ("cache_not_found",),
            ),
            "delete": operation(
                "Delete cache", "Frees the pages that no fork shares.", _GONE, ("cache_not_found",)
            ),
        },
        "/v1/caches/{id}/fork": {
            "post": operation(
                "Fork cache",
                "Makes a cache that shares this one's pages until either writes.",
                {"201": {"description": "The new cache.", "content": cache}},
                ("cache_not_found", "cache_full"),
            )
        },
        "/v1/caches/{id}/truncate": {
            "post": operation(
                "Truncate cache",
                "Cuts every layer to at most length tokens; then those at keep follow.",
                {"200": {"description": "The cache as it now is.", "content": cache}},
                ("cache_not_found", "cache_full"),
                as_json(schemas.TruncateRequest),
                schemas.TruncateRequest,
            )
        },
        "/v1/caches/{id}/export": {
            "get": operation(
                "Export cache",
                "Streams a snapshot. A failure midway closes the connection short of Content-Length.",
                {"200": {"description": "A safetensors file of the format attnd-cache.", "content": _FILE}},
                ("cache_not_found",),
            )
        },
        "/v1/caches/import": {
            "post": operation(
                "Import cache",
                "Makes a cache of any replica's or device's export. Only --cache-bytes limits it.",
                {"201": {"description": "The new cache.", "content": cache}},
                ("cache_full",),
                _FILE,
            )
        },
    }


def operation(
    summary: str,
    description: str,
    answers: Json,
    codes: tuple[Code, ...],
    body: Json | None = None,
    options: type[BaseModel] = schemas.NoOptions,
) -> Json:
    """`codes` are the errors beyond those of every route that reaches the engine."""
    entry = {
        "summary": summary,
        "operationId": summary.lower().replace(" ", "_"),
        "description": description,
        "parameters": _options(options, *options.model_fields),
        "responses": answers | errors(*_COMMON_ERRORS, *codes)["responses"],
    }
    return entry | ({"requestBody": {"required": True, "content": body}} if body else {})


def _computed(model: type) -> Json:
    return {
        "description": "In the request's encoding, unless Accept names the other.",
        "headers": {"Server-Timing": {"description": "Milliseconds by stage.", "schema": {"type": "string"}}},
        "content": as_json(model) | _FILE,
    }
