"""Lets pages on the origins of --cors-origins call the server."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from attnd.api.middleware import RequestMiddleware, RouteTable
from attnd.api.state import AppState
from attnd.wire.oip import HEADER_LENGTH

_EXPOSED = "Allow", "Retry-After", "Server-Timing", "X-Attnd-Replica", "X-Request-Id", HEADER_LENGTH


class CorsRequestMiddleware(RequestMiddleware):
    """CORS goes outermost: a preflight carries no API key, and a page must be able to read errors too."""

    def __init__(self, state: AppState, app: ASGIApp, routes: RouteTable) -> None:
        super().__init__(state, app, routes)
        self._cors = CORSMiddleware(
            super().__call__,
            allow_origins=state.settings.cors_origins,
            allow_methods=("GET", "HEAD", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=_EXPOSED,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._cors(scope, receive, send)
