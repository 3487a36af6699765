"""One process's share of a load: its clients, and when they send."""

import asyncio
import random
import signal
from collections import deque
from collections.abc import Sequence
from time import monotonic

from attnd.bench.client import LoadClient
from attnd.bench.result import NOT_SENT, Recorder
from attnd.bench.target import Target
from attnd.bench.workloads import Script

POLL_SECONDS = 0.02


class Driver:
    """A closed loop sends whenever a client is ready. With a `rate`, arrivals are Poisson (open loop)."""

    def __init__(self, target: Target, scripts: Sequence[Script], rate: float | None) -> None:
        self._target, self._rate = target, rate
        self._clients = [LoadClient(target, script, self._on_ready) for script in scripts]
        self._idle: dict[LoadClient, None] = {}  # an ordered set: the longest idle first
        self._backlog: deque[float] = deque()  # the arrival times of requests that wait for a free client
        self._random = random.Random()
        self._running = False

    async def connect(self) -> None:
        for client in self._clients:  # one by one, as a burst would all be accepted by one worker
            await client.connect()

    async def run(self, start: float, seconds: float) -> Recorder:
        """Begins to send at once. The time before `start` is the warm-up."""
        self._recorder, self._start, self._end = Recorder(start, seconds), start, start + seconds
        self._running = True
        for client in self._clients:
            if client.ready:
                self._on_ready(client)
        if self._rate:
            # SIGALRM, since the event loop's timers round to milliseconds, which would add to latencies.
            asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, self._arrive, self._rate)
            self._next = monotonic() + self._random.expovariate(self._rate)
            self._arrive(self._rate)

        while not self._is_over():
            await asyncio.sleep(POLL_SECONDS)

        self._running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        for client in self._clients:
            client.close()
        now = monotonic()
        for due in self._backlog:
            self._recorder.note(due, now, now, NOT_SENT)
        return self._recorder

    def stop(self) -> None:
        """Stops sending now. Requests in flight are still awaited."""
        self._end = min(self._end, monotonic())

    def _is_over(self) -> bool:
        late = monotonic() - self._end
        return late > self._target.timeout or (late > 0 and not any(c.waiting for c in self._clients))

    def _on_ready(self, client: LoadClient) -> None:
        if not self._running:
            return
        if monotonic() >= self._end:
            # One request can outlast the whole load, so each client still sends one that is measured.
            if not self._rate and client.due < self._start:
                client.send(self._recorder)
        elif not self._rate or client.upkeep_is_next:
            client.send(self._recorder)
        elif self._backlog:
            client.send(self._recorder, self._backlog.popleft())
        else:
            self._idle[client] = None

    def _arrive(self, rate: float) -> None:
        if not self._running:
            return
        now = min(monotonic(), self._end)
        while self._next <= now:
            self._backlog.append(self._next)
            self._next += self._random.expovariate(rate)
        while self._backlog and self._idle:
            client = next(iter(self._idle))
            del self._idle[client]
            if client.ready:  # else its connection ended while it was idle
                client.send(self._recorder, self._backlog.popleft())
        if self._next < self._end:
            signal.setitimer(signal.ITIMER_REAL, max(self._next - monotonic(), 1e-6))
