"""Several HTTP workers make one server, and it outlives any of them."""

import contextlib
import time

import psutil

from tests.service.caches import Pool, Step, assert_intact
from tests.service.faults import GOOD, Load, assert_good, echo, lose_a_busy_worker, wait_all_serve
from tests.service.harness import (
    assert_error,
    ports_of_callers,
    read_answer,
    request,
    wait_until,
)


@contextlib.contextmanager
def one_to_each(server, count):
    """Connections that take turns among the workers."""
    workers = server.workers()
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(server.connect_to(workers[n % len(workers)])) for n in range(count)]


def test_a_burst_of_connections_is_spread_evenly(fragile):
    server, _ = fragile
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(400)]
        for connection in connections:
            connection.sendall(request(line="GET /health/live"))
        assert all(read_answer(connection).status_code == 200 for connection in connections)
        first, second = (len(ports_of_callers(worker)) for worker in server.workers())
    assert first + second >= 400 and abs(first - second) <= 4


def test_each_worker_reports_the_metrics_of_all(fragile):
    server, _ = fragile
    line = 'attnd_requests_total{route="/v1/attention",status="200"}'
    sums = "attnd_batch_requests_sum", "attnd_stage_duration_seconds_count"
    before = server.metric("attnd_requests_total", route="/v1/attention", status="200")
    batched, stages = map(server.metric, sums)
    with one_to_each(server, 4) as connections, Load(server, connections) as load:
        load.go_on()
    (answered,) = load.statuses.values()
    assert [*map(server.metric, sums)] == [batched + answered, stages + 6 * answered]
    with one_to_each(server, 2) as connections:
        for connection in connections:
            connection.sendall(request(line="GET /metrics"))
            assert f"{line} {float(before + answered)}\n" in read_answer(connection).text


def test_the_bound_on_requests_holds_across_workers(fragile):
    server, _ = fragile
    with one_to_each(server, 18) as connections:
        with server.paused():
            with server.arriving(16):
                for connection in connections[:16]:
                    connection.sendall(request(GOOD))
            for connection in connections[16:]:
                connection.sendall(request(GOOD))
                assert_error(read_answer(connection), 429, "overloaded", "16 requests")
        for connection in connections[:16]:
            assert_good(read_answer(connection))


def test_the_bound_on_bytes_holds_across_workers(fragile):
    server, _ = fragile
    with one_to_each(server, 2) as (first, second):
        first.sendall(request(declared=250_000_000))
        server.wait_queued(1)
        second.sendall(request(declared=250_000_000))
        assert_error(read_answer(second), 429, "overloaded", "400000000")


def test_calls_on_one_cache_keep_their_order_across_workers(fragile):
    server, _ = fragile
    with Pool(server) as pool, one_to_each(server, 8) as connections:
        cache = pool.create()
        steps = [Step([cache], [3]) for _ in connections]
        with server.paused():
            for step, connection in zip(steps, connections, strict=True):
                with server.arriving(1):
                    connection.sendall(request(step.body()))
        for step, connection in zip(steps, connections, strict=True):
            step.accept(read_answer(connection))
        assert_intact(cache)


def test_a_killed_worker_harms_only_its_own_callers(fragile):
    lose_a_busy_worker(*fragile, lambda worker: worker.kill())


def test_the_server_outlives_all_its_workers(fragile):
    server, _ = fragile
    with Pool(server) as pool:
        cache, (body, _), launched = pool.create(tokens=5), echo(1), server.metric("attnd_batch_requests_sum")
        with server.paused(), one_to_each(server, 2) as connections:
            with server.arriving(2):
                connections[0].sendall(request(Step([cache], [3]).body()))
                connections[1].sendall(request(body))
            for worker in (killed := server.workers()):
                worker.suspend()
                wait_until(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
            untaken = server.threads.submit(server.http.get, "/health/live")
            time.sleep(0.2)
            for worker in killed:
                worker.kill()
            assert untaken.result().status_code == 200
            wait_until(lambda: len(set(server.workers()) - set(killed)) == 2)
            # The engine may yet write to their blocks.
            assert server.metric("attnd_queue_requests") == 2
        server.wait_idle()
        # It reads the orders before it finds that their links have closed, so they may have run.
        assert server.metric("attnd_batch_requests_sum") - launched <= 2
        assert cache.try_get().json()["lengths"] in ([5], [8])
    wait_all_serve(server)
