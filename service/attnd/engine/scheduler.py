"""Takes turns: a round of all the short orders that wait, then one piece of a long one."""

import logging
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from attnd.engine import tickets
from attnd.engine.arena import Arena
from attnd.engine.board import Board
from attnd.engine.cached import CachedAttention
from attnd.engine.caches import Caches
from attnd.engine.compute import Compute
from attnd.engine.flat import Arrival, caches_of, unflatten
from attnd.engine.keeper import Keeper
from attnd.engine.lines import Lines
from attnd.engine.messages import (
    ABANDONED,
    AnyOrder,
    CacheOrder,
    CommandOrder,
    Done,
    Failed,
    Finished,
    Order,
    Room,
)
from attnd.engine.pace import PACES
from attnd.engine.peers import Peer
from attnd.engine.pool import Pool
from attnd.engine.runner import ROUND_ORDERS, Runner, for_caller
from attnd.engine.store import Store
from attnd.engine.tasks import Computed, Launch, Steps, Task, Until, dropped
from attnd.errors import ServiceError
from attnd.logs import request_id
from attnd.metrics import Metrics
from attnd_kernels import InvalidRequest
from attnd_kernels.dispatch import Dispatcher

log = logging.getLogger(__name__)

LONG_AT_ONCE = 4  # long tasks that take turns. With more, all would end late.


class Scheduler:
    """`wake` is called, on any thread, when there is work for a `turn`; `compiled` after each compile."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        arena: Arena,
        pool: Pool,
        metrics: Metrics,
        wake: Callable[[], None],
        compiled: Callable[[], None],
    ) -> None:
        pace = PACES[dispatcher.device.type]
        self._memory, self._wake, self._lines = arena.memory, wake, Lines()
        self._metrics = metrics
        self._runner = runner = Runner(dispatcher, arena, pace.round_seconds)
        store = Store(pool, runner.is_idle, pace.piece_bytes)
        self.caches = Caches(store, self._lines.is_busy, Board(arena).post_caches)
        self._compute = Compute(dispatcher, arena, runner, store, compiled)
        self._cached = CachedAttention(dispatcher, arena, self._compute, self.caches)
        self._keeper = Keeper(arena, store, self.caches, self._compute.transfers, self._compute.regions)
        self._express = None
        if dispatcher.decodes:
            from attnd.engine.express import Express  # which imports Triton

            reach = self._compute.transfers.reach
            self._express = Express(
                dispatcher, arena, reach, runner, self.caches, self._lines.is_busy, metrics
            )

        self._tasks: dict[int, Task] = {}  # by ticket
        self._ready: deque[tuple[Task, Future[Any] | None]] = deque()
        self._paused: deque[Task] = deque()
        self._blocked: list[tuple[Task, Until]] = []
        self._computed: list[tuple[Task, Computed]] = []

    def has_work(self) -> bool:
        return bool(self._ready or self._paused) or any(until.is_true() for _, until in self._blocked)

    def receive(self, arrivals: list[Arrival]) -> None:
        for _, message, peer in self._express.run(arrivals) if self._express else arrivals:
            self._receive(unflatten(message), peer)

    def _receive(self, message: AnyOrder | Room, peer: Peer) -> None:
        if isinstance(message, Room):
            room = self._tasks[message.ticket].room
            assert room is not None
            if isinstance(message.outputs, ServiceError):
                room.set_exception(message.outputs)
            else:
                room.set_result(message.outputs)
            return
        task = self._tasks[message.ticket] = Task(message, peer, caches_of(message))
        if self._lines.join(task):
            self._ready.append((task, None))

    def abandon(self, peer: Peer) -> None:
        """All the orders of a process that has gone."""
        for task in self._tasks.values():
            if task.peer is peer:
                self._memory[task.order.ticket + ABANDONED] = 1
                if task.room and not task.room.done():
                    task.room.set_exception(dropped())

    def serves(self, peer: Peer) -> bool:
        return any(task.peer is peer for task in self._tasks.values())

    def turn(self) -> None:
        blocked, self._blocked = self._blocked, []
        for task, until in blocked:
            if until.is_true() and not self._runner.is_full():
                self._advance(task)
            else:
                self._blocked.append((task, until))
        for _ in range(ROUND_ORDERS):
            if not self._ready or self._runner.is_full():
                break
            task, future = self._ready.popleft()
            error = future.exception() if future else None
            self._advance(task, future.result() if future and not error else None, error)
            self._answer()
        self._launch()
        if self._paused:
            task = self._paused.popleft()
            self._advance(task, place=LONG_AT_ONCE - 1)
            self._launch()

    def _launch(self) -> None:
        self._answer()
        if self._runner.is_idle():
            return
        for tasks, outcome in self._runner.run():
            for task in tasks:
                if isinstance(outcome, Exception):
                    self._advance(task, None, outcome)
                else:
                    self._advance(task, outcome)
            self._answer()

    def _advance(
        self, task: Task, value: object = None, error: BaseException | None = None, place: int | None = None
    ) -> None:
        """Runs a task until it must wait. If it pauses, it gets that `place` in the line, or the last."""
        try:
            if task.steps is None:
                task.steps = self._start(task)
            wait = task.steps.throw(error) if error else task.steps.send(value)
        except StopIteration as end:
            if isinstance(end.value, Computed):
                self._computed.append((task, end.value))
            else:
                task.peer.send(Done(task.order.ticket, end.value))
            self._end(task)
        except Exception as failure:
            token = request_id.set(tickets.request_id(self._memory, task.order.ticket))
            self._fail(task, failure)
            request_id.reset(token)
            traceback.clear_frames(failure.__traceback__)  # they hold tensors
        else:
            if isinstance(wait, Launch):
                self._runner.add(task, wait)
            elif wait is None:
                self._paused.insert(len(self._paused) if place is None else place, task)
            elif isinstance(wait, Until):
                self._blocked.append((task, wait))
            else:
                wait.add_done_callback(lambda future: self._resume(task, future))

    def _resume(self, task: Task, future: Future[Any]) -> None:
        self._ready.append((task, future))
        self._wake()

    def _start(self, task: Task) -> Steps[Any]:
        order = task.order
        if isinstance(order, CommandOrder):
            return self._keeper.obey(order)
        if self._memory[order.ticket + ABANDONED]:
            raise dropped()
        if isinstance(order, CacheOrder):
            return self._cached.attend(task, order)
        return self._compute.attend(order) if isinstance(order, Order) else self._compute.merge(order)

    def _fail(self, task: Task, error: Exception) -> None:
        """The fault may be a neighbour's, as may the missing memory: so it first runs again alone."""
        if not isinstance(error, ServiceError | InvalidRequest):
            self._runner.exit_if_poisoned()
            if not task.alone and len(self._tasks) > 1 and not isinstance(task.order, CommandOrder):
                log.warning("running a request again, alone, after %r", error)
                task.alone, task.steps = True, None
                self._paused.append(task)
                return
        task.peer.send(Failed(task.order.ticket, for_caller(error)))
        self._end(task)

    def _end(self, task: Task) -> None:
        del self._tasks[task.order.ticket]
        for cache_id in task.caches:
            self.caches.touch(cache_id)
        for free in self._lines.leave(task):
            self._ready.append((free, None))

    def _answer(self) -> None:
        """All that have been computed since the last call are of one batch."""
        if not self._computed:
            return
        computed, self._computed = self._computed, []
        by_peer: dict[Peer, dict[int, float]] = {}
        for task, outcome in computed:
            by_peer.setdefault(task.peer, {})[task.order.ticket] = outcome.transfer_seconds
        _, kernel_seconds, backend, _ = computed[0][1]
        if backend:
            self._metrics.count_batch(backend, len(computed), sum([outcome.flops for _, outcome in computed]))
        for peer, transfers in by_peer.items():
            peer.send(tuple(Finished(transfers, kernel_seconds)))
