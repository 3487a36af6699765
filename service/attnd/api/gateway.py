"""What every request passes through: its id, the API key, the error format and the metrics."""

import hmac
import itertools
import json
import logging
import re
import secrets
from collections.abc import Collection, Mapping
from time import perf_counter

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from attnd import logs
from attnd.api import oip, pages
from attnd.api.connection import connection_of
from attnd.api.journal import Journal
from attnd.api.linger import lingering
from attnd.api.service import Service
from attnd.engine.board import DRAINING
from attnd.errors import STATUS, ServiceError, invalid, shown, too_large

log = logging.getLogger(__name__)

OPEN_PATHS = frozenset(
    {"/health/live", "/health/ready", "/metrics", "/openapi.json", *oip.HEALTH_PATHS, *pages.PATHS}
)
CALLER_LEFT = 499  # only ever a metric's label, as in nginx
MAX_QUERY_BYTES = 64 << 10

_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_WITH_ID = re.compile(r"(/v1/caches|/v1/tensors|/v2/[a-z]+/region)/([^/]+)(/[a-z]+|)")
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


class Gateway:
    """`direct` holds the routes that are plain ASGI and skip FastAPI's layers, by template and method."""

    def __init__(
        self,
        service: Service,
        app: ASGIApp,
        paths: Collection[str],
        direct: Mapping[str, Mapping[str, ASGIApp]],
    ) -> None:
        self._app, self._paths, self._direct, self._metrics = app, frozenset(paths), direct, service.metrics
        self._plain_paths = frozenset(path for path in paths if "{" not in path)
        self._server, self._journal = service.queue.board.server, Journal()
        self._replica = service.replica.encode()
        self._key = service.settings.api_key.encode() if service.settings.api_key else None
        self._id_prefix, self._id_numbers = secrets.token_hex(8).encode(), itertools.count()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = perf_counter()
        path, headers = scope["path"], dict(scope["headers"])
        request_id = self._id_for(headers)
        route = self._match(scope)
        status = code = None
        connection = connection_of(scope)
        logs.request_id.set(request_id)
        asks_to_close = headers.get(b"connection", b"").lower() == b"close" or scope["http_version"] == "1.0"
        if asks_to_close or self._server[DRAINING]:
            receive, send = lingering(receive, send)

        async def send_stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                stamps = (b"x-request-id", request_id), (b"x-attnd-replica", self._replica)
                message["headers"] = [*message["headers"], *stamps]
                if self._server[DRAINING]:
                    message["headers"].append((b"connection", b"close"))
            else:
                connection.written += len(message.get("body", b""))
            await send(message)

        try:
            self._check_access(path, headers)
            if (size := len(scope["query_string"])) > MAX_QUERY_BYTES:
                raise too_large(
                    f"the query string has {size} bytes, but may have {MAX_QUERY_BYTES}: "
                    "put long lists in the body"
                )
            app = self._app
            if methods := self._direct.get(route):
                app = methods.get(scope["method"]) or wrong_method(scope, ", ".join(methods))
            await app(scope, receive, send_stamped)
        except ServiceError as error:
            code = error.code
            if status is None:
                await error_response(error)(scope, receive, send_stamped)
            else:  # uvicorn closes the connection of an unfinished answer, so it cannot pass for whole
                status = STATUS[error.code]
        except ClientDisconnect:
            status = None
        except Exception:
            log.exception("the request failed")
            if status is None:
                await error_response(internal_error())(scope, receive, send_stamped)
        finally:
            status, seconds = CALLER_LEFT if connection.lost or not status else status, perf_counter() - began
            if not connection.refused:
                self._metrics.count_request(route, status, seconds)
                if self._journal.wants_all or (status >= 400 and route not in OPEN_PATHS):
                    self._journal.note(route, status, code, seconds)

    def refuse_unparsed(self, error: ServiceError, scope: Scope | None = None) -> Response:
        """The answer to bytes that never became a whole request. It has a `scope` if its headers came."""
        response, route = error_response(error), "unmatched"
        request_id = self._id_for(dict(scope["headers"]) if scope else {})
        if scope:
            route = self._match(scope)
            connection_of(scope).refused = True
        response.raw_headers += [(b"x-request-id", request_id), (b"x-attnd-replica", self._replica)]
        self._metrics.count_request(route, response.status_code, 0)
        token = logs.request_id.set(request_id)
        self._journal.note(route, response.status_code, error.code, 0)
        logs.request_id.reset(token)
        return response

    def _match(self, scope: Scope) -> str:
        """The template of the path. If that holds an id, it goes to the scope."""
        if (path := scope["path"]) in self._plain_paths:
            return str(path)
        found = _WITH_ID.fullmatch(path)
        if not found or (route := f"{found[1]}/{{id}}{found[3]}") not in self._paths:
            return "unmatched"
        scope["path_params"] = {"id": found[2]}
        return route

    def _id_for(self, headers: Mapping[bytes, bytes]) -> bytes:
        if (given := headers.get(b"x-request-id")) and _USABLE_ID.fullmatch(given):
            return given
        return b"%b-%x" % (self._id_prefix, next(self._id_numbers))

    def _check_access(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        if self._key is not None and path not in OPEN_PATHS:
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if not (hmac.compare_digest(key.strip(), self._key) and scheme.lower() == b"bearer"):
                found = "does not hold this server's key" if scheme else "is missing"
                raise ServiceError("unauthorized", f"the Authorization header {found}: send 'Bearer <key>'")
        if (pinned := headers.get(b"x-attnd-replica")) and pinned != self._replica:
            raise ServiceError(
                "wrong_replica",
                f"X-Attnd-Replica is {shown(pinned.decode('latin-1'))}, but this is {self._replica.decode()}",
            )


def error_response(error: ServiceError) -> Response:
    status = STATUS[error.code]
    # Not orjson, which refuses the half characters that a caller's id may hold.
    body = json.dumps({"error": error.message, "code": error.code, **error.fields}, separators=(",", ":"))
    return Response(body, status, _ERROR_HEADERS.get(status), "application/json")


def wrong_method(scope: Scope, allowed: str) -> Response:
    message = f"the method is {scope['method']}, but {shown(scope['path'])} takes {allowed}"
    response = error_response(invalid(message))
    response.status_code, response.headers["allow"] = 405, allowed
    return response


def internal_error() -> ServiceError:
    return ServiceError("engine_fault", "the server failed on this request: its log has the cause")
