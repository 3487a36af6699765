"""Collects the short jobs of one round, and launches those with the same batch key together."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from attnd.engine.task import Launch, LaunchTimes, Task
from attnd.errors import ServiceError
from attnd.ipc.arena import Arena
from attnd.ipc.request_flags import LAUNCHED
from attnd.refusals import to_service_error
from attnd_kernels import InvalidRequest
from attnd_kernels.appends import Append
from attnd_kernels.backends.base import Job
from attnd_kernels.backends.gpu import driver
from attnd_kernels.dispatch import Dispatcher, KernelUnavailable, is_out_of_memory

log = logging.getLogger(__name__)

ROUND_REQUESTS = 256


class Batch(NamedTuple):
    tasks: list[Task]
    jobs: list[Job]
    copy_out: list[Callable[[], None]]


class BatchRunner:
    def __init__(self, dispatcher: Dispatcher, arena: Arena, round_seconds: float) -> None:
        self._dispatcher, self._memory, self._round_seconds = dispatcher, arena.memory, round_seconds
        self._events: list[driver.Event] = []
        self.packs_jobs = dispatcher.device.type == "cuda"  # into one launch
        if self.packs_jobs:
            self._events = [driver.Event(timed=True) for _ in range(3)]
            self._stream = torch.cuda.current_stream(dispatcher.device).cuda_stream
        self._batches: dict[Hashable, Batch] = {}
        self._appends: list[Append] = []
        self._requests, self.seconds = 0, 0.0

    def is_idle(self) -> bool:
        """Whether no job is waiting for its launch."""
        return not self._batches

    def is_full(self) -> bool:
        return self._requests >= ROUND_REQUESTS or self.seconds >= self._round_seconds

    def add(self, task: Task, launch: Launch) -> None:
        key = launch.job.batch_key
        batch = self._batches.get(key) or self._batches.setdefault(key, Batch([], [], []))
        batch.tasks.append(task)
        batch.jobs.append(launch.job)
        self._requests += 1
        self.seconds += launch.seconds
        self._appends += launch.appends
        if launch.copy_out:
            batch.copy_out.append(launch.copy_out)

    def run(self, max_seconds: float) -> Iterator[tuple[list[Task], LaunchTimes | Exception | None]]:
        """Launches the appends, then each batch. Yields its tasks, with what they resume with."""
        batches, appends = self._batches, self._appends
        self._batches, self._appends, self._requests, self.seconds = {}, [], 0, 0.0
        failure = self._attempt(self._dispatcher.append, appends) if appends else None
        for tasks, jobs, copy_out in batches.values():
            for task in tasks:
                self._memory[task.request.flags + LAUNCHED] = 1
            if failure or self.packs_jobs:
                yield (
                    tasks,
                    failure or self._attempt(self.timed, partial(self._dispatcher.run, jobs), copy_out),
                )
                continue
            left = deque(jobs)
            outcome = self._attempt(self.timed, partial(self._run_in_turn, left, max_seconds))
            ran = len(jobs) - len(left)
            yield tasks[:ran], outcome
            for task in tasks[ran:]:
                self._memory[task.request.flags + LAUNCHED] = 0
                yield [task], None

    def _run_in_turn(self, jobs: deque[Job], max_seconds: float) -> None:
        """A CPU runs a batch's jobs one by one anyway, so it can stop when the estimates prove wrong."""
        until = time.thread_time() + max_seconds
        while jobs and time.thread_time() < until:
            self._dispatcher.run([jobs.popleft()])

    def timed(self, launch: Callable[[], object], copy_out: Sequence[Callable[[], None]] = ()) -> LaunchTimes:
        """Calls `launch` and then each of `copy_out`, and waits until the device has done it all."""
        if not self._events:
            began = time.perf_counter()
            launch()
            return LaunchTimes(time.perf_counter() - began, 0)
        start, launched, copied = self._events
        start.record(self._stream)
        launch()
        launched.record(self._stream)
        if not copy_out:
            launched.wait()
            return LaunchTimes(launched.seconds_since(start), 0)
        try:
            for start_copies in copy_out:
                start_copies()
        finally:  # a copy must not land in a block that has gone to another request
            copied.record(self._stream)
            copied.wait()
        return LaunchTimes(launched.seconds_since(start), copied.seconds_since(launched))

    def wait_for_device(self) -> None:
        """For work that is timed by the host's clock, which takes fewer calls to the driver than `timed`."""
        if self._events:
            self._events[0].record(self._stream)
            self._events[0].wait()

    def exit_if_poisoned(self) -> None:
        """After a CUDA fault every later call fails too, and only a new process recovers."""
        if self._events:
            try:
                torch.cuda.synchronize(self._dispatcher.device)
            except Exception:
                log.exception("a CUDA fault has poisoned the engine")
                os._exit(1)

    @staticmethod
    def _attempt(work: Callable[..., Any], *arguments: object) -> Any:
        try:
            return work(*arguments)
        except Exception as error:
            return error


def error_for_client(error: BaseException) -> ServiceError:
    """What to tell the client whose request raised `error` when it ran alone."""
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, InvalidRequest):
        return to_service_error(error)
    if is_out_of_memory(error):
        log.warning("a request ran out of memory: %s", error)
        return ServiceError(
            "overloaded", "the device lacks the memory for this request: try later, or split it"
        )
    log.error("a request failed in the engine", exc_info=error)
    if isinstance(error, KernelUnavailable):
        return ServiceError("engine_fault", f"{error}: see the server's log")
    return ServiceError(
        "engine_fault", f"the engine failed on this request with {type(error).__name__}: see the server's log"
    )
