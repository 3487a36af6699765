"""Runs a load in several processes, since one core cannot keep a fast server busy."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any, Self

import uvloop

from attnd.bench.driver import Driver
from attnd.bench.result import Result
from attnd.bench.target import BenchError, Target
from attnd.bench.workloads import Script

TICK_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Load:
    target: Target
    scripts: Sequence[Script]  # one for each client
    seconds: float
    warmup: float = 0
    rate: float | None = None  # requests a second, for an open loop
    processes: int | None = None

    @property
    def process_count(self) -> int:
        """By default a quarter of the cores: the server is often on the same machine."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(self.processes or max(1, min(cores // 4, 8)), len(self.scripts))

    def run(self, on_tick: Callable[[float], object] = lambda _: None) -> Result:
        with Running(self) as running:
            return running.result(on_tick)


class Running:
    """A load that runs in the background from when it is entered, so that several can run together."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._children: dict[Connection, BaseProcess] = {}

    def __enter__(self) -> Self:
        load, count = self._load, self._load.process_count
        context = multiprocessing.get_context("fork")  # shares the bodies, which may be hundreds of MB
        try:
            for index in range(count):
                scripts = load.scripts[index::count]
                rate = load.rate and load.rate * len(scripts) / len(load.scripts)
                ours, theirs = context.Pipe()
                child = context.Process(target=_work, args=(load, scripts, rate, theirs, ours), daemon=True)
                child.start()
                theirs.close()
                self._children[ours] = child
            for pipe in self._children:
                _receive(pipe)  # it has connected
            self._began = monotonic()
            for pipe in self._children:
                pipe.send(self._began + load.warmup)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for pipe, child in self._children.items():
            child.kill()
            child.join()
            pipe.close()

    def stop(self) -> None:
        """Ends the load early."""
        for pipe in self._children:
            with contextlib.suppress(OSError):  # it has ended already
                pipe.send(None)

    def result(self, on_tick: Callable[[float], object] = lambda _: None) -> Result:
        """Waits for the end, and meanwhile tells `on_tick` the seconds since the beginning."""
        while not wait(self._children, TICK_SECONDS):
            on_tick(monotonic() - self._began)
        records = [_receive(pipe) for pipe in self._children]
        return Result(records, self._began + self._load.warmup, self._load.seconds)


def _receive(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        raise BenchError("a process of the load generator died") from None
    if isinstance(message, BenchError):
        raise message
    return message


def _work(
    load: Load, scripts: Sequence[Script], rate: float | None, pipe: Connection, parents_end: Connection
) -> None:
    parents_end.close()  # so that the pipe ends with the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this process

    async def drive() -> object:
        driver = Driver(load.target, scripts, rate)
        try:
            await driver.connect()
        except OSError as error:
            return BenchError(f"cannot open {len(load.scripts)} connections to {load.target.url}: {error}")
        gc.freeze()  # a full collection of the scripts would count as latency
        pipe.send(None)
        start = pipe.recv()
        loop = asyncio.get_running_loop()

        def stop() -> None:
            loop.remove_reader(pipe.fileno())
            driver.stop()

        loop.add_reader(pipe.fileno(), stop)
        recorder = await driver.run(start, load.seconds)
        loop.remove_reader(pipe.fileno())
        os.set_blocking(pipe.fileno(), True)  # uvloop changed that
        return recorder.finish()

    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        pipe.send(uvloop.run(drive()))
