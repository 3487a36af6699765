"""The engine's loop: gather what came while the device was busy, and run it."""

import gc
import logging
import os
import select
import sys
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

import torch

from attnd.engine.child import Parent
from attnd.engine.devices import bind_thread, describe, open_device
from attnd.engine.messages import Failed, Order, Status
from attnd.engine.runner import Runner, for_caller
from attnd_kernels.backends.base import Job
from attnd_kernels.dispatch import CPU, Dispatcher

log = logging.getLogger(__name__)

# A round is the orders that are on the device together. Its first order may exceed these bounds.
ROUND_BYTES = 256 << 20
ROUND_ORDERS = 256
ROUND_WORK = {"cuda": 1 << 42, "cpu": 1 << 32}  # flops: milliseconds on a GPU, tens of them on a CPU


class Loop:
    def __init__(self, parent: Parent, device: str) -> None:
        self._parent = parent
        self._device = open_device(device)
        self._dispatcher = Dispatcher(self._device)
        self._waiting: deque[Order] = deque()
        self._runner = Runner(self._dispatcher, self._device, parent.arena, parent.send, self._defer)

        # Beside the loop: what only the CPU can run, and kernels that are not compiled yet.
        self._host = ThreadPoolExecutor(1, "host")
        self._host_runner = Runner(self._dispatcher, CPU, parent.arena, parent.send, _never_deferred)
        self._compilers = ThreadPoolExecutor(4, "compile", bind_thread, (self._device,))
        self._deferred: dict[Hashable, tuple[Future[None], list[Order]]] = {}  # by back end and variant
        self._woken, self._wake = os.pipe()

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
            self._runner.run(self._next_round())

    def _gather(self) -> None:
        """Takes in all that has arrived. Waits only if there is nothing to run."""
        sources = [self._parent.socket.fileno(), self._woken]
        readable, _, _ = select.select(sources, [], [], 0 if self._waiting else None)
        if self._woken in readable:
            os.read(self._woken, 4096)
            self._resume_deferred()
        if sources[0] in readable:
            for order in self._parent.receive():
                if self._dispatcher.device_for(order.problem) == self._device:
                    self._waiting.append(order)
                else:
                    self._host.submit(self._host_runner.run, [order]).add_done_callback(_exit_on_error)

    def _next_round(self) -> list[Order]:
        orders: list[Order] = []
        size = work = 0
        while self._waiting and len(orders) < ROUND_ORDERS:
            order = self._waiting[0]
            size += sum(slot.size for slots in (order.inputs, order.outputs) for slot in slots.values())
            work += order.work
            if orders and (size > ROUND_BYTES or work > ROUND_WORK[self._device.type]):
                break
            orders.append(self._waiting.popleft())
        return orders

    def _defer(self, order: Order, job: Job) -> None:
        variant = (job.backend, job.variant)
        if variant not in self._deferred:
            log.info("compiling the %s kernel for %s", *variant)
            compiled = self._compilers.submit(self._compile, job)
            self._deferred[variant] = (compiled, [])
            compiled.add_done_callback(lambda _: os.write(self._wake, b"."))
        self._deferred[variant][1].append(order)

    def _compile(self, job: Job) -> None:
        self._dispatcher.compile(job)

    def _resume_deferred(self) -> None:
        """Orders are staged afresh, so that they follow a fallback to another back end."""
        for variant, (compiled, orders) in list(self._deferred.items()):
            if not compiled.done():
                continue
            del self._deferred[variant]
            self._report(warm=True)
            if (error := compiled.exception()) is None:
                self._waiting.extendleft(reversed(orders))
            else:
                refusal = for_caller(error)
                for order in orders:
                    self._parent.send(Failed(order.ticket, refusal))

    def _report(self, warm: bool) -> None:
        device, dispatcher = self._device, self._dispatcher
        self._parent.send(
            Status(
                str(device),
                describe(device),
                dispatcher.backend,
                dispatcher.fallback,
                dispatcher.compiles,
                warm,
            )
        )


def _never_deferred(order: Order, job: Job) -> None:
    raise AssertionError(f"the {job.backend} back end has nothing to compile on the CPU")


def _exit_on_error(future: Future[None]) -> None:
    """An order that nobody answers would hang its caller; the engine's death answers it."""
    if (error := future.exception()) is not None:
        log.error("the engine failed", exc_info=error)
        os._exit(1)
