"""The errors that clients see: a code for programs and one sentence for people."""

import json
from typing import Literal

Code = Literal[
    "unreadable_body",
    "unauthorized",
    "not_found",
    "cache_not_found",
    "ref_not_found",
    "position_mismatch",
    "name_taken",
    "too_large",
    "wrong_replica",
    "invalid_request",
    "overloaded",
    "engine_fault",
    "unavailable",
    "timed_out",
    "cache_full",
]

STATUS: dict[Code, int] = {
    "unreadable_body": 400,
    "unauthorized": 401,
    "not_found": 404,
    "cache_not_found": 404,
    "ref_not_found": 404,
    "position_mismatch": 409,
    "name_taken": 409,
    "too_large": 413,
    "wrong_replica": 421,
    "invalid_request": 422,
    "overloaded": 429,
    "engine_fault": 500,
    "unavailable": 503,
    "timed_out": 504,
    "cache_full": 507,
}


class ServiceError(Exception):
    """Becomes the response `{"error": message, "code": code, **fields}`. Any process may raise it."""

    def __init__(self, code: Code, message: str, **fields: object) -> None:
        super().__init__(code, message)
        self.code: Code = code
        self.message = message
        self.fields = fields  # pickled as an attribute


class StartupError(Exception):
    """The service cannot run as it was configured."""


def invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)


def unreadable(message: str) -> ServiceError:
    return ServiceError("unreadable_body", message)


def too_large(message: str) -> ServiceError:
    return ServiceError("too_large", message)


def too_much_work(flops: int, limit: int) -> ServiceError:
    return too_large(f"the request takes {flops} flops, but --max-flops is {limit}: split it")


def timed_out(timeout_ms: float) -> ServiceError:
    message = f"timeout_ms is {timeout_ms:g}, which passed before the answer was ready"
    return ServiceError("timed_out", message)


def cache_not_found(ids: list[str], recovered: dict[str, list[int]] | None = None) -> ServiceError:
    """`recovered` has the lengths of those that a crash has left with a prefix of their tokens."""
    if recovered:
        message = (
            f"the cache {_first(list(recovered))} may have lost its newest tokens in a crash: see recovered "
            'for its lengths, and truncate it with "recovered": true to go on from there'
        )
        return ServiceError("cache_not_found", message, ids=ids, recovered=recovered)
    cause = "it was deleted, stood idle past its ttl_seconds, or was lost in a restart"
    return ServiceError("cache_not_found", f"there is no cache {_first(ids)}: {cause}", ids=ids)


def ref_not_found(ids: list[str]) -> ServiceError:
    advice = "send the tensor beside its ref, or to POST /v1/tensors"
    return ServiceError("ref_not_found", f"there is no resident tensor {_first(ids)}: {advice}", ids=ids)


def _first(ids: list[str]) -> str:
    return shown(ids[0]) + (f" (nor {len(ids) - 1} more: see ids)" if len(ids) > 1 else "")


def shown(value: object) -> str:
    """A client's value for a message: as JSON, and cut short so that it never echoes a tensor."""
    if isinstance(value, list) and (len(value) > 8 or any(isinstance(item, list | dict) for item in value)):
        return f"a list of {len(value)} items"
    if isinstance(value, dict):
        return "an object"
    text = json.dumps(value[:80] if isinstance(value, str) else value, default=str)
    return text if len(text) <= 60 else text[:57] + "..."
