"""The limit of our stack: a route on the real server that takes a body into the arena and sends it back."""

from collections.abc import Callable
from typing import Any

from starlette.types import Receive, Scope, Send

from attnd.api.body import declared_size, receive_body, send_body
from attnd.api.gateway import Gateway
from attnd.api.service import Service


class Echo:
    """`POST /echo` returns the whole body, and `POST /echo?N` its first N bytes."""

    def __init__(self, service: Service) -> None:
        self._queue, self._limit = service.queue, service.settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size, arena = declared_size(dict(scope["headers"]), self._limit), self._queue.arena
        lease = self._queue.admit()
        try:
            body = await receive_body(receive, arena, lease, size, self._limit, scope)
            answer = arena.view(body)[: int(scope["query_string"] or body.size)]
            headers = [(b"content-length", b"%d" % len(answer))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send_body(send, answer)
        finally:
            lease.release()


def with_echo(create_app: Callable[..., Gateway]) -> Callable[..., Gateway]:
    def create(service: Service, *others: Any) -> Gateway:
        gateway = create_app(service, *others)
        gateway._direct = {**gateway._direct, "/echo": {"POST": Echo(service)}}
        gateway._plain_paths |= {"/echo"}
        return gateway

    return create
