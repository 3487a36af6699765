"""What a request needs of its socket that ASGI lacks, or has only at the cost of a task or of copies."""

from collections.abc import Callable

from starlette.types import Scope

from attnd.engine.queue import Lease

SCOPE_KEY = "attnd.connection"


class Connection:
    """One socket. It serves one request at a time, which may set `lease` and `on_lost`."""

    __slots__ = ("lease", "listen", "lost", "on_lost", "read_rest_into", "refused", "written")

    def __init__(
        self, listen: Callable[[], None], read_rest_into: Callable[[Scope, memoryview], bool]
    ) -> None:
        self.listen = listen  # after a large body the socket is not read, so its end would go unseen
        # Sends the rest of a body of known length straight there, and `receive` then gives only its end.
        self.read_rest_into = read_rest_into
        self.lost = False
        self.refused = False  # its request was cut short with an error, which has been counted
        self.on_lost: Callable[[], None] | None = None
        self.lease: Lease | None = None
        self.written = 0  # bytes of answers' bodies, ever

    def lose(self) -> None:
        self.lost = True
        if self.on_lost is not None:
            self.on_lost()


def connection_of(scope: Scope) -> Connection:
    """Only `Protocol` reports a caller's leaving. Under another ASGI server its work runs to the end."""
    if SCOPE_KEY not in scope:
        scope[SCOPE_KEY] = Connection(lambda: None, lambda scope, room: False)
    connection: Connection = scope[SCOPE_KEY]
    return connection
