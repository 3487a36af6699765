"""What one process notes about its requests while the load runs."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from attnd.bench.target import Check, error_text

# Beside HTTP's statuses.
NO_ANSWER = 0  # the connection broke, or the wait ran out
NOT_SENT = 1  # an open loop ended before a connection was free for it

SAMPLES = 32  # answers that a process checks, spread over the load; fewer if they are large
SAMPLE_BYTES = 32 << 20
TIMINGS = 2000  # the latest Server-Timing headers that it keeps


@dataclass
class Record:
    """Times are `time.monotonic()`, which all processes share."""

    due: "array[float]" = field(default_factory=lambda: array("d"))
    sent: "array[float]" = field(default_factory=lambda: array("d"))
    ended: "array[float]" = field(default_factory=lambda: array("d"))
    statuses: "array[int]" = field(default_factory=lambda: array("H"))
    timings: deque[bytes] = field(default_factory=lambda: deque(maxlen=TIMINGS))
    errors: dict[int, str] = field(default_factory=dict)  # the first sentence for each status
    verdicts: list[str | None] = field(default_factory=list)


class Recorder:
    def __init__(self, start: float, seconds: float) -> None:
        self._record, self._seconds = Record(), seconds
        self._next_sample = start
        self._samples: list[tuple[Check, list[bytes]]] = []

    def wants_sample(self, now: float) -> bool:
        """If so, the answer must go to `sample`, good or not."""
        if now < self._next_sample:
            return False
        self._next_sample = float("inf")
        return True

    def sample(self, check: Check, body: list[bytes] | None, sent: float) -> None:
        self._next_sample = sent
        if body is not None:
            self._samples.append((check, body))
            self._next_sample += self._seconds * max(1 / SAMPLES, sum(map(len, body)) / SAMPLE_BYTES)

    def note(self, due: float, sent: float, ended: float, status: int, timing: bytes = b"") -> None:
        record = self._record
        record.due.append(due)
        record.sent.append(sent)
        record.ended.append(ended)
        record.statuses.append(status)
        if timing:
            record.timings.append(timing)

    def note_error(self, status: int, body: list[bytes]) -> None:
        if status not in self._record.errors:
            self._record.errors[status] = error_text(b"".join(body))

    def finish(self) -> Record:
        """Checks the samples, now that nothing is being timed."""
        self._record.verdicts = [check(b"".join(body)) for check, body in self._samples]
        return self._record
