"""What a load measured, over all of its processes."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from attnd.bench.recorder import NOT_SENT, Record
from attnd.wire.tensors import Array

GOOD = 200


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
        self.delays: Array = (sent - due)[counted & (statuses != NOT_SENT)]  # before the request left

        # By when they ended, since under overload answers come long after they were due.
        answered = ended[(statuses == GOOD) & (ended >= start)] - start
        in_time = int((answered <= seconds).sum())
        self.rate = in_time / seconds if in_time else len(answered) / float(answered.max(initial=seconds))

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
        """NaN if no answer has that status."""
        latencies = self.latencies[self.statuses == status]
        return float(np.percentile(latencies, percentile)) if len(latencies) else float("nan")


def _median_stages(timings: Sequence[bytes]) -> dict[str, float]:
    stages = defaultdict(list)
    for timing in timings:
        for name, milliseconds in re.findall(rb"(\w+);dur=(\d+(?:\.\d+)?)", timing):
            stages[name.decode()].append(float(milliseconds) / 1000)
    return {name: statistics.median(seconds) for name, seconds in stages.items()}
