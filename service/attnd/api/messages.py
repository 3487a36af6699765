"""What an HTTP worker and the supervisor say to each other."""

from typing import NamedTuple

from attnd.engine.messages import Status
from attnd.settings import Settings

CONNECTION, ENGINE_LINK = 0, 1  # what a socket that the worker is handed is


class Welcome(NamedTuple):
    """The first message. Not arguments, which anyone can read, since the settings hold the API key."""

    settings: Settings
    seat: int
    status: Status | None


class Started:
    """The worker takes connections."""


class Finish:
    """The worker is to close its connections and exit."""


class Borrow(NamedTuple):
    """Asks for a codec process. `Outcome` says when the loan has one."""

    loan: int


class Call(NamedTuple):
    loan: int
    pickled: bytes  # a function of the arena, and its other arguments. Only the codec reads them.


class Outcome(NamedTuple):
    loan: int
    pickled: bytes  # what the function returned or raised


class Return(NamedTuple):
    loan: int
