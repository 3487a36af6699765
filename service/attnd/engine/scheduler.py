"""The scheduler. Each step runs a round of short requests in batches, then one slice of a long request."""

import logging
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from attnd.engine.command_handler import CommandHandler
from attnd.engine.cost_model import COST_MODELS
from attnd.engine.execution.batch_runner import ROUND_REQUESTS, BatchRunner, error_for_client
from attnd.engine.execution.cached_attention import CachedAttention
from attnd.engine.execution.executor import Executor
from attnd.engine.execution.templates import PreparedRequestCache
from attnd.engine.kv_cache.block_pool import BlockPool
from attnd.engine.kv_cache.manager import KVCacheManager
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import Arrival, Computed, Launch, Task, TaskCoroutine, WaitUntil, cancelled
from attnd.errors import ServiceError
from attnd.ipc import request_flags
from attnd.ipc.arena import Arena
from attnd.ipc.channel import WorkerConnection
from attnd.ipc.messages import BatchFinished, CommandDone, OutputsResized, RequestFailed, RunCommand
from attnd.ipc.request_flags import CANCELLED
from attnd.ipc.shared_state import CACHES, SharedState
from attnd.logs import request_id
from attnd.metrics import Metrics
from attnd_kernels import InvalidRequest
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.spec.cached import CachedProblem
from attnd_kernels.spec.problem import Problem

log = logging.getLogger(__name__)

LONG_AT_ONCE = 4  # long requests that share the device round-robin. With more, all of them would end late.


class PerCacheQueues:
    """Runs the requests on each cache in order. All queues share one order, so none can deadlock."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[Task]] = {}

    def is_busy(self, cache_id: str) -> bool:
        return cache_id in self._queues

    def join(self, task: Task) -> bool:
        """Returns whether the task may start now."""
        for cache_id in task.request.caches:
            queue = self._queues.setdefault(cache_id, deque())
            task.blockers += bool(queue)
            queue.append(task)
        return not task.blockers

    def leave(self, task: Task) -> Iterator[Task]:
        """Yields the tasks that may start now."""
        for cache_id in task.request.caches:
            queue = self._queues[cache_id]
            queue.popleft()
            if not queue:
                del self._queues[cache_id]
                continue
            queue[0].blockers -= 1
            if not queue[0].blockers:
                yield queue[0]


class Scheduler:
    """Any thread may call `wake`, when there is work for a `step`, and `on_compiled`, after a compile."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        arena: Arena,
        pool: BlockPool,
        metrics: Metrics,
        wake: Callable[[], None],
        on_compiled: Callable[[], None],
    ) -> None:
        costs = COST_MODELS[dispatcher.device.type]
        self._memory, self._wake, self._metrics = arena.memory, wake, metrics
        self._queues, self._templates = PerCacheQueues(), PreparedRequestCache()
        self._runner = runner = BatchRunner(dispatcher, arena, costs.round_seconds)
        pool_manager = PoolManager(pool, runner.is_idle, costs.piece_bytes)
        publish_count = partial(SharedState(arena).server.__setitem__, CACHES)
        self.caches = KVCacheManager(pool_manager, self._queues.is_busy, publish_count)
        self._executor = executor = Executor(dispatcher, arena, runner, pool_manager, on_compiled)
        self._cached = CachedAttention(dispatcher, arena, executor, self.caches)
        self._commands = CommandHandler(
            arena, pool_manager, self.caches, executor.transfers, executor.regions
        )
        self._fast_path = None
        if dispatcher.decodes:
            from attnd.engine.execution.decode_fast_path import DecodeFastPath  # which imports Triton

            self._fast_path = DecodeFastPath(
                dispatcher, executor.transfers, runner, self.caches, self._templates, metrics
            )

        self._tasks: dict[int, Task] = {}  # by the offset of their flags
        self._ready: deque[tuple[Task, Future[Any] | None]] = deque()  # new, or with a future that is done
        self._paused: deque[Task] = deque()  # long ones, between slices
        self._blocked: list[tuple[Task, WaitUntil]] = []
        self._computed: list[tuple[Task, Computed]] = []  # whose workers have yet to be told

    def has_work(self) -> bool:
        return bool(self._ready or self._paused) or any(until.is_true() for _, until in self._blocked)

    def submit(self, arrivals: list[Arrival]) -> None:
        for _, request, worker in self._fast_path.run(arrivals) if self._fast_path else arrivals:
            task = self._tasks[request.flags] = Task(request, worker)
            if self._queues.join(task):
                self._ready.append((task, None))

    def resized(self, reply: OutputsResized) -> None:
        resize = self._tasks[reply.flags].resize
        assert resize is not None
        if isinstance(reply.outputs, ServiceError):
            resize.set_exception(reply.outputs)
        else:
            resize.set_result(reply.outputs)

    def cancel_all(self, worker: WorkerConnection) -> None:
        for flags, task in self._tasks.items():
            if task.worker is worker:
                self._memory[flags + CANCELLED] = 1
                if task.resize and not task.resize.done():
                    task.resize.set_exception(cancelled())

    def serves(self, worker: WorkerConnection) -> bool:
        return any(task.worker is worker for task in self._tasks.values())

    def step(self) -> None:
        blocked, self._blocked = self._blocked, []
        for task, until in blocked:
            if until.is_true() and not self._runner.is_full():
                self._advance(task)
            else:
                self._blocked.append((task, until))
        for _ in range(ROUND_REQUESTS):
            if not self._ready or self._runner.is_full():
                break
            task, future = self._ready.popleft()
            self._advance(task, (future.exception() or future.result()) if future else None)
            self._reply()
        self._launch()
        if self._paused:
            self._advance(self._paused.popleft(), requeue_at=LONG_AT_ONCE - 1)
            self._launch()

    def _launch(self) -> None:
        self._reply()
        if self._runner.is_idle():
            return
        for tasks, outcome in self._runner.run():
            for task in tasks:
                self._advance(task, outcome)
            self._reply()

    def _advance(self, task: Task, value: object = None, requeue_at: int | None = None) -> None:
        """Resumes a task with a value or an error. If it pauses, it joins the long ones at `requeue_at`."""
        try:
            if task.coroutine is None:
                task.coroutine = self._start(task)
            resume: Any = task.coroutine.throw if isinstance(value, BaseException) else task.coroutine.send
            wait = resume(value)
        except StopIteration as end:
            if isinstance(end.value, Computed):
                self._computed.append((task, end.value))
            else:
                task.worker.send(CommandDone(task.request.flags, end.value))
            self._end(task)
        except Exception as failure:
            token = request_id.set(request_flags.request_id(self._memory, task.request.flags))
            self._fail(task, failure)
            request_id.reset(token)
            traceback.clear_frames(failure.__traceback__)  # they hold tensors
        else:
            if isinstance(wait, Launch):
                self._runner.add(task, wait)
            elif wait is None:  # PAUSE
                self._paused.insert(len(self._paused) if requeue_at is None else requeue_at, task)
            elif isinstance(wait, WaitUntil):
                self._blocked.append((task, wait))
            else:
                wait.add_done_callback(lambda future: self._resume(task, future))

    def _resume(self, task: Task, future: Future[Any]) -> None:
        self._ready.append((task, future))
        self._wake()

    def _start(self, task: Task) -> TaskCoroutine[Any]:
        if isinstance(task.request, RunCommand):
            return self._commands.handle(task.request)
        if self._memory[task.request.flags + CANCELLED]:
            raise cancelled()
        request = self._templates.bind(task.request)
        match request.template.problem:
            case CachedProblem() as cached:
                return self._cached.attend(task, request, cached)
            case Problem() as problem:
                return self._executor.attend(request, problem)
        return self._executor.merge(request)

    def _fail(self, task: Task, error: Exception) -> None:
        """An unexpected error may be the fault of another request in the batch, so it first retries alone."""
        if not isinstance(error, ServiceError | InvalidRequest):
            self._runner.exit_if_poisoned()
            if not task.is_retry and len(self._tasks) > 1 and not isinstance(task.request, RunCommand):
                log.warning("running a request again, alone, after %r", error)
                task.is_retry, task.coroutine = True, None
                self._paused.append(task)
                return
        task.worker.send(RequestFailed(task.request.flags, error_for_client(error)))
        self._end(task)

    def _end(self, task: Task) -> None:
        del self._tasks[task.request.flags]
        for cache_id in task.request.caches:
            self.caches.touch(cache_id)
        self._ready += [(unblocked, None) for unblocked in self._queues.leave(task)]

    def _reply(self) -> None:
        """Tells the workers of the requests computed since the last call, which are all of one batch."""
        if not self._computed:
            return
        computed, self._computed = self._computed, []
        by_worker: dict[WorkerConnection, dict[int, float]] = {}
        for task, outcome in computed:
            by_worker.setdefault(task.worker, {})[task.request.flags] = outcome.transfer_seconds
            self._metrics.count_path(outcome.path)
        if outcome.backend:
            self._metrics.count_batch(outcome.backend, len(computed), sum(each.flops for _, each in computed))
        for worker, transfer_seconds in by_worker.items():
            worker.send(BatchFinished(transfer_seconds, outcome.kernel_seconds))
