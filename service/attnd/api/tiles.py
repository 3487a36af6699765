"""GET /v1/tiles: what the kernels skip under a mask. The playground draws it."""

import re
from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from attnd.api.options import from_text, query_pairs, unknown_name
from attnd.errors import invalid, shown
from attnd.refusals import refused
from attnd_kernels import InvalidRequest
from attnd_kernels.spec.tiles import DEFAULT_TILE, MAX_TILES, Tiling, tiling

# What each counts, and its default.
_COUNTS = {
    "sq": ("the number of rows", None),
    "sk": ("the number of keys", None),
    "tile_rows": ("the rows of a tile", DEFAULT_TILE),
    "tile_keys": ("the keys of a tile", DEFAULT_TILE),
}


class TilesAnswer(BaseModel):
    tile_rows: int
    tile_keys: int
    skipped: int = Field(description="Tiles that are never read.")
    edge: int = Field(description="Tiles in which each key is tested.")
    interior: int = Field(description="Tiles in which every pair is visible, and none is tested.")
    picture: list[str] = Field(
        description=f"A letter a tile, up to {MAX_TILES} a side: . is skipped, + an edge and # interior."
    )


def create_router() -> APIRouter:
    from attnd.api import openapi  # it imports the gateway, which imports the pages, which import this

    described = openapi.errors("too_large", "invalid_request")
    described["parameters"] = [entry for entry in openapi.EXPLAIN["parameters"] if entry["name"] != "bias"]
    for name, (meaning, default) in _COUNTS.items():
        if default:
            schema = {"type": "integer", "minimum": 1, "default": default}
            described["parameters"].append(
                {"name": name, "in": "query", "description": meaning, "schema": schema}
            )
    router = APIRouter()

    @router.get("/v1/tiles", response_model=TilesAnswer, openapi_extra=described)
    async def tiles(request: Request) -> Response:
        """Shows which tiles the GPU kernels skip under a mask. Tiles of 1 by 1 give the mask itself."""
        return JSONResponse(asdict(_tiling(request.scope["query_string"])))

    return router


def _tiling(query: bytes) -> Tiling:
    given = dict(query_pairs(query))
    for name in given.keys() - {"mask", *_COUNTS}:
        raise unknown_name(name, ("mask", *_COUNTS))
    counts = {name: _count(name, given.get(name, "").strip()) for name in _COUNTS}
    try:
        return tiling(from_text([("mask", given.get("mask", ""))]).get("mask"), **counts)
    except InvalidRequest as error:
        raise refused(error) from None


def _count(name: str, text: str) -> int:
    meaning, default = _COUNTS[name]
    if re.fullmatch(r"[0-9]{1,100}", text):
        return int(text)
    if default and text in ("", "null"):
        return default
    came = shown(text) if text else "missing"
    raise invalid(f"{name} is {came}, but must be {meaning}, an integer from {1 if default else 0} up")
