"""GET /v1/explain and /v1/tiles: what a mask shows, and what the kernels skip under it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from attnd.api import openapi
from attnd.api.http import negotiation
from attnd.api.openapi import Json
from attnd.errors import invalid, shown
from attnd.parsing import schemas
from attnd.parsing.options import from_text, query_pairs, unknown_name
from attnd.refusals import to_service_error
from attnd.wire import json_reader
from attnd_kernels import InvalidRequest
from attnd_kernels.spec import explain as explaining
from attnd_kernels.spec.tiles import DEFAULT_TILE, MAX_TILES, tiling

T = TypeVar("T")

SVG = "image/svg+xml"

router = APIRouter(tags=["Masks"], responses=openapi.errors("too_large", "invalid_request"))

# The integer parameters: what each counts, and its default.
_COUNTS = {
    "sq": ("the number of rows", None),
    "sk": ("the number of keys", None),
    "tile_rows": ("the rows of a tile", DEFAULT_TILE),
    "tile_keys": ("the keys of a tile", DEFAULT_TILE),
    "picture_size": ("the most letters on a side of the picture, which is then scaled down to fit", None),
}
_REQUIRED = "sq", "sk"


class TilesAnswer(BaseModel):
    tile_rows: int
    tile_keys: int
    skipped: int = Field(description="Tiles that are never read.")
    edge: int = Field(description="Tiles in which each key is tested.")
    interior: int = Field(description="Tiles in which every pair is visible, and none is tested.")
    picture: list[str] = Field(
        description=f"A letter a tile, up to {MAX_TILES} a side: . is skipped, + an edge and # interior."
    )


_EXPLAIN, _TILES = ("mask", "bias", "sq", "sk"), ("mask", *_COUNTS)


def _least(name: str) -> int:
    return 0 if name in _REQUIRED else 1


def _described(names: Sequence[str]) -> Json:
    parameters = openapi.query_options(schemas.Options, [name for name in names if name not in _COUNTS])
    for name in filter(_COUNTS.__contains__, names):
        meaning, default = _COUNTS[name]
        schema = {"type": "integer", "minimum": _least(name)} | ({"default": default} if default else {})
        parameters.append(openapi.parameter(name, meaning, schema, required=name in _REQUIRED))
    return {"parameters": parameters}


@router.get(
    "/v1/explain",
    response_model=schemas.ExplainAnswer,
    responses={200: {"content": {SVG: {"schema": {"type": "string"}}}}},
    openapi_extra=_described(_EXPLAIN),
)
async def explain(request: Request) -> Response:
    """Checks a mask and a bias with no tensors, and shows what the mask leaves visible."""
    explanation = _explain(request.scope["query_string"])
    if (
        negotiation.choose(request.headers.get("accept", "").encode("latin-1"), json_reader.MEDIA_TYPE, SVG)
        == SVG
    ):
        return Response(explaining.svg(explanation), media_type=SVG, headers={"vary": "Accept"})
    return JSONResponse(asdict(explanation), headers={"vary": "Accept"})


@router.get("/v1/tiles", response_model=TilesAnswer, openapi_extra=_described(_TILES))
async def tiles(request: Request) -> Response:
    """Shows which tiles the GPU kernels skip under a mask. Tiles of 1 by 1 give the mask itself."""
    return JSONResponse(asdict(_call(tiling, _TILES, request.scope["query_string"])))


def _explain(query: bytes) -> explaining.Explanation:
    return _call(explaining.explain, _EXPLAIN, query)


def _call(function: Callable[..., T], names: Sequence[str], query: bytes) -> T:
    """Calls it with those parameters of the query string, in that order."""
    given = {name: text.strip() for name, text in query_pairs(query)}
    for name in given:
        if name not in names:
            raise unknown_name(name, names)
    counts = {name: _count(name, given.get(name, "")) for name in names if name in _COUNTS}
    values = from_text(pair for pair in given.items() if pair[0] not in _COUNTS) | counts
    try:
        return function(*map(values.get, names))
    except InvalidRequest as error:
        raise to_service_error(error) from None


def _count(name: str, text: str) -> int | None:
    (meaning, default), is_missing = _COUNTS[name], text in ("", "null")
    if re.fullmatch(r"[0-9]{1,100}", text):
        return int(text)
    if is_missing and name not in _REQUIRED:
        return default
    came = "missing" if is_missing else shown(text)
    raise invalid(f"{name} is {came}, but must be {meaning}, an integer from {_least(name)} up")
