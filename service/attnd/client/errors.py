"""The client's exceptions: one class for each error `code` of the API, and a few for what has none."""

from typing import Any

from attnd.errors import Code


class AttndError(Exception):
    """The base class. `status` and `code` are None unless they came in a response."""

    status: int | None = None
    code: str | None = None
    request_id: str | None = None  # as in the server's log
    replica: str | None = None  # the one that responded
    retry_after: float | None = None  # seconds
    ids: list[str] | None = None  # of the missing caches or resident tensors
    lengths: list[int] | None = None  # after a position mismatch: each cache's length on the server


class ConnectionFailed(AttndError, ConnectionError):
    """Connecting failed, or the connection closed before the response ended. Also a proxy's 502."""


class BadAnswer(AttndError):
    """The response is not one that attnd sends: the URL may be another server's."""


class TimedOut(AttndError, TimeoutError):
    """The client's `timeout` passed; or, with status 504, `timeout_ms` or a proxy's limit."""


class InvalidRequest(AttndError, ValueError):
    """422; or, with no status, the client refused to send it."""


class UnreadableBody(AttndError):
    """400: a cache file is truncated or altered, or a body arrived too slowly."""


class Unauthorized(AttndError):
    """401: `api_key` is missing or wrong."""


class NotFound(AttndError):
    """404."""


class CacheNotFound(NotFound):
    """The caches in `ids` were deleted, stood idle for too long, or were lost in a restart."""


class CacheRecovered(CacheNotFound):
    """A crash has left a prefix of some caches. `truncate(length, recovered=True)` takes one up again."""

    recovered: dict[str, list[int]]  # by id: each layer's length


class RefNotFound(NotFound):
    """The server does not hold the resident tensors in `ids`."""


class PositionMismatch(AttndError):
    """409: a cache's length differs from the request's `positions`. `lengths` has the server's."""


class NameTaken(AttndError):
    """409: the cache `id` has that name already. This try made nothing."""

    id: str
    # True if the response to an earlier try of the same call was lost: that try may have made the cache.
    may_be_ours = False


class TooLarge(AttndError):
    """413: the request is over a limit of the server, so a retry cannot help."""


class WrongReplica(AttndError):
    """421: the call reached a replica other than the one that it is for."""


class Overloaded(AttndError):
    """429, after every retry."""


class EngineFault(AttndError):
    """500. It is never retried, since the request may be the cause."""


class Unavailable(AttndError):
    """503, after every retry."""


class CacheFull(AttndError):
    """507: the KV cache pool is full. The request changed nothing."""


class IncompleteListing(AttndError):
    """Some replicas could not be listed. `failures` has each one's error, and `caches` the others' caches."""

    failures: dict[str, AttndError]
    caches: list[Any]


BY_CODE: dict[Code, type[AttndError]] = {
    "unreadable_body": UnreadableBody,
    "unauthorized": Unauthorized,
    "not_found": NotFound,
    "cache_not_found": CacheNotFound,
    "ref_not_found": RefNotFound,
    "position_mismatch": PositionMismatch,
    "name_taken": NameTaken,
    "too_large": TooLarge,
    "wrong_replica": WrongReplica,
    "invalid_request": InvalidRequest,
    "overloaded": Overloaded,
    "engine_fault": EngineFault,
    "unavailable": Unavailable,
    "timed_out": TimedOut,
    "cache_full": CacheFull,
}

# For a proxy's error responses, which have no `code`.
BY_STATUS: dict[int, type[AttndError]] = {
    401: Unauthorized,
    403: Unauthorized,
    404: NotFound,
    413: TooLarge,
    421: WrongReplica,
    429: Overloaded,
    502: ConnectionFailed,
    503: Unavailable,
    504: TimedOut,
}
