"""What every request passes through: its id, the API key, the error format, the metrics and the log."""

import itertools
import json
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from time import monotonic, perf_counter
from typing import NamedTuple

from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from attnd import logs
from attnd.api import openapi
from attnd.api.http.connection import connection_of
from attnd.api.http.slow_clients import lingering
from attnd.api.state import AppState
from attnd.errors import STATUS, ServiceError, invalid, shown, too_large
from attnd.ipc.shared_state import DRAINING
from attnd.logs import NonBlockingHandler
from attnd.tenants import ADMIN, DEFAULT_TENANT, Tenant

log, access_log = logging.getLogger(__name__), logging.getLogger("attnd.requests")

CLIENT_LEFT = 499  # only ever a metric's label, as in nginx
MAX_QUERY_BYTES = 64 << 10
LINES_A_SECOND = 20  # in the access log, for each worker: a flood of errors must not fill a disk

_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


class Route(NamedTuple):
    pattern: str  # its label in the metrics and the log
    methods: list[str]
    needs_key: bool
    short_circuit: ASGIApp | None
    admin_methods: set[str]  # which --admin-key may use


_UNMATCHED = Route("unmatched", [], True, None, set())


class RouteTable:
    """What the middleware must know of a path before FastAPI has routed it, taken from FastAPI's routes."""

    def __init__(self, routes: Sequence[APIRoute], short_circuits: Mapping[str, ASGIApp]) -> None:
        found: dict[str, Route] = {}
        for route in routes:
            needs_key = route.openapi_extra != openapi.NO_KEY
            entry = Route(route.path, [], needs_key, short_circuits.get(route.path), set())
            methods = set(route.methods or ())
            if "GET" in methods and "{" not in route.path:  # not a cache's, whose export is costly to make
                methods.add("HEAD")
            found.setdefault(route.path, entry).methods.extend(sorted(methods))
            if openapi.ADMIN_TOO.keys() <= (route.openapi_extra or {}).keys():
                found[route.path].admin_methods.update(methods)
        self.exact = {path: route for path, route in found.items() if "{" not in path}
        self._patterns = [(route.path_regex, found[route.path]) for route in routes if "{" in route.path]

    def find(self, path: str) -> Route:
        if path in self.exact:
            return self.exact[path]
        return next((route for regex, route in self._patterns if regex.match(path)), _UNMATCHED)


class AccessLog:
    """Logs errors at `info`, and every request at `debug`. A line holds nothing that a client sent."""

    def __init__(self) -> None:
        access_log.handlers, access_log.propagate = [NonBlockingHandler()], False
        self.wants_all = access_log.isEnabledFor(logging.DEBUG)
        self._second = self._lines = self._skipped = 0

    def write(
        self, route: str, status: int, code: str | None, seconds: float, tenant: str | None = None
    ) -> None:
        if self._second != int(monotonic()):
            self._second, self._lines = int(monotonic()), 0
        if self._lines >= LINES_A_SECOND and not self.wants_all:
            self._skipped += 1
            return
        fields = {"route": route, "status": status, "code": code, "seconds": round(seconds, 6)}
        if tenant:
            fields["tenant"] = tenant
        if self._skipped:
            fields["skipped"], self._skipped = self._skipped, 0
        self._lines += 1
        level = logging.DEBUG if status < 400 else logging.ERROR if status == 500 else logging.INFO
        access_log.log(level, "request", extra={"fields": fields})


class RequestMiddleware:
    def __init__(self, state: AppState, app: ASGIApp, routes: RouteTable) -> None:
        self._app, self.routes, self._metrics = app, routes, state.metrics
        self._server, self._access_log = state.admission.shared.server, AccessLog()
        self._replica = state.replica.encode()
        self._state = state
        self._id_prefix, self._id_numbers = secrets.token_hex(8).encode(), itertools.count()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, headers, connection = perf_counter(), dict(scope["headers"]), connection_of(scope)
        request_id, route = self._id_for(headers), self.routes.find(scope["path"])
        status = code = tenant = None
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
            if route.needs_key:
                connection.tenant = self._authenticate(route, scope["method"], headers)
                tenant = connection.tenant.name
            self._check_replica(headers)
            if (size := len(scope["query_string"])) > MAX_QUERY_BYTES:
                raise too_large(
                    f"the query string has {size} bytes, but may have {MAX_QUERY_BYTES}: "
                    "put long lists in the body"
                )
            app = route.short_circuit or self._app
            if route.methods and scope["method"] not in route.methods:
                app = wrong_method(scope, ", ".join(route.methods))
            elif scope["method"] == "HEAD":  # in a copy: the server reads its own, and leaves the body out
                scope = {**scope, "method": "GET"}
            await app(scope, receive, send_stamped)
        except ServiceError as error:
            code = error.code
            if status is None:
                await error_response(error)(scope, receive, send_stamped)
            else:  # uvicorn closes the connection of an unfinished response, so it cannot pass for whole
                status = STATUS[error.code]
        except ClientDisconnect:
            status = None
        except Exception:
            log.exception("the request failed")
            if status is None:
                cause = "the server failed on this request: its log has the cause"
                await error_response(ServiceError("engine_fault", cause))(scope, receive, send_stamped)
        finally:
            status, seconds = CLIENT_LEFT if connection.lost or not status else status, perf_counter() - began
            if not connection.refused:
                self._metrics.count_request(route.pattern, status, seconds, tenant)
                if self._access_log.wants_all or (status >= 400 and route.needs_key):
                    self._access_log.write(route.pattern, status, code, seconds, tenant)

    def refuse_unparsed(self, error: ServiceError, scope: Scope | None = None) -> Response:
        """The response to bytes that never became a whole request. There is a `scope` if its headers came."""
        response, route = error_response(error), _UNMATCHED
        request_id = self._id_for(dict(scope["headers"]) if scope else {})
        if scope:
            route = self.routes.find(scope["path"])
            connection_of(scope).refused = True
        response.raw_headers += [(b"x-request-id", request_id), (b"x-attnd-replica", self._replica)]
        self._metrics.count_request(route.pattern, response.status_code, 0)
        token = logs.request_id.set(request_id)
        self._access_log.write(route.pattern, response.status_code, error.code, 0)
        logs.request_id.reset(token)
        return response

    def _id_for(self, headers: Mapping[bytes, bytes]) -> bytes:
        if (given := headers.get(b"x-request-id")) and _USABLE_ID.fullmatch(given):
            return given
        return b"%b-%x" % (self._id_prefix, next(self._id_numbers))

    def _authenticate(self, route: Route, method: str, headers: Mapping[bytes, bytes]) -> Tenant:
        tenants, tenant = self._state.tenants, None
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if key and scheme.lower() == b"bearer":
            tenant = tenants.find(key.strip())
        # An open server with --admin-key refuses a wrong key too, or a mistyped one would list nothing.
        if tenant is None and (tenants.needs_key or (key and tenants.by_digest)):
            found = "does not hold this server's key" if scheme else "is missing"
            raise ServiceError("unauthorized", f"the Authorization header {found}: send 'Bearer <key>'")
        if tenant and tenant.id == ADMIN and method not in route.admin_methods:
            cause = "the Authorization header holds the admin key, which only lists and deletes caches"
            raise ServiceError("unauthorized", f"{cause}: send a tenant's key")
        return tenant or DEFAULT_TENANT

    def _check_replica(self, headers: Mapping[bytes, bytes]) -> None:
        if (pinned := headers.get(b"x-attnd-replica")) and pinned != self._replica:
            raise ServiceError(
                "wrong_replica",
                f"X-Attnd-Replica is {shown(pinned.decode('latin-1'))}, but this is {self._replica.decode()}",
            )


def error_response(error: ServiceError) -> Response:
    status = STATUS[error.code]
    # Not orjson, which refuses the half characters that a client's id may hold.
    body = json.dumps({"error": error.message, "code": error.code, **error.fields}, separators=(",", ":"))
    return Response(body, status, _ERROR_HEADERS.get(status), "application/json")


def wrong_method(scope: Scope, allowed: str) -> Response:
    message = f"the method is {scope['method']}, but {shown(scope['path'])} takes {allowed}"
    response = error_response(invalid(message))
    response.status_code, response.headers["allow"] = 405, allowed
    return response
