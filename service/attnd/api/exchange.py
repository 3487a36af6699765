"""What the routes that command the engine have in common: admission, small JSON bodies and answers."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from attnd.api import cache_ids, options
from attnd.api.body import declared_size
from attnd.api.connection import connection_of
from attnd.api.contents import QUICK_TEXT_BYTES
from attnd.api.options import M, Vocabulary
from attnd.api.service import Service
from attnd.engine.arena import Arena
from attnd.engine.commands import Command, Delete
from attnd.engine.queue import Lease
from attnd.errors import ServiceError, too_large, unreadable
from attnd.wire import json_reader, safetensors

MAX_FIELDS_BYTES = 4 << 20  # room for a `keep` of half a million tokens


@dataclass(frozen=True, slots=True)
class Exchange:
    """An admitted request."""

    service: Service
    lease: Lease
    scope: Scope
    receive: Receive
    send: Send

    @property
    def path_id(self) -> str:
        return str(self.scope["path_params"]["id"])

    def cache_id(self) -> str:
        cache_ids.require_local(self.service.replica, [self.path_id])
        return self.path_id

    def require_caller(self) -> None:
        if connection_of(self.scope).lost:
            raise ClientDisconnect

    async def ask(self, command: Command) -> Any:
        return await self.service.engine.ask(self.lease, command).result

    async def discard(self, cache_id: str) -> None:
        """Deletes a cache whose id no caller knows. If that fails, it is gone already or will expire."""
        with contextlib.suppress(ServiceError):
            await self.ask(Delete(cache_id))

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body, in pieces that are never empty."""
        more = True
        while more:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            more = message.get("more_body", False)
            if chunk := message.get("body"):
                yield chunk

    def query(self, vocabulary: Vocabulary[Any]) -> dict[str, Any]:
        return options.from_text(options.query_pairs(self.scope["query_string"]), vocabulary)

    async def fields(self, vocabulary: Vocabulary[M]) -> M:
        """From a JSON body and the query string, which wins."""
        overrides, limit = self.query(vocabulary), self.service.settings.max_body_bytes
        declared_size(dict(self.scope["headers"]), limit)
        limit, body = min(limit, MAX_FIELDS_BYTES), bytearray()
        async for chunk in self.chunks():
            if len(body) + len(chunk) > limit:
                raise too_large(f"the body has over {limit} bytes, which is the most that this route takes")
            self.lease.charge(len(chunk))
            body += chunk
        if len(body) <= QUICK_TEXT_BYTES:
            return read_fields(bytes(body), overrides, vocabulary)
        async with self.service.codecs.acquire() as codec:
            return await codec.call(_read_fields_slowly, bytes(body), overrides, vocabulary)

    async def answer(self, status: int, content: object = None) -> None:
        if content is None:
            response = Response(status_code=status)
        else:
            response = Response(orjson.dumps(content), status, media_type=json_reader.MEDIA_TYPE)
        await response(self.scope, self.receive, self.send)


def endpoint(
    service: Service, handle: Callable[[Exchange], Awaitable[None]], streams: bool = False
) -> ASGIApp:
    """A route that `streams` holds one piece at a time, and is never refused for the queue's bytes."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        lease = service.admit(scope, bounded=not streams)
        try:
            await handle(Exchange(service, lease, scope, receive, send))
        finally:
            lease.release()

    return app


def read_fields(body: bytes, overrides: dict[str, Any], vocabulary: Vocabulary[M]) -> M:
    if safetensors.recognises(body):
        raise unreadable(f"the body is safetensors, but this route takes JSON: send {vocabulary.example}")
    if not body.strip():
        if vocabulary.option_names and not overrides:
            raise unreadable(f"the body is empty, but must be JSON: send {vocabulary.example}")
        body = b"{}"
    document = json_reader.read(
        body, (), (), lambda name: options.check_name(name, vocabulary), vocabulary.example
    )
    return options.validate(document.options | overrides, vocabulary)


def _read_fields_slowly(arena: Arena, body: bytes, overrides: dict[str, Any], vocabulary: Vocabulary[M]) -> M:
    return read_fields(body, overrides, vocabulary)
