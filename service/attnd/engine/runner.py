"""Launches the short jobs of a round in batches."""

import logging
import os
import time
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from attnd.engine.arena import Arena
from attnd.engine.messages import LAUNCHED
from attnd.engine.tasks import Launch, OnTray, Task
from attnd.errors import ServiceError
from attnd.refusals import refused
from attnd_kernels import InvalidRequest
from attnd_kernels.appends import Append
from attnd_kernels.backends.base import Job
from attnd_kernels.dispatch import Dispatcher, is_out_of_memory

if TYPE_CHECKING:
    from attnd_kernels.backends.decode.tray import Tray

log = logging.getLogger(__name__)

ROUND_ORDERS = 256


class Batch(NamedTuple):
    tasks: list[Task]
    jobs: dict[Job, None]  # in order. Steps on the tray share theirs.


class Runner:
    def __init__(self, dispatcher: Dispatcher, arena: Arena, round_seconds: float) -> None:
        self._dispatcher, self._memory, self._round_seconds = dispatcher, arena.memory, round_seconds
        self._events = (_timing_event(), _timing_event()) if dispatcher.device.type == "cuda" else None
        self._batches: dict[Hashable, Batch] = {}
        self._appends: list[Append] = []
        self._orders, self._seconds = 0, 0.0
        self.tray: Tray | None = None
        if dispatcher.decodes:
            from attnd_kernels.backends.decode import tray

            self.tray = tray.Tray(dispatcher)

    def is_idle(self) -> bool:
        return not self._batches

    def is_full(self) -> bool:
        is_full = self._orders >= ROUND_ORDERS or self._seconds >= self._round_seconds
        return is_full or (self.tray is not None and self.tray.is_full)

    def add(self, task: Task, launch: Launch | OnTray) -> None:
        key = launch.job.batch_key
        batch = self._batches.get(key) or self._batches.setdefault(key, Batch([], {}))
        batch.tasks.append(task)
        batch.jobs[launch.job] = None
        self._orders += 1
        self._seconds += launch.seconds
        if isinstance(launch, Launch):
            self._appends += launch.appends

    def run(self) -> Iterator[tuple[list[Task], float | Exception]]:
        """Each batch's tasks, with its seconds or its failure. The tray holds their results until the end."""
        batches, appends = self._batches, self._appends
        self._batches, self._appends, self._orders, self._seconds = {}, [], 0, 0.0
        failure = self._attempt(self._append, appends)
        for tasks, jobs in batches.values():
            for task in tasks:
                self._memory[task.order.ticket + LAUNCHED] = 1
            yield tasks, failure or self._attempt(self.timed, self._dispatcher.run, list(jobs))
        if self.tray:
            self.tray.clear()

    def timed(self, launch: Callable[..., object], *arguments: object) -> float:
        """Waits until what it launches has run."""
        if self._events is None:
            began = time.perf_counter()
            launch(*arguments)
            return time.perf_counter() - began
        start, end = self._events
        start.record()
        launch(*arguments)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def exit_if_poisoned(self) -> None:
        """After a CUDA fault every later call fails too, and only a new process recovers."""
        if self._events:
            try:
                torch.cuda.synchronize(self._dispatcher.device)
            except Exception:
                log.exception("a CUDA fault has poisoned the engine")
                os._exit(1)

    def _append(self, appends: list[Append]) -> None:
        if self.tray:
            appends += self.tray.send()
        if appends:
            self._dispatcher.append(appends)

    @staticmethod
    def _attempt(work: Callable[..., Any], *arguments: object) -> Any:
        try:
            return work(*arguments)
        except Exception as error:
            return error


def for_caller(error: BaseException) -> ServiceError:
    """What to tell the caller whose request alone raised `error`."""
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, InvalidRequest):
        return refused(error)
    if is_out_of_memory(error):
        log.warning("a request ran out of memory: %s", error)
        return ServiceError(
            "overloaded", "the device lacks the memory for this request: try later, or split it"
        )
    log.error("a request failed in the engine", exc_info=error)
    return ServiceError(
        "engine_fault", f"the engine failed on this request with {type(error).__name__}: see the server's log"
    )


def _timing_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)
