"""Each load process records its timings, statuses and sampled responses. A `Result` joins them."""

import re
import statistics
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from attnd.bench.target import Check, error_text
from attnd.wire.tensors import Array

# Pseudo-statuses, recorded beside HTTP's.
NO_RESPONSE = 0  # the connection broke, or the wait timed out
NOT_SENT = 1  # an open loop ended before a connection was free for the request

SAMPLES = 32  # responses that each process checks, spread over the load; fewer if they are large
SAMPLE_BYTES = 32 << 20
TIMINGS = 2000  # how many of the latest Server-Timing headers are kept
GOOD = 200


@dataclass
class Record:
    """One entry for each request. Times are `time.monotonic()`, which all processes share."""

    due: "array[float]" = field(default_factory=lambda: array("d"))
    sent: "array[float]" = field(default_factory=lambda: array("d"))
    ended: "array[float]" = field(default_factory=lambda: array("d"))
    statuses: "array[int]" = field(default_factory=lambda: array("H"))
    timings: deque[bytes] = field(default_factory=lambda: deque(maxlen=TIMINGS))
    errors: dict[int, str] = field(default_factory=dict)  # the first error message for each status
    verdicts: list[str | None] = field(default_factory=list)


class Recorder:
    def __init__(self, start: float, seconds: float) -> None:
        self._record, self._seconds = Record(), seconds
        self._next_sample = start
        self._samples: list[tuple[Check, list[bytes]]] = []

    def wants_sample(self, now: float) -> bool:
        """Whether to check the next response. If so, it must be passed to `sample`, even if it fails."""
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


class Result:
    """Times are in seconds from the end of the warm-up. Requests that were due before it do not count."""

    def __init__(self, records: Sequence[Record], start: float, seconds: float) -> None:
        due, sent, ended, statuses = (
            np.concatenate([np.asarray(getattr(record, name)) for record in records])
            for name in ("due", "sent", "ended", "statuses")
        )
        counted = due >= start
        self.seconds = seconds
        self.due: Array = due[counted] - start
        self.latencies: Array = (ended - due)[counted]
        self.statuses: Array = statuses[counted]
        self.delays: Array = (sent - due)[counted & (statuses != NOT_SENT)]  # in the backlog

        # Throughput counts by completion time, since under overload responses come long after arrival.
        completed = ended[(statuses == GOOD) & (ended >= start)] - start
        in_time = int((completed <= seconds).sum())
        self.rate = in_time / seconds if in_time else len(completed) / float(completed.max(initial=seconds))

        self.errors = {status: text for record in records for status, text in record.errors.items()}
        self.checked = sum(len(record.verdicts) for record in records)
        self.wrong = [verdict for record in records for verdict in record.verdicts if verdict]
        self.stages = _median_stages([timing for record in records for timing in record.timings])

    @property
    def counts(self) -> dict[int, int]:
        """Requests by status, with HTTP's first."""
        found = dict(
            zip(*(part.tolist() for part in np.unique(self.statuses, return_counts=True)), strict=True)
        )
        return dict(sorted(found.items(), key=lambda item: (item[0] < GOOD, item[0])))

    def latency(self, percentile: float, status: int = GOOD) -> float:
        """In seconds; NaN if no response has that status."""
        latencies = self.latencies[self.statuses == status]
        return float(np.percentile(latencies, percentile)) if len(latencies) else float("nan")


def _median_stages(timings: Sequence[bytes]) -> dict[str, float]:
    stages = defaultdict(list)
    for timing in timings:
        for name, milliseconds in re.findall(rb"(\w+);dur=(\d+(?:\.\d+)?)", timing):
            stages[name.decode()].append(float(milliseconds) / 1000)
    return {name: statistics.median(seconds) for name, seconds in stages.items()}
