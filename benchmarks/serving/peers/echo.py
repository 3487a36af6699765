"""The limit of our stack: a route on the real server that takes a body into the arena and sends it back."""

from collections.abc import Callable
from typing import Any

from starlette.types import Receive, Scope, Send

from attnd.api.http.body import content_length, receive_body, send_body
from attnd.api.middleware import RequestMiddleware, Route
from attnd.api.state import AppState


class Echo:
    """`POST /echo` returns the whole body, and `POST /echo?N` its first N bytes."""

    def __init__(self, service: AppState) -> None:
        self._admission, self._limit = service.admission, service.settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size, arena = content_length(dict(scope["headers"]), self._limit), self._admission.arena
        lease = self._admission.admit()
        try:
            body = await receive_body(receive, arena, lease, size, self._limit, scope)
            answer = arena.view(body)[: int(scope["query_string"] or body.size)]
            headers = [(b"content-length", b"%d" % len(answer))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send_body(send, answer)
        finally:
            lease.release()


def with_echo(create_app: Callable[..., RequestMiddleware]) -> Callable[..., RequestMiddleware]:
    def create(service: AppState, *others: Any) -> RequestMiddleware:
        middleware = create_app(service, *others)
        middleware.routes.exact["/echo"] = Route("/echo", ["POST"], True, Echo(service), set())
        return middleware

    return create
