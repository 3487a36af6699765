"""The protocol's plain ASGI routes, as /openapi.json describes them."""

from pydantic import BaseModel

from attnd.api import oip
from attnd.api.oip import schemas
from attnd.api.oip.regions import KINDS
from attnd.api.openapi import OIP_TAG, Json, as_json, operation

MODELS: tuple[type[BaseModel], ...] = (
    schemas.InferRequest,
    schemas.InferAnswer,
    schemas.SystemRegionRequest,
    schemas.CudaRegionRequest,
    schemas.RegionList,
)
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_DONE = {"200": {"description": "It is done."}}


def describe() -> Json:
    paths: Json = {}
    for path, summary in zip(oip.INFER_PATHS, ("Infer", "Infer with a version"), strict=True):
        paths[path] = {
            "post": operation(
                summary,
                "As /v1/attention. Binary tensors follow the JSON, whose length is then in the header "
                "Inference-Header-Content-Length. The body may be gzip or deflate.",
                {"200": {"description": "The outputs.", "content": as_json(schemas.InferAnswer) | _BINARY}},
                (
                    "not_found",
                    "cache_not_found",
                    "ref_not_found",
                    "position_mismatch",
                    "timed_out",
                    "cache_full",
                ),
                as_json(schemas.InferRequest),
            )
        }
    listed = {"200": {"description": "A list, even of one.", "content": as_json(schemas.RegionList)}}
    for kind, model in zip(KINDS, (schemas.SystemRegionRequest, schemas.CudaRegionRequest), strict=True):
        every, one = f"/v2/{kind}sharedmemory", f"/v2/{kind}sharedmemory/region/{{id}}"
        needs = f"Needs --shared-memory {kind} or all."
        register = operation(
            f"Register a {kind} region", needs, _DONE, ("not_found", "cache_full"), as_json(model)
        )
        paths[f"{one}/register"] = {"post": register}
        for path, which in (every, f"all {kind} regions"), (one, f"a {kind} region"):
            lost, waits = "An engine restart loses them.", "Answers once no request uses the memory."
            paths[f"{path}/status"] = {"get": operation(f"Describe {which}", lost, listed, ("not_found",))}
            paths[f"{path}/unregister"] = {
                "post": operation(f"Unregister {which}", waits, _DONE, ("not_found",))
            }
    return {
        path: {method: its | {"tags": [OIP_TAG]} for method, its in each.items()}
        for path, each in paths.items()
    }
