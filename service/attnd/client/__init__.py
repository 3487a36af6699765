"""The Python client. It imports no torch, and takes torch tensors all the same."""

from attnd.client.errors import (
    AttndError,
    BadAnswer,
    CacheFull,
    CacheNotFound,
    ConnectionFailed,
    EngineFault,
    InvalidRequest,
    NotFound,
    Overloaded,
    PositionMismatch,
    RefNotFound,
    TimedOut,
    TooLarge,
    Unauthorized,
    Unavailable,
    UnreadableBody,
    WrongReplica,
)
from attnd.client.tensors import Resident
from attnd.client.twins import AsyncCache, AsyncClient, Cache, Client

__all__ = [
    "AsyncCache",
    "AsyncClient",
    "AttndError",
    "BadAnswer",
    "Cache",
    "CacheFull",
    "CacheNotFound",
    "Client",
    "ConnectionFailed",
    "EngineFault",
    "InvalidRequest",
    "NotFound",
    "Overloaded",
    "PositionMismatch",
    "RefNotFound",
    "Resident",
    "TimedOut",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "UnreadableBody",
    "WrongReplica",
]
