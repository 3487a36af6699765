"""A bystander decodes and checks every answer, first alone and then beside hostile clients."""

import contextlib
import http.client
import multiprocessing
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
import psutil

from attnd.bench import caches
from attnd.bench.target import Target, error_text
from attnd.bench.workloads import Heads, Script
from benchmarks.neighbours import errands
from benchmarks.serving.rig import mb, ms
from benchmarks.serving.servers import Server, metrics

HEADS, TOKENS = Heads(32, 8, 128), 512
THINK_SECONDS = 0.002  # between two steps, as for the rest of a model's layer
CLIENTS = 3  # hostile processes
P99_RISE_SECONDS = {"cuda": 0.010, "cpu": 0.250}
# What the docs allow over an idle server's memory, besides the budgets.
ENGINE_SPARE_BYTES, OFFLOAD_SPARE_BYTES = 1 << 30, 350 << 20


class Bystander:
    def __init__(self, target: Target, script: Script) -> None:
        self._target, self._requests = target, cycle(script)
        self.faults: list[str] = []

    def decode(self, seconds: float) -> list[float]:
        """Returns each step's seconds. It ends at the first fault."""
        latencies, until = [], time.monotonic() + seconds
        with socket.create_connection(self._target.address, 60) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while time.monotonic() < until and not self.faults:
                request = next(self._requests)
                sent, began = b"".join([self._target.head(request), *request.body]), time.perf_counter()
                connection.sendall(sent)
                with http.client.HTTPResponse(connection) as response:
                    response.begin()
                    body = response.read()
                if response.status != 200:
                    self.faults.append(f"the bystander got {response.status}: {error_text(body)}")
                elif request.check:
                    latencies.append(time.perf_counter() - began)
                    self.faults += filter(None, [request.check(body)])
                time.sleep(THINK_SECONDS)
        return latencies


@contextlib.contextmanager
def watching_memory(server: Server) -> Iterator[list[int]]:
    samples, ended = [server.memory()], threading.Event()

    def watch() -> None:
        while not ended.wait(1):
            with contextlib.suppress(psutil.Error):  # an offload process has just been killed
                samples.append(server.memory())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        ended.set()
        watcher.join()


def measure(
    server: Server,
    keys: Sequence[str],
    device: str,
    seconds: float,
    seed: int,
    budget: int,
    names: Sequence[str],
) -> list[str]:
    """Prints the figures and returns the faults. `keys` are the bystander's and the hostile clients'."""
    quiet, loud = (replace(server.target, api_key=key) for key in keys)
    with caches.filled(quiet, HEADS, TOKENS, 1) as filled, multiprocessing.Pool(CLIENTS) as clients:
        bystander = Bystander(quiet, *caches.steps(HEADS, filled))
        bystander.decode(1)
        alone = bystander.decode(min(seconds / 5, 10))
        with watching_memory(server) as memory:
            shared = time.monotonic() + seconds, 8 if device == "cuda" else 1, names
            running = clients.starmap_async(
                errands.run, [(loud, seed * CLIENTS + n, *shared) for n in range(CLIENTS)]
            )
            beside = bystander.decode(seconds)
            counts = running.get(120)
    done = sum((errands_done for errands_done, _ in counts), Counter[str]())
    statuses = sum((its_statuses for _, its_statuses in counts), Counter[int]())

    faults, counted = bystander.faults, metrics(server.target)
    faults += [f"{name} is {n}" for name in counted if "restarts" in name and (n := counted[name])]
    faults += [f"the hostile clients got {statuses[s]} x {s}" for s in (400, 422, 500, 503) if statuses[s]]
    print(f"Errands in {seconds:g} s: {dict(done)}\nTheir statuses: {dict(sorted(statuses.items()))}")
    for name, latencies in ("alone", alone), ("beside them", beside):
        figures = ", ".join(f"p{p} {ms(np.percentile(latencies or [0], p))}" for p in (50, 99, 99.9, 100))
        print(f"The bystander {name}: {len(latencies):,} steps checked; {figures}")
    rise, most = np.percentile(beside or [0], 99) - np.percentile(alone or [0], 99), P99_RISE_SECONDS[device]
    print(f"Its p99 rose by {ms(rise)}; at most {ms(most)}: {'met' if rise <= most else 'MISSED'}")
    spare = ENGINE_SPARE_BYTES + OFFLOAD_SPARE_BYTES * len(server.processes("attnd.offload.main"))
    growth = max(memory) - memory[0]
    print(f"Host memory rose by {mb(growth)}, with budgets of {mb(budget)} and {mb(spare)} allowed besides")
    return faults + (["the memory passed its bound"] if growth > budget + spare else [])
