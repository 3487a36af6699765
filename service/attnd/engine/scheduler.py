"""The scheduler. Each `step` has three parts.

1. On a GPU, the fast path runs the plain decode steps: q, k and v alone, with a few rows, on one cache.
2. A round: short requests are launched together, in batches.
3. A slice: one long request gets one launch, and then waits again.

Before those, the state folder's background tasks get a moment.

Every part is bounded by the clock, so the loop soon comes back to its sockets and its heartbeat, whatever
clients have asked for.
"""

import itertools
import logging
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from time import perf_counter, thread_time
from typing import Any

from attnd.engine.background import BackgroundTask
from attnd.engine.command_handler import CommandHandler
from attnd.engine.cost_model import COST_MODELS
from attnd.engine.execution.batch_runner import BatchRunner, error_for_client
from attnd.engine.execution.cached_attention import CachedAttention
from attnd.engine.execution.executor import Executor
from attnd.engine.execution.templates import PreparedRequestCache
from attnd.engine.fair_share import FairShare, TenantQueue
from attnd.engine.kv_cache.block_pool import BlockPool
from attnd.engine.kv_cache.cache import KVCache
from attnd.engine.kv_cache.manager import KVCacheManager
from attnd.engine.kv_cache.page_registry import PageRegistry
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import (
    PAUSE,
    Arrival,
    Computed,
    Enqueue,
    Launch,
    LaunchTimes,
    Task,
    TaskCoroutine,
    WaitUntil,
    cancelled,
)
from attnd.engine.tiers.assembly import Tiers
from attnd.errors import ServiceError
from attnd.ipc import request_flags
from attnd.ipc.arena import Arena
from attnd.ipc.channel import WorkerConnection
from attnd.ipc.commands import Delete
from attnd.ipc.messages import BatchFinished, CommandDone, OutputsResized, RequestFailed, RunCommand
from attnd.ipc.request_flags import CANCELLED, COMMITTING
from attnd.ipc.shared_state import SharedState
from attnd.logs import request_id
from attnd.metrics import Metrics
from attnd.settings import TierSettings
from attnd.tenants import ADMIN
from attnd_kernels import InvalidRequest
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.spec.cached import CachedProblem
from attnd_kernels.spec.problem import Problem

log = logging.getLogger(__name__)

LEAST_HOST_SECONDS = 0.012  # to start a lone tenant's requests, and again to prepare them: some 50 each
SWEEP_SECONDS = 0.05  # between two searches for waiting requests that have been cancelled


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
        tier_settings: TierSettings,
    ) -> None:
        self._costs = costs = COST_MODELS[dispatcher.device.type]
        self._memory, self._wake, self._metrics, shared = arena.memory, wake, metrics, SharedState(arena)
        self._tenants = FairShare(costs.round_seconds, shared.device_nanoseconds)
        self._templates = PreparedRequestCache()
        self._runner = runner = BatchRunner(dispatcher, arena, costs.round_seconds)
        registry = PageRegistry(pool, shared.cache_bytes)
        pool_manager = PoolManager(registry, runner.is_idle, costs.piece_bytes, shared.max_cache_bytes)
        self._caches = KVCacheManager(pool_manager, self._is_busy, shared)
        self.tiers = tiers = Tiers(tier_settings, pool_manager, self._caches, shared, metrics)
        self._background = [BackgroundTask(coroutine, wake) for coroutine in tiers.background]
        self._executor = executor = Executor(dispatcher, arena, runner, pool_manager, on_compiled)
        self._cached = CachedAttention(dispatcher, arena, executor, pool_manager, self._caches, tiers)
        self._commands = CommandHandler(
            arena, pool_manager, self._caches, tiers, executor.transfers, executor.regions
        )
        self._fast_path = None
        if dispatcher.decodes:
            from attnd.engine.execution.decode_fast_path import DecodeFastPath  # which imports Triton

            self._fast_path = DecodeFastPath(
                dispatcher, executor.transfers, runner, self._caches, self._templates, metrics
            )

        self._tasks: dict[int, Task] = {}  # by the offset of their flags
        self._numbers = itertools.count()
        self._resumed: deque[tuple[Task, Future[Any]]] = deque()  # which any thread adds to
        self._blocked: deque[tuple[Task, WaitUntil]] = deque()
        self._computed: list[tuple[Task, Computed]] = []  # whose workers have yet to be told
        self._swept_at = 0.0

    def has_work(self) -> bool:
        return (
            any(map(TenantQueue.has_work, self._tenants.busy.values()))
            or bool(self._resumed)
            or self._caches.is_expiry_due()
            or any(task.is_ready() for task in self._background)
            or any(until.is_true() for _, until in self._blocked)
        )

    def run_in_background(self, coroutine: TaskCoroutine[None]) -> None:
        self._background.append(BackgroundTask(coroutine, self._wake))

    def submit(self, arrivals: list[Arrival]) -> None:
        for tenant, run in itertools.groupby(arrivals, attrgetter("tenant")):
            if tenant != ADMIN:
                self._tenants.activate(tenant).arrivals += run
                continue
            for arrival in run:  # the admin deletes a cache as its owner
                owner = self._caches.owner_of(*ids) if (ids := arrival.request.caches) else ADMIN
                self._tenants.activate(owner).arrivals.append(arrival._replace(tenant=owner))

    def resized(self, reply: OutputsResized) -> None:
        resize = self._tasks[reply.flags].resize
        assert resize is not None
        if isinstance(reply.outputs, ServiceError):
            resize.set_exception(reply.outputs)
        else:
            resize.set_result(reply.outputs)

    def cancel_all(self, worker: WorkerConnection) -> None:
        for queue in self._tenants.busy.values():
            self._start_tasks([arrival for arrival in queue.arrivals if arrival.worker is worker])
            queue.arrivals = [arrival for arrival in queue.arrivals if arrival.worker is not worker]
        for flags, task in self._tasks.items():
            if task.worker is worker:
                self._memory[flags + CANCELLED] = 1
                if task.resize and not task.resize.done():
                    task.resize.set_exception(cancelled())

    def serves(self, worker: WorkerConnection) -> bool:
        return any(task.worker is worker for task in self._tasks.values())

    def step(self) -> None:
        while self._resumed:
            task, future = self._resumed.popleft()
            self._tenants.activate(task.tenant).ready.append((task, future))
        for background in self._background:
            if background.is_ready():
                background.step(self._costs.slice_seconds / 4)
        self._take_arrivals()
        self._caches.expire(self._costs.slice_seconds / 2)  # after the arrivals, which count as a use
        if self._tasks:
            self._drop_cancelled()
            self._unblock()
            self._run_round()
            self._run_slice()

    def _take_arrivals(self) -> None:
        """Of the tenants that are due. Plain decode steps run here, and the rest become tasks."""
        if not (self._tenants.busy and (queues := [each for each in self._tenants.due() if each.arrivals])):
            return
        if self._fast_path:
            self._start_tasks(self._fast_path.run(queues, self._tenants))
            return
        for queue in queues:
            self._start_tasks(queue.arrivals)
            queue.arrivals.clear()

    def _start_tasks(self, arrivals: list[Arrival]) -> None:
        for _, request, worker, tenant in arrivals:
            task = self._tasks[request.flags] = Task(request, worker, tenant, next(self._numbers))
            if (queue := self._tenants.activate(tenant)).by_cache.join(task):
                queue.ready.append((task, None))

    def _drop_cancelled(self) -> None:
        """Or they would hold their memory, and their caches, until their turn came."""
        if perf_counter() - self._swept_at < SWEEP_SECONDS:
            return
        until = perf_counter() + self._costs.slice_seconds
        for task in list(filter(self._is_abandoned, self._tasks.values())):
            queue = self._tenants.queues[task.tenant]
            if task.blockers:
                self._fail(task, cancelled())
            for waiting in queue.short, queue.long:
                if task in waiting:
                    self._advance(waiting.remove(task), cancelled())
            if perf_counter() > until:
                return
        self._swept_at = perf_counter()

    def _is_abandoned(self, task: Task) -> bool:
        request = task.request
        if not self._memory[request.flags + CANCELLED] or self._memory[request.flags + COMMITTING]:
            return False
        return not (isinstance(request, RunCommand) and isinstance(request.command, Delete))  # see `handle`

    def _unblock(self) -> None:
        until = perf_counter() + self._costs.slice_seconds
        for _ in range(len(self._blocked)):
            task, condition = entry = self._blocked.popleft()
            if self._is_abandoned(task):
                self._advance(task, cancelled())
            elif condition.is_true():
                self._advance(task)
            else:
                self._blocked.append(entry)
            if perf_counter() > until:
                break

    def _run_round(self) -> None:
        """Starts the ready tasks, which enqueue themselves. Then launches short ones together."""
        costs, runner, is_contended = self._costs, self._runner, self._tenants.is_contended()
        # A tenant with few connections has little waiting at a time, and gets its share only in short turns.
        device_turn = costs.turn_seconds if is_contended else costs.round_seconds
        host_turn = device_turn if is_contended else max(device_turn, LEAST_HOST_SECONDS)
        # By the thread's own clock, so that batches do not shrink just when the host is busiest.
        round_ends = thread_time() + costs.round_seconds
        for queue in self._tenants.due():
            until = thread_time() + host_turn
            while queue.ready and thread_time() < until:
                task, future = queue.ready.popleft()
                self._advance(task, (future.exception() or future.result()) if future else None)
                self._reply()
            until, full_at = thread_time() + host_turn, runner.seconds + device_turn
            while queue.short and runner.seconds < full_at and thread_time() < until and not runner.is_full():
                self._advance(queue.short.pop(), for_seconds=costs.slice_seconds / 2)
                self._reply()
            if is_contended and not runner.packs_jobs:  # nothing is gained by waiting for other tenants' jobs
                self._launch(device_turn)
            if runner.is_full() or thread_time() > round_ends:
                break
        self._launch()

    def _run_slice(self) -> None:
        for queue in self._tenants.due():
            if queue.long:
                self._advance(queue.long.pop(), for_seconds=self._costs.slice_seconds / 2)
                self._launch()
                return

    def _launch(self, max_seconds: float | None = None) -> None:
        self._reply()
        if self._runner.is_idle():
            return
        for tasks, outcome in self._runner.run(max_seconds or 2 * self._costs.round_seconds):
            if isinstance(outcome, LaunchTimes):  # each pays for the part that was estimated to be its own
                rate = sum(outcome) / sum([task.estimated_seconds for task in tasks])
                for task in tasks:
                    self._tenants.charge(task.tenant, rate * task.estimated_seconds)
            for task in tasks:
                self._advance(task, outcome)
            self._reply()

    def _advance(self, task: Task, value: object = None, for_seconds: float = 0) -> None:
        """Resumes a task with a value or an error. For `for_seconds`, it runs on past its pauses."""
        began = perf_counter()
        try:
            try:
                if task.coroutine is None:
                    task.coroutine = self._start(task)
                coroutine: Any = task.coroutine
                wait = coroutine.throw(value) if isinstance(value, BaseException) else coroutine.send(value)
                while wait is PAUSE and perf_counter() - began < for_seconds:
                    wait = next(coroutine)
            finally:
                seconds = perf_counter() - began
                task.spent_seconds += seconds
                self._tenants.charge(task.tenant, seconds)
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
            elif wait is PAUSE or isinstance(wait, Enqueue):
                self._enqueue(task, wait.seconds if wait else 0)
            elif isinstance(wait, WaitUntil):
                self._blocked.append((task, wait))
            else:
                wait.add_done_callback(lambda future: self._resume(task, future))

    def _enqueue(self, task: Task, estimated_seconds: float) -> None:
        """A task that outlasts its estimate counts as being as long as it has taken."""
        task.estimated_seconds = max(task.estimated_seconds, estimated_seconds)
        size = max(task.estimated_seconds, task.spent_seconds)
        queue = self._tenants.activate(task.tenant)
        (queue.long if size > self._costs.slice_seconds else queue.short).push(task, size, task.number)

    def _resume(self, task: Task, future: Future[Any]) -> None:
        self._resumed.append((task, future))
        self._wake()

    def _is_busy(self, cache: KVCache) -> bool:
        return cache.id in self._tenants.queues[cache.tenant].by_cache.busy_ids

    def _start(self, task: Task) -> TaskCoroutine[Any]:
        if isinstance(task.request, RunCommand):
            return self._commands.handle(task.request, task.tenant)
        if self._memory[task.request.flags + CANCELLED]:
            raise cancelled()
        request = self._templates.bind(task.request, task.tenant)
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
                self._enqueue(task, 2 * self._costs.slice_seconds)  # too long for a round
                return
        task.worker.send(RequestFailed(task.request.flags, error_for_client(error)))
        self._end(task)

    def _end(self, task: Task) -> None:
        del self._tasks[task.request.flags]
        for cache_id in task.request.caches:
            if (cache := self._caches.get(task.tenant, cache_id)) and not cache.is_recovered:
                cache.touch()  # a 404 is no use of it
        queue = self._tenants.activate(task.tenant)
        queue.ready += [(unblocked, None) for unblocked in queue.by_cache.leave(task)]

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
            worker.send(tuple(BatchFinished(transfer_seconds, outcome.kernel_seconds)))
