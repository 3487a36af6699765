"""Tells a request that its caller has gone. ASGI's own way costs a task for each request."""

from collections.abc import Callable

from starlette.types import Scope

SCOPE_KEY = "attnd.connection"


class Connection:
    """One socket. It serves one request at a time, which may set `on_lost`."""

    __slots__ = ("listen", "lost", "on_lost")

    def __init__(self, listen: Callable[[], None]) -> None:
        self.listen = listen  # after a large body the socket is not read, so its end would go unseen
        self.lost = False
        self.on_lost: Callable[[], None] | None = None

    def lose(self) -> None:
        self.lost = True
        if self.on_lost is not None:
            self.on_lost()


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope[SCOPE_KEY]
    return connection
