"""What a route declares for /openapi.json beyond what FastAPI infers: errors, and a body read by hand."""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from attnd.errors import STATUS, Code, cache_not_found, ref_not_found
from attnd.parsing import schemas
from attnd.wire import json_reader, safetensors

Json = dict[str, Any]
Responses = dict[int | str, Json]

_MEANINGS: dict[Code, str] = {
    "unreadable_body": "The body is not sound JSON or safetensors.",
    "unauthorized": "The API key is missing or wrong.",
    "not_found": "A region of shared memory is not registered.",
    "cache_not_found": "A cache was deleted, expired or lost. See ids.",
    "ref_not_found": "A tensor is not resident. See ids.",
    "position_mismatch": "positions is not the caches' lengths, nor is this their last append. See lengths.",
    "name_taken": "The tenant has a cache of that name. See id.",
    "too_large": "The request is past a limit, and can never fit.",
    "wrong_replica": "X-Attnd-Replica or a cache's id names another replica.",
    "invalid_request": "The error names the field, what came and what would be right.",
    "overloaded": "The request may fit later. See Retry-After.",
    "engine_fault": "The engine failed while running the request. Do not retry it blindly.",
    "unavailable": "The engine is starting or down, and ran nothing. See Retry-After.",
    "timed_out": "timeout_ms passed.",
    "cache_full": "The pool of caches and resident tensors is full, or a quota. Nothing has changed.",
}
_CACHE, _TENSOR = "attnd-0.3f9c1e7a", "9b74c9897bac770f"
_EXAMPLES: dict[Code, str] = {
    "unreadable_body": "the body is empty, but must be JSON or safetensors that holds the tensors",
    "unauthorized": "the Authorization header is missing: send 'Bearer <key>'",
    "not_found": 'there is no region "tensors"',
    "cache_not_found": cache_not_found([_CACHE]).message,
    "ref_not_found": ref_not_found([_TENSOR]).message,
    "position_mismatch": "positions[0] is 5, but that cache has 7 tokens",
    "name_taken": 'name is "system-prompt", but a cache has that name already: see id',
    "too_large": "the query string has 70000 bytes, but may have 65536: put long lists in the body",
    "wrong_replica": 'X-Attnd-Replica is "attnd-1", but this is attnd-0',
    "invalid_request": '"masc" is not a known name: did you mean mask?',
    "overloaded": "the queue is full: try again shortly",
    "engine_fault": "the server failed on this request: its log has the cause",
    "unavailable": "the engine is starting: try again shortly",
    "timed_out": "timeout_ms is 50, which passed before the answer was ready",
    "cache_full": "the memory of --cache-bytes is full",
}
_EXAMPLE_FIELDS: dict[Code, Json] = {
    "cache_not_found": {"ids": [_CACHE]},
    "ref_not_found": {"ids": [_TENSOR]},
    "position_mismatch": {"lengths": [7]},
    "name_taken": {"id": _CACHE},
}
ENGINE_ERRORS: tuple[Code, ...] = (
    "unreadable_body",
    "too_large",
    "invalid_request",
    "overloaded",
    "engine_fault",
    "unavailable",
)
ATTENTION_ERRORS: tuple[Code, ...] = (
    "cache_not_found",
    "ref_not_found",
    "position_mismatch",
    "timed_out",
    "cache_full",
)

NO_KEY: Json = {"security": []}  # as a route's `openapi_extra`: it is open, even with --api-key
ADMIN_TOO: Json = {"x-admin-key": True}  # likewise: --admin-key may use it
FILE: Json = {
    safetensors.MEDIA_TYPE: {"schema": {"type": "string", "contentMediaType": safetensors.MEDIA_TYPE}}
}
COMPUTED: Responses = {
    200: {
        "description": "In the request's encoding, unless Accept names the other.",
        "headers": {"Server-Timing": {"description": "Milliseconds by stage.", "schema": {"type": "string"}}},
        "content": FILE,
    }
}

_EITHER = (
    "JSON, or a safetensors file with the same tensor names and options in its metadata; it is recognised by "
    "its content. Options in the query string win."
)
_referenced: dict[type[BaseModel], None] = {}  # models that FastAPI does not see, for `build` to define


def errors(*codes: Code) -> Responses:
    return {
        status: {
            "description": " ".join(f"{code}: {_MEANINGS[code]}" for code in codes if STATUS[code] == status),
            "content": _as_json(
                schemas.ErrorAnswer,
                examples={code: {"value": _example(code)} for code in codes if STATUS[code] == status},
            ),
        }
        for status in sorted({STATUS[code] for code in codes})
    }


def request(
    body: type[BaseModel],
    query: type[BaseModel] = schemas.NoOptions,
    file: Json | None = None,
    required: bool = True,
) -> Json:
    """A route's `openapi_extra`: the model of its JSON body, and of the options in its query string."""
    content = (
        {"content": _as_json(body) | file, "description": _EITHER} if file else {"content": _as_json(body)}
    )
    return {
        "requestBody": {"required": required, **content},
        "parameters": query_options(query, query.model_fields),
    }


def parameter(name: str, description: str | None, schema: Json, required: bool = False) -> Json:
    return {"name": name, "in": "query", "description": description, "required": required, "schema": schema}


def query_options(model: type[BaseModel], names: Iterable[str]) -> list[Json]:
    """Options as the query string takes them."""
    properties, parameters = model.model_json_schema()["properties"], []
    for name in names:
        schema = properties[name].get("anyOf", [properties[name]])[0]
        description = model.model_fields[name].description
        if name in ("mask", "bias") or schema["type"] in ("array", "object"):
            description, schema = f"{description} (lists and objects as JSON text)", {"type": "string"}
        parameters.append(parameter(name, description, schema))
    return parameters


def build(app: FastAPI, needs_key: bool) -> Json:
    """FastAPI's document of the routes, with the errors that the middleware can give for any of them."""
    document = app.openapi()
    wanted = [(model, "validation") for model in _referenced]
    _, models = models_json_schema(wanted, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    document["components"]["schemas"] |= models["$defs"]
    if needs_key:
        document["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
    for operations in document["paths"].values():
        for operation in operations.values():
            codes: list[Code] = ["wrong_replica"]
            if operation.pop("security", None) is None and needs_key:
                operation["security"] = [{"apiKey": []}]
                codes.append("unauthorized")
            operation["responses"] |= {str(status): entry for status, entry in errors(*codes).items()}
    return document


def _example(code: Code) -> Json:
    return {"error": _EXAMPLES[code], "code": code, **_EXAMPLE_FIELDS.get(code, {})}


def _as_json(model: type[BaseModel], **more: Json) -> Json:
    _referenced[model] = None
    return {json_reader.MEDIA_TYPE: {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}, **more}}
