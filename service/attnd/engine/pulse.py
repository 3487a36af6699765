"""The engine's heartbeat. It stops with the loop, and also if a side thread is stuck in a piece of work."""

import contextlib
import threading
from collections.abc import Iterator

from attnd.engine.board import ENGINE, Board, now

_due: dict[int, int] = {}  # by thread: the time up to which it counts as making progress


def beat(board: Board) -> None:
    board.beats[ENGINE] = min(now(), *_due.copy().values()) if _due else now()


@contextlib.contextmanager
def watched(grace_seconds: float = 0) -> Iterator[None]:
    """For one piece of a side thread's work. With `grace_seconds`, it may take that much longer than most."""
    _due[threading.get_ident()] = now() + int(grace_seconds * 1e9)
    try:
        yield
    finally:
        del _due[threading.get_ident()]
