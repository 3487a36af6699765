"""Watches one process's heartbeat."""

import asyncio

from attnd.engine.board import Board

MAX_FAILED_STARTS = 3  # in a row
LOOK_SECONDS = 0.25


class Vigil:
    def __init__(self, board: Board, seat: int) -> None:
        self._beats, self._seat = board.beats, seat
        self._last, self._still = 0, 0.0

    @property
    def has_begun(self) -> bool:
        return self._last != 0

    async def seconds_still(self) -> float:
        """Waits, and looks again. It counts looks, not time, so a frozen container is not taken for hung."""
        await asyncio.sleep(LOOK_SECONDS)
        beat = self._beats[self._seat]
        self._last, self._still = beat, self._still + LOOK_SECONDS if beat == self._last else 0
        return self._still
