"""Servers that tests may harm, and work to harm them in. `faulty_engine` acts on a request's scale."""

import contextlib
import functools
import http.client
import json
import threading
import time
from collections import Counter

import torch

from attnd.ipc.allocator import ChunkHeap
from attnd.ipc.shared_state import FIRST_WORKER, SLOTS
from tests.service.caches import Pool, Step
from tests.service.harness import (
    Server,
    assert_error,
    assert_near,
    expected,
    pack,
    ports_of_callers,
    python_path,
    random_qkv,
    read_answer,
    read_to_end,
    request,
    tensors_of,
    wait_until,
)

NO_MEMORY_TO_PREPARE, NO_MEMORY_TO_RUN, RAISES, BLOCKS, CUDA_FAULT = 101, 102, 103, 104, 105
COMPILES_SLOWLY, FAILS_TO_COMPILE, FALLS_BACK, NO_MEMORY_TO_COMPILE = 106, 107, 108, 109
RUNS_LONG, HOLDS_THE_GIL, FILLS_THE_DEVICE, EMPTIES_THE_DEVICE = 110, 111, 112, 113
OUTLASTS_ITS_ESTIMATE = 114

TENSORS = random_qkv(20, dtype=torch.float16)
GOOD = pack(TENSORS)
WINDOW = 64 << 10  # of a reader that leaves a large answer in the server
_CODES = {429: "overloaded", 500: "engine_fault", 503: "unavailable"}


def fault(scale, dtype=torch.float16):
    return pack(random_qkv(20, dtype=dtype), scale=str(scale))


def assert_good(response):
    assert_near(tensors_of(response)["out"], expected(TENSORS))


@functools.cache
def long_job():
    """It runs in slices on any device, and they go on until `release` exists. Its `out` is all ones."""
    tensors = random_qkv(14_000, heads=1)
    return pack(tensors | {"v": torch.ones_like(tensors["v"])}, scale=str(RUNS_LONG))


def echo(megabytes, seed=0):
    """A body, and its `out` of that size, which takes next to no work: each row sees only its own key."""
    v = torch.randint(256, (megabytes, 1, 4096, 64), generator=torch.Generator().manual_seed(seed)).float()
    return pack({"q": torch.zeros_like(v), "k": torch.zeros_like(v), "v": v}, mask="t:0,0"), v


def assert_echoed(response, v):
    assert torch.equal(tensors_of(response)["out"].round(), v)


def faulty_server(folder, *flags, **keywords):
    return Server(*flags, PYTHONPATH=python_path("faulty_engine"), FAULTS=str(folder), **keywords)


@contextlib.contextmanager
def gated(server, folder):
    """For one test on a shared server: what blocks inside is released at the end."""
    server.wait_ready()
    for name in ("entered", "release"):
        (folder / name).unlink(missing_ok=True)
    try:
        yield server, folder
    finally:
        (folder / "release").touch()
    server.wait_idle()


def chunks_by_slot(server):
    heap = ChunkHeap(server.arena)
    return {slot: count for slot in range(FIRST_WORKER, SLOTS) if (count := len(heap.chunks_of(slot)))}


class Load:
    """A closed loop on each connection, with every answer checked. `statuses` counts a loss as None."""

    def __init__(self, server, connections):
        self.statuses, self._lock, self._ended = Counter(), threading.Lock(), threading.Event()
        self._callers = [server.threads.submit(self._call, *pair) for pair in enumerate(connections)]

    def __enter__(self):
        self.go_on()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self.wait_closed()

    def wait_closed(self):
        for caller in self._callers:
            caller.result(60)

    def wait_for(self, status, count):
        wait_until(lambda: self.statuses[status] >= count or any(map(_has_failed, self._callers)))

    def go_on(self):
        self.wait_for(200, self.statuses[200] + 20)

    def _call(self, seed, connection):
        tensors = random_qkv(10 + 7 * seed, seed=seed)
        sent, wanted = request(pack(tensors)), expected(tensors)
        with connection:
            while not self._ended.is_set():
                try:
                    connection.sendall(sent)
                    response = read_answer(connection)
                except (ConnectionError, http.client.IncompleteRead):
                    return self._count(None)
                if (status := response.status_code) == 200:
                    assert_near(tensors_of(response)["out"], wanted)
                else:
                    assert_error(response, status, _CODES[status])
                self._count(status)
                if response.headers.get("connection") == "close":
                    break
                self._ended.wait(0.002 if status == 200 else 0.05)
        return None

    def _count(self, status):
        with self._lock:
            self.statuses[status] += 1


def _has_failed(future):
    return future.done() and future.exception()


def lose_a_busy_worker(server, folder, harm):
    """It has an upload, an export, JSON being parsed and a job in the engine, and both workers have load."""
    victim, other = server.workers()
    pool = Pool(server)
    cache = pool.create(tokens=20_000)
    text = json.dumps({name: tensor.tolist() for name, tensor in random_qkv(200).items()}).encode()
    parsed = server.post(text)
    (body, _), offloads = echo(2), server.children("attnd.offload.main")
    with contextlib.ExitStack() as stack:
        its = [stack.enter_context(server.connect_to(victim, WINDOW)) for _ in range(4)]
        looping = [server.connect_to(worker) for worker in (victim, victim, other, other)]
        its[0].sendall(request(long_job()))
        wait_until((folder / "entered").exists)
        for offload in offloads:
            offload.suspend()
            stack.callback(offload.resume)
        with server.arriving(3):
            its[1].sendall(request(text))
            its[2].sendall(request(line=f"GET {cache.path}/export"))
            its[3].sendall(request(body[: 1 << 20], len(body)))
        slots, counters = chunks_by_slot(server), _counters(server)

        with Load(server, looping) as load:
            harm(victim)
            load.wait_for(None, 2)
            load.go_on()
        assert load.statuses.keys() == {200, None} and load.statuses[None] == 2
        assert [len(read_to_end(connection)) > 0 for connection in its] == [False, False, True, False]
        # The offload process has yet to write to one of its blocks.
        assert slots.keys() <= chunks_by_slot(server).keys() and server.metric("attnd_queue_requests") >= 4
        wait_until(lambda: len(set(server.workers()) - {victim, other}) == 1)

    server.wait_idle()
    assert len(slots.keys() - chunks_by_slot(server).keys()) == 1
    after = _counters(server)
    assert all(after[key] >= value for key, value in counters.items())
    assert after["attnd_worker_restarts_total",] == counters["attnd_worker_restarts_total",] + 1
    assert server.post(text).content == parsed.content
    cache.assert_described(cache.try_get())
    Step([cache], [1]).run()
    cache.delete()
    wait_all_serve(server)


def wait_all_serve(server):
    """A worker that has been started again takes a moment to get connections."""

    def all_serve():
        with contextlib.ExitStack() as stack:
            for _ in range(4):
                connection = stack.enter_context(server.connect())
                connection.sendall(request(GOOD))
                assert_good(read_answer(connection))
            return sum(bool(ports_of_callers(worker)) for worker in server.workers()) == 2 or time.sleep(0.1)

    wait_until(all_serve)


def _counters(server):
    counted = [sample for sample in server.samples() if sample.name.endswith(("_total", "_count", "_bucket"))]
    return {(sample.name, *sample.labels.values()): sample.value for sample in counted}
