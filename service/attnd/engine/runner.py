"""Runs orders on one device: copy in, launch in batches, copy out."""

import logging
import os
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from attnd.engine.arena import Arena, Slot
from attnd.engine.messages import ABANDONED, LAUNCHED, Failed, Finished, Order
from attnd.errors import ServiceError
from attnd.refusals import refused
from attnd_kernels import InvalidRequest
from attnd_kernels.backends.base import Job
from attnd_kernels.dispatch import Dispatcher, is_out_of_memory

log = logging.getLogger(__name__)


class Staged(NamedTuple):
    order: Order
    job: Job
    seconds: float  # that its inputs took to reach the device


class Runner:
    """Belongs to one thread. `defer` takes an order whose kernel is not compiled yet."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        device: torch.device,
        arena: Arena,
        send: Callable[[Finished | Failed], None],
        defer: Callable[[Order, Job], None],
    ) -> None:
        self._dispatcher, self._device, self._memory = dispatcher, device, arena.memory
        self._send, self._defer = send, defer
        self._events = (_timing_event(), _timing_event()) if device.type == "cuda" else None

    def run(self, orders: Sequence[Order]) -> None:
        """Answers or defers every order. After a failure each suspect runs alone, to find whose it was."""
        for order in self._attempt(orders):
            self._attempt([order])

    def drop_if_abandoned(self, order: Order) -> bool:
        if not self._memory[order.ticket + ABANDONED]:
            return False
        self._send(Failed(order.ticket, ServiceError("timed_out", "the request was dropped before launch")))
        return True

    def _attempt(self, orders: Sequence[Order]) -> list[Order]:
        """Returns the orders that failed in company."""
        suspects: list[Order] = []

        def failed(involved: list[Order], error: Exception) -> None:
            self._exit_if_poisoned()
            if len(orders) > 1:
                log.warning("running %d requests one by one after %r", len(involved), error)
                suspects.extend(involved)
            else:
                self._send(Failed(orders[0].ticket, for_caller(error)))

        batches: dict[Hashable, list[Staged]] = {}
        for order in orders:
            if self.drop_if_abandoned(order):
                continue
            try:
                staged = self._stage(order)
            except Exception as error:
                failed([order], error)
                continue
            if self._dispatcher.is_compiled(staged.job):
                batches.setdefault(staged.job.batch_key, []).append(staged)
            else:
                self._defer(order, staged.job)

        for gathered in batches.values():
            if batch := [staged for staged in gathered if not self.drop_if_abandoned(staged.order)]:
                try:
                    self._send(self._launch(batch))
                except Exception as error:
                    failed([staged.order for staged in batch], error)
        return suspects

    def _stage(self, order: Order) -> Staged:
        began = time.perf_counter()
        inputs = self._load(order.inputs)
        seconds = time.perf_counter() - began
        return Staged(order, self._dispatcher.prepare(order.problem, inputs), seconds)

    def _load(self, slots: dict[str, Slot]) -> dict[str, torch.Tensor]:
        """One copy for all of a request's tensors; none on the CPU."""
        filled = [slot for slot in slots.values() if slot.size]
        if filled:
            first = min(slot.offset for slot in filled)
            count = max(slot.offset + slot.size for slot in filled) - first
            data = torch.frombuffer(self._memory, dtype=torch.uint8, count=count, offset=first)
            data = data.to(self._device)
        tensors = {}
        for name, slot in slots.items():
            dtype = getattr(torch, slot.dtype)
            if not slot.size:
                tensors[name] = torch.empty(slot.shape, dtype=dtype, device=self._device)
                continue
            start = slot.offset - first
            piece = data[start : start + slot.size]
            if piece.data_ptr() % 16 or start % dtype.itemsize:  # safetensors promises no alignment
                piece = piece.clone()
            tensors[name] = piece.view(dtype).view(slot.shape)
        return tensors

    def _launch(self, batch: list[Staged]) -> Finished:
        for staged in batch:
            self._memory[staged.order.ticket + LAUNCHED] = 1
        kernel_seconds = self._timed_run([staged.job for staged in batch])
        transfers = {}
        for order, job, seconds in batch:
            began = time.perf_counter()
            for name, slot in order.outputs.items():
                if slot.size:
                    self._host_tensor(slot).copy_(job.outputs[name])
            transfers[order.ticket] = seconds + time.perf_counter() - began
        return Finished(transfers, kernel_seconds, batch[0].job.backend)

    def _timed_run(self, jobs: list[Job]) -> float:
        if self._events is None:
            began = time.perf_counter()
            self._dispatcher.run(jobs)
            return time.perf_counter() - began
        start, end = self._events
        start.record()
        self._dispatcher.run(jobs)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def _host_tensor(self, slot: Slot) -> torch.Tensor:
        dtype = getattr(torch, slot.dtype)
        flat = torch.frombuffer(
            self._memory, dtype=dtype, count=slot.size // dtype.itemsize, offset=slot.offset
        )
        return flat.view(slot.shape)

    def _exit_if_poisoned(self) -> None:
        """After a CUDA fault every later call fails too, and only a new process recovers."""
        if self._device.type == "cuda":
            try:
                torch.cuda.synchronize(self._device)
            except Exception:
                log.exception("a CUDA fault has poisoned the engine")
                os._exit(1)


def for_caller(error: BaseException) -> ServiceError:
    """What to tell the caller whose request alone raised `error`."""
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
