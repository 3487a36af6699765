"""The engine's loop: gather what came while the device was busy, and run it."""

import gc
import os
import select
import sys
from typing import NoReturn

import torch

from attnd.engine.board import Board
from attnd.engine.child import Parent
from attnd.engine.devices import describe, open_device, reserve_memory
from attnd.engine.messages import Status
from attnd.engine.pool import Pool
from attnd.engine.scheduler import Scheduler
from attnd_kernels.dispatch import Dispatcher

LONGEST_SLEEP = 60.0  # seconds


class Loop:
    def __init__(self, parent: Parent, device: str, board: Board, cache_bytes: int | None = None) -> None:
        self._parent = parent
        self._device = open_device(device)
        self._dispatcher = Dispatcher(self._device)
        self._pool = Pool(*reserve_memory(self._device, cache_bytes), board.post_cache_bytes)
        self._woken, wake = os.pipe()
        self._scheduler = Scheduler(
            self._dispatcher, parent.arena, self._pool, lambda: _wake(wake), lambda: self._report(warm=True)
        )

    def run(self) -> NoReturn:
        self._report(warm=False)
        self._dispatcher.warm_up()
        if self._device.type == "cuda":
            torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # float64 leaves cores for serving
        # The loop gives up the GIL at every torch call, and must not wait 5 ms to get it from a compiler.
        sys.setswitchinterval(1e-4)
        gc.freeze()  # a full collection of torch's objects would stall the loop
        self._report(warm=True)
        while True:
            self._gather()
            self._scheduler.turn()

    def _gather(self) -> None:
        """Takes in all that has arrived. Waits only if there is nothing to run."""
        scheduler, sources = self._scheduler, [self._parent.socket.fileno(), self._woken]
        seconds = min(scheduler.caches.expire() or LONGEST_SLEEP, LONGEST_SLEEP)
        readable, _, _ = select.select(sources, [], [], 0 if scheduler.has_work() else seconds)
        if self._woken in readable:
            os.read(self._woken, 1 << 16)
        if sources[0] in readable:
            for message in self._parent.receive():
                scheduler.receive(message, self._parent.send)

    def _report(self, warm: bool) -> None:
        device, dispatcher = self._device, self._dispatcher
        figures = dispatcher.backend, dispatcher.fallback, dispatcher.compiles, warm, self._pool.capacity
        self._parent.send(Status(str(device), describe(device), *figures))


def _wake(pipe: int) -> None:
    os.write(pipe, b".")
