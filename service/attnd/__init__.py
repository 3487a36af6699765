"""attnd: attention as a service.

Each of a server's processes has a folder: `supervisor`, `api` (the HTTP workers), `engine` and `offload`.
They share `ipc`, `parsing`, `wire` and `metrics`. A decode step goes from `api.pipeline` through
`ipc.engine_client` to `engine.loop`, `engine.scheduler` and `engine.execution.decode_fast_path`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from attnd.compat.client import MOVED as _CLIENT_MOVED
from attnd.compat.server import MOVED as _SERVER_MOVED
from attnd_kernels import import_aliases as _import_aliases

if TYPE_CHECKING:
    from attnd.client import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [  # noqa: F405
    "AsyncCache",
    "AsyncClient",
    "AsyncListedCache",
    "AttndError",
    "BadAnswer",
    "Cache",
    "CacheFull",
    "CacheNotFound",
    "CacheRecovered",
    "Client",
    "ConnectionFailed",
    "EngineFault",
    "IncompleteListing",
    "InvalidRequest",
    "ListedCache",
    "NameTaken",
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

_import_aliases.install(_SERVER_MOVED | _CLIENT_MOVED)

if not TYPE_CHECKING:  # or a misspelt name would pass a type check

    def __getattr__(name: str) -> object:
        # Loaded on first use, since every process of the server imports this package.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("attnd.client"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
