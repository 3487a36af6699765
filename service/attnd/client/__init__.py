"""The Python client. It accepts torch tensors, but never imports torch."""

from attnd.client.clients import AsyncCache, AsyncClient, Cache, Client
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
