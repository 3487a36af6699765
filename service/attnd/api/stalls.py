"""Judges whether a caller is too slow in sending a request or in taking its answer."""

from typing import NamedTuple

SWEEP_SECONDS = 0.25
PRESSED_SHARE = 1 / 6  # of `--stall-seconds`: all the patience that a pressed server has

SLOWEST = 1024  # bytes a second; a trickle below it counts as a stall
PRESSED_SECONDS = 60  # in which a transfer must end, at its pace, while others want its room


class Patience(NamedTuple):
    seconds: float
    is_pressed: bool  # the queue is filling up, or the server is draining


class Lag:
    """How many seconds a caller has fallen behind the slowest pace that is allowed."""

    __slots__ = ("_behind", "_behind_if_pressed")

    def __init__(self) -> None:
        self._behind = self._behind_if_pressed = 0.0

    def clear(self) -> None:
        self._behind = self._behind_if_pressed = 0.0

    def is_too_great(self, moved: int, held: int, patience: Patience) -> bool:
        """Call it at each sweep while the server waits. `moved` bytes have passed since the last."""
        pressed_pace = max(held / PRESSED_SECONDS, SLOWEST)
        self._behind = max(self._behind + SWEEP_SECONDS - moved / SLOWEST, 0)
        self._behind_if_pressed = max(self._behind_if_pressed + SWEEP_SECONDS - moved / pressed_pace, 0)
        hogs = patience.is_pressed and self._behind_if_pressed > patience.seconds * PRESSED_SHARE
        return hogs or self._behind > patience.seconds
