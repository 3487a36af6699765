"""Starts a server and soaks it. Exits with 1 on a wrong answer, on growth, or if anything is left behind."""

import argparse
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import orjson
import torch

from attnd.bench.target import BenchRequest, Target
from benchmarks.serving.servers import PORT, Server, metrics, wait_ready
from benchmarks.soak import gauges, stateful, stateless
from benchmarks.soak.client import SoakClient

WEIGHTS: dict[Callable[[SoakClient], None], int] = {
    stateless.attend: 60,
    stateless.large: 1,
    stateless.resident: 5,
    stateless.merge: 5,
    stateless.mistake: 8,
    stateless.hurry: 8,
    stateless.leave: 5,
    stateful.generate: 5,
    stateful.forget: 3,
}
SAMPLES = 200  # at most
READY_SECONDS, SETTLE_SECONDS = 900, 30


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of load, after a warm-up (600)")
    parser.add_argument("--device", default="auto", help="the server's (auto)")
    parser.add_argument("--workers", default="2", help="the server's (2)")
    parser.add_argument("--callers", type=int, default=6, help="connections (6)")
    parser.add_argument("--pause", type=float, default=0.02, help="seconds between a caller's errands (0.02)")
    asked = parser.parse_args()
    torch.set_num_threads(1)

    flags = "--port", PORT, "--device", asked.device, "--workers", asked.workers, "--cache-bytes", "5e8"
    with Server("attnd", ["attnd", "serve", *flags]) as server:
        wait_ready([server], READY_SECONDS)
        if not server.ready:
            sys.exit(1)
        if faults := soak(server.target, asked.seconds, asked.callers, asked.pause):
            sys.exit("\n".join(["The server's log ends:", server.log_tail(), "FAILED", *faults]))
    print("\nNo wrong answer, no growth, and nothing left behind.")


def soak(target: Target, seconds: float, count: int, pause: float) -> list[str]:
    """Returns the faults. The first wrong answer ends it."""
    info = orjson.loads(target.call(BenchRequest(path="/v1/info", method="GET")))
    callers, ended = [SoakClient(target.address, seed) for seed in range(count)], threading.Event()
    errands: list[str] = []
    samples: list[gauges.Sample] = []

    def keep_calling(client: SoakClient) -> None:
        while not ended.wait(pause):
            (errand,) = client.choose.choices(list(WEIGHTS), list(WEIGHTS.values()))
            errand(client)
            errands.append(errand.__name__)

    with ThreadPoolExecutor(count) as threads:
        for errand in WEIGHTS:  # all at once, so that the server's pools reach their size
            list(threads.map(errand, callers))
        futures, began = [threads.submit(keep_calling, client) for client in callers], time.monotonic()
        try:
            while not wait(futures, max(seconds / SAMPLES, 0.5), FIRST_EXCEPTION).done:
                samples.append(gauges.take_sample(target, info["device"] != "cpu"))
                if time.monotonic() - began >= seconds:
                    break
        finally:
            ended.set()
        spent = time.monotonic() - began
    faults = [repr(error) for future in futures if (error := future.exception())]

    statuses = sum((client.statuses for client in callers), Counter[int]())
    print(f"{spent:.0f} s on {info['device']} ({info['backend']}), {count} callers")
    print(f"{statuses.total()} answers checked, by status: {dict(sorted(statuses.items()))}")
    print(f"errands: {dict(Counter(errands).most_common())}")
    return faults + (gauges.report_growth(samples) if samples else []) + _left_behind(target)


def _left_behind(target: Target) -> list[str]:
    names = "cache_bytes", "queue_bytes", "queue_requests", "engine_restarts_total", "worker_restarts_total"
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        found = metrics(target)
        faults = [f"attnd_{name} ends at {value}" for name in names if (value := found[f"attnd_{name}"])]
        if not faults or time.monotonic() > deadline:
            return faults
        time.sleep(0.1)


if __name__ == "__main__":
    main()
