"""The playground, /docs and /openapi.json. Neither page loads anything from another host."""

import hashlib
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from attnd.api import openapi
from attnd.errors import ServiceError

_SCRIPTS = "app controls counts docs errors heatmap pictures request server snippets specs words"
_OURS = ("icon.svg", "style.css", *(f"{name}.js" for name in _SCRIPTS.split()))
_SWAGGER_UI = ("swagger-ui-bundle.js", "swagger-ui.css")

# The package and the file behind each path.
FILES = {
    "/": ("attnd", "playground/index.html"),
    "/docs": ("attnd", "playground/docs.html"),
    **{f"/static/{name}": ("attnd", f"playground/{name}") for name in _OURS},
    **{f"/static/{name}": ("fastapi_offline", f"static/{name}") for name in _SWAGGER_UI},
}

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "cache-control": "no-cache",  # so that an upgrade never mixes old files with new
    # Swagger UI has inline styles and icons, and offers a binary answer as a blob.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; base-uri 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
}


def _serving(package: str, name: str) -> Callable[[Request], Awaitable[Response]]:
    async def serve(request: Request) -> Response:
        content, tag = _read(package, name)
        headers = _HEADERS | {"etag": tag}
        if tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[PurePath(name).suffix])

    return serve


@cache
def _read(package: str, name: str) -> tuple[bytes, str]:
    """A file and its ETag. Read on first use, since most workers are never asked for one."""
    try:
        content = files(package).joinpath(name).read_bytes()
    except ModuleNotFoundError:
        raise ServiceError("not_found", f"/docs needs the package {package}: install it") from None
    return content, f'"{hashlib.sha256(content).hexdigest()[:16]}"'


router = APIRouter(include_in_schema=False)

for _path, _file in FILES.items():
    router.add_api_route(_path, _serving(*_file), openapi_extra=openapi.NO_KEY)


@router.get("/openapi.json", openapi_extra=openapi.NO_KEY)
async def document(request: Request) -> Response:
    return JSONResponse(request.app.openapi())
