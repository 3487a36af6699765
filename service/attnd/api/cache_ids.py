"""A cache's id: its replica's name, a dot and a secret."""

import re
import secrets
from collections.abc import Iterable

from attnd.errors import ServiceError, shown

_WELL_FORMED = re.compile(r"([A-Za-z0-9_-]{1,128})\..+", re.DOTALL)


def new_id(replica: str) -> str:
    return f"{replica}.{secrets.token_hex(16)}"


def require_local(replica: str, ids: Iterable[str]) -> None:
    """Refuses another replica's id. Whether the rest exist, only the engine knows."""
    prefix = replica + "."
    for cache_id in ids:
        if not cache_id.startswith(prefix) and (found := _WELL_FORMED.fullmatch(cache_id)):
            raise ServiceError(
                "wrong_replica",
                f"the cache {shown(cache_id)} belongs to the replica {shown(found[1])}, "
                f"but this is {replica}: send the request there",
            )
