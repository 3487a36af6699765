"""Keeps the orders for one cache in their order of arrival."""

from collections import deque

from attnd.engine.tasks import Task


class Lines:
    """All lines are in one order, so tasks that need several caches never wait for each other in a ring."""

    def __init__(self) -> None:
        self._lines: dict[str, deque[Task]] = {}

    def is_busy(self, cache_id: str) -> bool:
        return cache_id in self._lines

    def join(self, task: Task) -> bool:
        """Whether it may start."""
        for cache_id in task.caches:
            if line := self._lines.get(cache_id):
                line.append(task)
                task.ahead += 1
            else:
                self._lines[cache_id] = deque([task])
        return not task.ahead

    def leave(self, task: Task) -> list[Task]:
        """Those that may start now."""
        free = []
        for cache_id in task.caches:
            line = self._lines[cache_id]
            line.popleft()
            if not line:
                del self._lines[cache_id]
                continue
            line[0].ahead -= 1
            if not line[0].ahead:
                free.append(line[0])
        return free
