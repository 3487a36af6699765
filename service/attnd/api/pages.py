"""The pages for a browser."""

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html

from attnd.api.service import Service

PATHS = ("/docs",)  # which need no API key


def create_router(service: Service) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url="/openapi.json", title="attnd")

    return router
