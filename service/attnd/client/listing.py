"""Lists caches: page by page, and replica by replica."""

from collections.abc import Callable
from typing import Any, TypeVar

from attnd.client.caches import BaseCache, name_field, with_query
from attnd.client.errors import AttndError, IncompleteListing, InvalidRequest, Unavailable
from attnd.client.io_drivers import IoCall
from attnd.client.transport import HttpRequest, Transport

L = TypeVar("L", bound="BaseListedCache")

PAGE_CACHES = 1000  # the most that the server takes as `limit`


class BaseListedCache(BaseCache):
    """What a listing adds to a cache's handle. These stay as they were at the time of the listing."""

    def __init__(self, client: Any, description: dict[str, Any]) -> None:
        super().__init__(client, description)
        self.tenant: str = description["tenant"]
        self.bytes: int = description["bytes"]
        self.idle_seconds: float = description["idle_seconds"]
        self.tier: str = description.get("tier", "device")
        self.recovered: bool = description.get("recovered", False)

    def __repr__(self) -> str:
        facts = (
            f"name {self.name!r}, tenant {self.tenant}, {self.bytes} bytes, idle {self.idle_seconds:.0f} s"
        )
        return f"{super().__repr__()[:-1]}, {facts}>"


def replicas(transport: Transport) -> IoCall[list[str]]:
    response = yield from transport.call(HttpRequest("GET", "/v1/replicas"))
    if not isinstance(names := response.json().get("replicas"), list):
        raise response.unexpected("a list of replicas")
    if not names:
        raise Unavailable("the proxy knows of no replica: none has started, or its DNS has not answered")
    return names


def list_caches(
    transport: Transport, handle: Callable[[dict[str, Any]], L], name: str | None, replica: str | None
) -> IoCall[list[L]]:
    """`handle` makes each result of its description."""
    query = {"limit": str(PAGE_CACHES)} | name_field(name)
    if not (replica is None or (isinstance(replica, str) and replica)):
        raise InvalidRequest(f"replica is {replica!r}, but must be a replica's name, or None for all")
    asked = [replica] if replica else (yield from replicas(transport))
    found: list[L] = []
    failures: dict[str, AttndError] = {}
    for each in asked:
        try:
            found += map(handle, (yield from _pages(transport, query, each)))
        except AttndError as error:
            failures[each] = error
    if not failures:
        return found
    causes = "; ".join(f"{each}: {error}" for each, error in failures.items())
    if len(failures) == len(asked):  # most likely for one cause, such as a wrong key
        first = failures[asked[0]]
        if len(asked) > 1:
            first.add_note(f"No replica could be listed. {causes}")
        raise first
    incomplete = IncompleteListing(f"{len(failures)} of {len(asked)} replicas could not be listed. {causes}")
    incomplete.caches, incomplete.failures = found, failures
    raise incomplete


def _pages(transport: Transport, query: dict[str, str], replica: str) -> IoCall[list[dict[str, Any]]]:
    described: list[dict[str, Any]] = []
    while True:
        response = yield from transport.call(HttpRequest("GET", with_query("/v1/caches", query), (), replica))
        if not isinstance((page := response.json()).get("caches"), list):
            raise response.unexpected("a page of caches")
        described += page["caches"]
        if page.get("next") is None:
            return described
        query = query | {"after": page["next"]}
