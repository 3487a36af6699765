"""One process's share of a load: its callers, and when they send."""

import asyncio
import random
import signal
from collections import deque
from collections.abc import Sequence
from time import monotonic

from attnd.bench.caller import Caller
from attnd.bench.recorder import NOT_SENT, Recorder
from attnd.bench.target import Target
from attnd.bench.workloads import Script

POLL_SECONDS = 0.02


class Driver:
    """A closed loop sends whenever a caller is ready. With a `rate`, requests arrive on their own."""

    def __init__(self, target: Target, scripts: Sequence[Script], rate: float | None) -> None:
        self._target, self._rate = target, rate
        self._callers = [Caller(target, script, self._on_ready) for script in scripts]
        self._idle: dict[Caller, None] = {}  # a set, in the order that they fell idle
        self._backlog: deque[float] = deque()  # when each request that waits for a caller was due
        self._random = random.Random()
        self._running = False

    async def connect(self) -> None:
        for caller in self._callers:  # one by one, as a burst would all be accepted by one worker
            await caller.connect()

    async def run(self, start: float, seconds: float) -> Recorder:
        """Begins at once. Until `start` it is the warm-up."""
        self._recorder, self._start, self._end = Recorder(start, seconds), start, start + seconds
        self._running = True
        for caller in self._callers:
            if caller.ready:
                self._on_ready(caller)
        if self._rate:
            # The event loop's timers count whole milliseconds, which would be added to every latency.
            asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, self._arrive, self._rate)
            self._next = monotonic() + self._random.expovariate(self._rate)
            self._arrive(self._rate)

        while not self._is_over():
            await asyncio.sleep(POLL_SECONDS)

        self._running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        for caller in self._callers:
            caller.close()
        now = monotonic()
        for due in self._backlog:
            self._recorder.note(due, now, now, NOT_SENT)
        return self._recorder

    def stop(self) -> None:
        """Ends the load now. Requests on their way are still waited for."""
        self._end = min(self._end, monotonic())

    def _is_over(self) -> bool:
        late = monotonic() - self._end
        return late > self._target.timeout or (late > 0 and not any(c.waiting for c in self._callers))

    def _on_ready(self, caller: Caller) -> None:
        if not self._running:
            return
        if monotonic() >= self._end:
            # A request can outlast the whole load. Each caller still gets one that counts.
            if not self._rate and caller.due < self._start:
                caller.send(self._recorder)
        elif not self._rate or caller.upkeep_is_next:
            caller.send(self._recorder)
        elif self._backlog:
            caller.send(self._recorder, self._backlog.popleft())
        else:
            self._idle[caller] = None

    def _arrive(self, rate: float) -> None:
        if not self._running:
            return
        now = min(monotonic(), self._end)
        while self._next <= now:
            self._backlog.append(self._next)
            self._next += self._random.expovariate(rate)
        while self._backlog and self._idle:
            caller = next(iter(self._idle))
            del self._idle[caller]
            if caller.ready:  # else its connection ended while it was idle
                caller.send(self._recorder, self._backlog.popleft())
        if self._next < self._end:
            signal.setitimer(signal.ITIMER_REAL, max(self._next - monotonic(), 1e-6))
