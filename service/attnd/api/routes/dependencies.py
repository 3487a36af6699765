"""The FastAPI dependencies that the routes share: the worker's state, admission, and small JSON bodies."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from attnd.api import cache_ids, openapi
from attnd.api.deadlines import Deadline, offloaded
from attnd.api.http.compression import open_body
from attnd.api.http.connection import Connection, connection_of
from attnd.api.state import AppState
from attnd.errors import ServiceError, too_large
from attnd.ipc.admission import Lease
from attnd.ipc.commands import Command, Delete
from attnd.offload.client import OffloadSession
from attnd.parsing import options
from attnd.parsing.body import INLINE_TEXT_BYTES, PARSE_FACTOR, parse_fields, parse_fields_offloaded
from attnd.parsing.options import M, RouteSchema

MAX_FIELDS_BYTES = 4 << 20  # room for a `keep` of half a million tokens


def engine_router(**keywords: Any) -> APIRouter:
    """For routes that reach the engine. Each function's name is its operation's id."""
    errors = openapi.errors(*openapi.ENGINE_ERRORS)
    return APIRouter(responses=errors, generate_unique_id_function=lambda route: route.name, **keywords)


class AsgiResponse(Response):
    """Leaves the response to an ASGI app, for a route that streams from the arena."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class EngineSession(NamedTuple):
    """An admitted request's use of the engine."""

    state: AppState
    lease: Lease
    connection: Connection

    async def ask(self, command: Command) -> Any:
        """If the client leaves before the command has started, it is dropped; but a delete never is."""
        submission = self.state.engine.ask(self.lease, command)
        if not isinstance(command, Delete):
            self.connection.on_lost = lambda: submission.cancel(ClientDisconnect())
        try:
            return await submission.result
        finally:
            self.connection.on_lost = None

    async def discard(self, cache_id: str) -> None:
        """Deletes a cache whose id no client knows. If that fails, it is gone already or will expire."""
        with contextlib.suppress(ServiceError):
            await self.ask(Delete(cache_id))


async def _state(request: Request) -> AppState:
    state: AppState = request.app.state.attnd
    return state


async def _admit(request: Request) -> AsyncIterator[EngineSession]:
    state = await _state(request)
    lease = state.admit(request.scope)
    try:
        yield EngineSession(state, lease, connection_of(request.scope))
    finally:
        lease.release()


async def _cache_id(id: str, request: Request) -> str:
    cache_ids.require_local((await _state(request)).replica, [id])
    return id


State = Annotated[AppState, Depends(_state)]
CacheId = Annotated[str, Depends(_cache_id)]
Engine = Annotated[EngineSession, Depends(_admit)]  # admits the request, until its response has been sent


async def read_fields(request: Request, engine: EngineSession, schema: RouteSchema[M]) -> M:
    """The route's model, from a JSON body and the query string, which wins.

    FastAPI's own reading has no limit on size, knows no such override, and would parse on the event loop.
    """
    overrides, limit = read_query(request, schema), engine.state.settings.max_body_bytes
    receive, _ = open_body(dict(request.scope["headers"]), request.receive, limit)
    limit, body = min(limit, MAX_FIELDS_BYTES), bytearray()
    async for chunk in Request(request.scope, receive).stream():
        if len(body) + len(chunk) > limit:
            raise too_large(f"the body has over {limit} bytes, which is the most that this route takes")
        if chunk:
            engine.lease.charge(len(chunk))
            body += chunk
    if len(body) <= INLINE_TEXT_BYTES:
        return parse_fields(bytes(body), overrides, schema)

    async def parse(offload: OffloadSession) -> M:
        with engine.lease.charged(PARSE_FACTOR * len(body)):
            return await offload.call(parse_fields_offloaded, bytes(body), overrides, schema)

    deadline = Deadline(engine.connection, 0)
    return await offloaded(engine.state, engine.lease, deadline, len(body), parse)


def read_query(request: Request, schema: RouteSchema[Any]) -> dict[str, Any]:
    return options.from_text(options.query_pairs(request.scope["query_string"]), schema)
