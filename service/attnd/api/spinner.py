"""Keeps a worker awake for a moment, when a lone caller is likely to come back."""

import asyncio
from time import perf_counter


class Spinner:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._until: float | None = None

    def stay_awake(self) -> None:
        was_awake, self._until = self._until is not None, perf_counter() + self.seconds
        if not was_awake:
            self._spin(asyncio.get_running_loop())

    def _spin(self, loop: asyncio.AbstractEventLoop) -> None:
        """A loop with a callback to run looks at its sockets without sleeping."""
        if self._until is not None and perf_counter() < self._until:
            loop.call_soon(self._spin, loop)
        else:
            self._until = None
