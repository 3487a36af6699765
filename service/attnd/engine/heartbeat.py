"""The engine's heartbeat, for the watchdog. It stops if the loop is stuck, or a side thread is."""

import contextlib
import threading
from collections.abc import Iterator

from attnd.ipc.shared_state import ENGINE, SharedState, now

_deadlines: dict[int, int] = {}  # by side thread: the time up to which it counts as making progress


def beat(shared: SharedState) -> None:
    shared.heartbeats[ENGINE] = min(now(), *_deadlines.copy().values()) if _deadlines else now()


@contextlib.contextmanager
def watched(grace_seconds: float = 0) -> Iterator[None]:
    """Wraps one piece of a side thread's work, which may take `grace_seconds` longer than --hang-seconds."""
    _deadlines[threading.get_ident()] = now() + int(grace_seconds * 1e9)
    try:
        yield
    finally:
        del _deadlines[threading.get_ident()]
