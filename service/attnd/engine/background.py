"""The engine's own work, such as saving caches. It is coroutines like a request's, but no client waits."""

from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any

from attnd.engine.task import PAUSE, TaskCoroutine, WaitUntil


class BackgroundTask:
    """Any thread may call `wake`, when there is work for a `step`."""

    def __init__(self, coroutine: TaskCoroutine[None], wake: Callable[[], None]) -> None:
        self._coroutine, self._wake = coroutine, wake
        self._future: Future[Any] | None = None
        self.is_ready: Callable[[], bool] = lambda: True

    def step(self, seconds: float) -> None:
        """Runs it up to its next wait, or for about that long. Call it only if it `is_ready`."""
        future, until, self._future = self._future, perf_counter() + seconds, None
        try:
            if future and (error := future.exception()):
                wait = self._coroutine.throw(error)
            else:
                wait = self._coroutine.send(future.result() if future else None)
            while wait is PAUSE and perf_counter() < until:
                wait = next(self._coroutine)
        except StopIteration:
            self.is_ready = lambda: False
            return
        if isinstance(wait, Future):
            self._future, self.is_ready = wait, wait.done
            wait.add_done_callback(lambda _: self._wake())
        else:
            self.is_ready = wait.is_true if isinstance(wait, WaitUntil) else lambda: True
