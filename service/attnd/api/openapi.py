"""The parts of /openapi.json that FastAPI cannot infer, since no route hands it a body to parse."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from attnd.api import attention
from attnd.api.gateway import OPEN_PATHS
from attnd.api.schemas import AttentionAnswer, AttentionRequest, ErrorAnswer, Options
from attnd.errors import STATUS, Code
from attnd.wire import json_reader, safetensors

Json = dict[str, Any]

SVG = "image/svg+xml"

_MEANINGS: dict[Code, str] = {
    "unreadable_body": "The body is neither JSON nor safetensors.",
    "unauthorized": "The API key is missing or wrong.",
    "too_large": "The request is past a limit, and can never fit.",
    "wrong_replica": "The header X-Attnd-Replica names another replica.",
    "invalid_request": "The error names the field, what came and what would be right.",
    "overloaded": "The request may fit later. See Retry-After.",
    "engine_fault": "The engine failed while running the request. Do not retry it blindly.",
    "unavailable": "The engine is starting or down, and ran nothing. See Retry-After.",
    "timed_out": "timeout_ms passed.",
}
_OPTION_SCHEMAS = Options.model_json_schema()["properties"]
_BINARY = {"schema": {"type": "string", "contentMediaType": safetensors.MEDIA_TYPE}}


def _json(model: type) -> Json:
    return {json_reader.MEDIA_TYPE: {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}


def errors(*codes: Code) -> Json:
    return {
        "responses": {
            str(STATUS[code]): {"description": f"{code}: {_MEANINGS[code]}", "content": _json(ErrorAnswer)}
            for code in codes
        }
    }


def _parameter(name: str, description: str | None, schema: Json, required: bool = False) -> Json:
    return {"name": name, "in": "query", "description": description, "required": required, "schema": schema}


def _option(name: str) -> Json:
    """An option as the query string takes it."""
    first = _OPTION_SCHEMAS[name]["anyOf"][0]
    description = Options.model_fields[name].description
    if name in ("mask", "bias") or first["type"] == "array":
        return _parameter(name, f"{description} (lists and objects as JSON text)", {"type": "string"})
    return _parameter(name, description, first)


EXPLAIN = errors("too_large", "invalid_request")
EXPLAIN["responses"]["200"] = {"content": {SVG: {"schema": {"type": "string"}}}}
EXPLAIN["parameters"] = [
    _option("mask"),
    _option("bias"),
    _parameter("sq", "the number of rows", {"type": "integer", "minimum": 0}, required=True),
    _parameter("sk", "the number of keys", {"type": "integer", "minimum": 0}, required=True),
]

METRICS = {"responses": {"200": {"content": {"text/plain": {"schema": {"type": "string"}}}}}}


def describe(app: FastAPI, needs_key: bool) -> Json:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    _, models = models_json_schema(
        [(model, "validation") for model in (AttentionRequest, AttentionAnswer, ErrorAnswer)],
        ref_template="#/components/schemas/{model}",
    )
    document["components"]["schemas"] |= models["$defs"]
    document["paths"] = {attention.PATH: {"post": _attention()}, **document["paths"]}
    if needs_key:
        document["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"] |= errors("wrong_replica")["responses"]
            if needs_key and path not in OPEN_PATHS:
                operation["security"] = [{"apiKey": []}]
                operation["responses"] |= errors("unauthorized")["responses"]
    return document


def _attention() -> Json:
    answer = {
        "description": "In the request's encoding, unless Accept names the other.",
        "headers": {"Server-Timing": {"description": "Milliseconds by stage.", "schema": {"type": "string"}}},
        "content": {**_json(AttentionAnswer), safetensors.MEDIA_TYPE: _BINARY},
    }
    return {
        "summary": "Attention",
        "operationId": "attention",
        "description": (
            "Computes softmax(scale * q @ k^T + bias) @ v over the keys that the mask shows. The body is "
            "JSON, or a safetensors file with the same tensor names and options in its metadata; it is "
            "recognised by its content. Options in the query string win."
        ),
        "parameters": [_option(name) for name in Options.model_fields],
        "requestBody": {
            "required": True,
            "content": {**_json(AttentionRequest), safetensors.MEDIA_TYPE: _BINARY},
        },
        "responses": {
            "200": answer,
            **errors(*(code for code in _MEANINGS if code != "unauthorized"))["responses"],
        },
    }
