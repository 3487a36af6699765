"""The client's exceptions: one class for each `code` of the API, and two for calls that got none."""

from attnd.errors import Code


class AttndError(Exception):
    """`status` and `code` are None unless an answer had them."""

    status: int | None = None
    code: str | None = None
    request_id: str | None = None  # as in the server's log
    replica: str | None = None  # that answered
    retry_after: float | None = None  # seconds
    ids: list[str] | None = None  # of the missing caches or resident tensors
    lengths: list[int] | None = None  # the caches' true ones


class ConnectionFailed(AttndError, ConnectionError):
    """No connection could be made, or it ended before the answer did. A proxy's 502 is one too."""


class BadAnswer(AttndError):
    """What came is not an answer of attnd's."""


class TimedOut(AttndError, TimeoutError):
    """The client's `timeout` passed; or, with status 504, `timeout_ms` or a proxy's limit."""


class InvalidRequest(AttndError, ValueError):
    """422; or, with no status, the client refused to send it."""


class UnreadableBody(AttndError):
    """400: a cache file is cut or altered, or a body came too slowly."""


class Unauthorized(AttndError):
    """401: `api_key` is missing or wrong."""


class NotFound(AttndError):
    """404."""


class CacheNotFound(NotFound):
    """The caches in `ids` were deleted, stood idle for too long, or were lost in a restart."""


class RefNotFound(NotFound):
    """The resident tensors in `ids` are not there."""


class PositionMismatch(AttndError):
    """409: a cache is not as long as the caller believes. `lengths` has the truth."""


class TooLarge(AttndError):
    """413: it can never fit."""


class WrongReplica(AttndError):
    """421: the call reached a replica other than the one that it is for."""


class Overloaded(AttndError):
    """429, after every retry."""


class EngineFault(AttndError):
    """500. It is never retried, since the request may be the cause."""


class Unavailable(AttndError):
    """503, after every retry."""


class CacheFull(AttndError):
    """507: nothing has changed."""


BY_CODE: dict[Code, type[AttndError]] = {
    "unreadable_body": UnreadableBody,
    "unauthorized": Unauthorized,
    "not_found": NotFound,
    "cache_not_found": CacheNotFound,
    "ref_not_found": RefNotFound,
    "position_mismatch": PositionMismatch,
    "too_large": TooLarge,
    "wrong_replica": WrongReplica,
    "invalid_request": InvalidRequest,
    "overloaded": Overloaded,
    "engine_fault": EngineFault,
    "unavailable": Unavailable,
    "timed_out": TimedOut,
    "cache_full": CacheFull,
}

# For the answers of a proxy, which have no code.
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
