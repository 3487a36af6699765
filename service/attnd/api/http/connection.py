"""What a request needs of its socket that ASGI lacks, or has only at the cost of a task or of copies."""

from collections.abc import Callable
from dataclasses import dataclass

from starlette.types import Scope

from attnd.ipc.admission import Lease
from attnd.tenants import DEFAULT_TENANT, Tenant

SCOPE_KEY = "attnd.connection"


@dataclass(slots=True, eq=False)
class Connection:
    """One socket. It serves one request at a time, which may set `lease` and `on_lost`."""

    resume_reading: Callable[[], None]  # uvicorn pauses after a large body, and would miss a disconnect
    # Reads the rest of a body of known length into that memory. `receive` then gives only its end.
    read_rest_into: Callable[[Scope, memoryview], bool]
    cork: Callable[[], None] = lambda: None  # sends a response's head together with the start of its body
    discard_rest: Callable[[], None] = lambda: None  # makes `read_rest_into` let go of its memory
    tenant: Tenant = DEFAULT_TENANT  # of the present request
    lost: bool = False
    refused: bool = False  # its request was cut short with an error, which has been counted
    on_lost: Callable[[], None] | None = None
    lease: Lease | None = None
    written: int = 0  # bytes of response bodies since it opened

    def lose(self) -> None:
        self.lost = True
        if self.on_lost is not None:
            self.on_lost()


def connection_of(scope: Scope) -> Connection:
    """Only `HttpProtocol` reports a disconnect. Under another ASGI server the work runs to its end."""
    if SCOPE_KEY not in scope:
        scope[SCOPE_KEY] = Connection(lambda: None, lambda scope, room: False)
    connection: Connection = scope[SCOPE_KEY]
    return connection
