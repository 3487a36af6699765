"""Each tenant's waiting requests, and the even sharing of the engine's time among the tenants.

It is fair queueing by virtual time: a tenant may run while it is not far ahead of the busy tenant that has
had the least. A tenant that was idle starts level with the others, so it cannot save up time.
"""

from collections import deque
from collections.abc import Iterator, MutableSequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter
from time import perf_counter
from typing import Any

from attnd.engine.task import Arrival, Task
from attnd.ipc.work_queue import WorkQueue

CONTENTION_SECONDS = 0.25  # how long a tenant counts as busy after its last request


class PerCacheQueues:
    """Runs the requests on each cache in order. All queues share one order, so none can deadlock."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[Task]] = {}
        self.busy_ids = self._queues.keys()

    def join(self, task: Task) -> bool:
        """Returns whether the task may start now."""
        for cache_id in task.request.caches:
            queue = self._queues.setdefault(cache_id, deque())
            task.blockers += bool(queue)
            queue.append(task)
        return not task.blockers

    def leave(self, task: Task) -> Iterator[Task]:
        """Yields the tasks that may start now. A cancelled task may leave from the middle of a queue."""
        for cache_id in task.request.caches:
            queue = self._queues[cache_id]
            was_first = queue[0] is task
            queue.remove(task)
            if not queue:
                del self._queues[cache_id]
            elif was_first:
                queue[0].blockers -= 1
                if not queue[0].blockers:
                    yield queue[0]


@dataclass(slots=True, eq=False)
class TenantQueue:
    """A request moves from `arrivals`, perhaps through `by_cache`, to `ready`, then `short` or `long`."""

    tenant: int
    arrivals: list[Arrival] = field(default_factory=list)
    by_cache: PerCacheQueues = field(default_factory=PerCacheQueues)
    # Ready for the host: new tasks, and those whose future is done. Each runs only up to its next wait.
    ready: deque[tuple[Task, Future[Any] | None]] = field(default_factory=deque)
    short: WorkQueue[Task] = field(default_factory=WorkQueue)  # tasks that wait for a round
    long: WorkQueue[Task] = field(default_factory=WorkQueue)  # and those that wait for a slice
    virtual_seconds: float = 0

    def has_work(self) -> bool:
        return bool(self.arrivals or self.ready or self.short or self.long)


class FairShare:
    """A tenant may be `lead_seconds` ahead. `nanoseconds` gains each tenant's time, for the metrics."""

    def __init__(self, lead_seconds: float, nanoseconds: MutableSequence[int] | memoryview) -> None:
        self._lead_seconds, self._nanoseconds = lead_seconds, nanoseconds
        self.queues = [TenantQueue(tenant) for tenant in range(len(nanoseconds))]
        self.busy: dict[int, TenantQueue] = {}  # all that have work, and some that had it lately
        self._least_seconds = 0.0
        self._last_tenant, self._contended_until = 0, 0.0

    def activate(self, tenant: int) -> TenantQueue:
        """The tenant's queue, to which the caller adds work."""
        if (queue := self.busy.get(tenant)) is None:
            queue = self.busy[tenant] = self.queues[tenant]
            queue.virtual_seconds = max(queue.virtual_seconds, self._least_seconds - self._lead_seconds)
        return queue

    def due(self) -> list[TenantQueue]:
        """The tenants that may run now, the least served first."""
        queues = [queue for queue in self.busy.values() if queue.has_work()]
        if len(queues) < len(self.busy):
            self.busy = {queue.tenant: queue for queue in queues}
        if not queues:
            return queues
        if len(queues) > 1:
            queues.sort(key=attrgetter("virtual_seconds"))
        least = queues[0].virtual_seconds
        self._least_seconds = max(self._least_seconds, least)
        return [queue for queue in queues if queue.virtual_seconds <= least + self._lead_seconds]

    def charge(self, tenant: int, seconds: float) -> None:
        self.queues[tenant].virtual_seconds += seconds
        self._nanoseconds[tenant] += int(seconds * 1e9)
        if tenant != self._last_tenant:
            self._last_tenant, self._contended_until = tenant, perf_counter() + CONTENTION_SECONDS

    def is_contended(self) -> bool:
        """Whether several tenants have run lately."""
        return perf_counter() < self._contended_until
