"""No client's valid requests stop the engine or starve another's. The tests check order, and not time."""

import contextlib
import json
import random
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
import torch

from attnd.ipc.commands import MAX_REGIONS
from attnd.settings import usable_cores
from tests.service.caches import Pool, Step, assert_intact
from tests.service.faults import (
    GOOD,
    OUTLASTS_ITS_ESTIMATE,
    assert_good,
    fault,
    faulty_server,
    gated,
    long_job,
    wait_all_serve,
)
from tests.service.harness import (
    assert_error,
    environment,
    is_gone,
    pack,
    random_qkv,
    read_answer,
    request,
    tensors_of,
    wait_until,
)

QUEUE_BYTES = 256 << 20
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a CPU runs a batch's jobs one by one")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neighbours")
    flags = "--max-queue-bytes", str(QUEUE_BYTES), "--shared-memory", "system", "--stall-seconds", "600"
    with faulty_server(folder, *flags, keep_alive=False) as running:
        yield running, folder
        assert running.metric("attnd_engine_restarts_total") == 0
        assert "Traceback" not in running.log()


@pytest.fixture
def server(shared):
    with gated(*shared) as (running, _):
        yield running


def head_size_1():
    tensors = {name: torch.ones(16384, 1).half() for name in "qkv"} | {"sink_logits": torch.zeros(1)}
    return pack(tensors, mask="b:3,0", bias="alibi", softcap="30", return_lse="true")


def tiny_sequences():
    lengths = random.Random(0).choices(range(1, 17), k=256)
    tensors = {name: torch.ones(sum(lengths), 1, 8).half() for name in "qkv"}
    return pack(tensors, layout="thd", q_lens=json.dumps(lengths), mask="causal")


def queue_ms(response):
    assert response.status_code == 200, response.text
    return float(re.search(r"queue;dur=([\d.]+)", response.headers["server-timing"])[1])


@on_cpu
@pytest.mark.parametrize("make", [head_size_1, tiny_sequences])
def test_work_with_few_flops_and_many_parts_goes_in_slices_behind_a_small_request(server, make):
    launches = server.metric("attnd_batch_requests_count")
    with server.paused():
        hostile, (small,) = server.pile_up([make()] * 8), server.pile_up([GOOD])
    assert_good(small.result())
    assert queue_ms(small.result()) < sorted(queue_ms(future.result()) for future in hostile)[2]
    assert server.metric("attnd_batch_requests_count") - launches == 9


@on_cpu
def test_a_round_ends_by_the_clock_when_the_estimates_are_wrong(server):
    launches = server.metric("attnd_batch_requests_count")
    with server.paused():
        futures = server.pile_up([fault(OUTLASTS_ITS_ESTIMATE)] * 12)
    assert len({tensors_of(future.result())["out"].numpy().tobytes() for future in futures}) == 1
    assert server.metric("attnd_batch_requests_count") - launches >= 6


def test_medium_work_gets_its_turn_among_any_number_of_long_requests(shared, server):
    with Pool(server) as pool, contextlib.ExitStack() as stack:
        deep, long = pool.create(1, layers=32), pool.create(16384, kv_heads=8, head_dim=128, v_head_dim=128)
        for _ in range(6):  # they go on until their connections close
            stack.enter_context(server.open_request(long_job()))
        server.wait_queued(6)
        wait_until((shared[1] / "entered").exists)
        file = server.http.get(f"{deep.path}/export").content
        imported = server.http.post("/v1/caches/import", content=file).json()
        pool.paths.add(path := f"/v1/caches/{imported['id']}")
        assert server.http.get(f"{path}/export").content == file
        Step([long], [1]).run()
        Step([long], [40], group=1).run()
        assert server.metric("attnd_queue_requests") == 6


def test_cancelled_work_leaves_the_queue_without_waiting_for_its_turn(shared, server):
    with server.open_request(long_job()):
        wait_until((shared[1] / "entered").exists)
        longer = pack(random_qkv(100_000, heads=1, dim=8), timeout_ms="300")
        for future in [server.post_later(longer) for _ in range(4)]:
            assert future.result().status_code in (200, 504)
        server.wait_queued(1)


@pytest.mark.parametrize(
    "sizes", [[1 << 30], [QUEUE_BYTES // 4 - 4096] * 4, [1 << n for n in range(27, 9, -1)] * 2]
)
def test_small_requests_have_room_beside_any_uploads(server, sizes):
    with Pool(server) as pool, contextlib.ExitStack() as stack:
        cache = pool.create(5)
        for size in sizes:
            held = server.metric("attnd_queue_requests") + server.metric("attnd_requests_total", status="429")
            stack.enter_context(server.open_request(GOOD[:100], size))
            wait_until(
                lambda held=held: (
                    server.metric("attnd_queue_requests")
                    + server.metric("attnd_requests_total", status="429")
                    > held
                )
            )
        assert server.metric("attnd_queue_bytes") > 0.7 * QUEUE_BYTES
        for _ in range(5):
            Step([cache], [1]).run()
        assert server.http.get(f"{cache.path}/export").status_code == 200


@on_cpu
@pytest.mark.parametrize(
    ("kv_heads", "forks"),
    [(8, 3), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 3), (8, 32)])],
)
def test_a_step_copies_a_bounded_part_of_its_cache(server, kv_heads, forks):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) << 10

    folder = Path(f"/proc/{server.engine().pid}")
    with Pool(server) as pool:
        cache = pool.create(kv_heads=kv_heads, head_dim=128, v_head_dim=128)
        for _ in range(4):  # 195 MB
            cache.append(95_000 // kv_heads)
        steps = [Step([cache.fork()], [1], group=1) for _ in range(forks)]
        (folder / "clear_refs").write_text("5")
        before = peak()
        responses = server.post_together([step.body() for step in steps])
        assert peak() - before < 300e6  # whole, one step's copy is 390 MB
        steps[0].accept(responses[0])


@pytest.fixture(scope="module")
def text():
    return json.dumps({name: tensor.tolist() for name, tensor in random_qkv(40).items()}).encode()


@contextlib.contextmanager
def parsers_held(server, text):
    """Every offload process stands still inside, each with a request, and more requests wait."""
    count = min(max(usable_cores() // 2, 2), 8)
    while len(processes := server.children("attnd.offload.main")) < count:
        assert {each.status_code for each in server.post_together([text] * 2 * count)} == {200}
    server.wait_idle()
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.suspend()
            stack.callback(lambda process=process: is_gone(process) or process.resume())
        with server.arriving(count + 4):
            connections = [stack.enter_context(server.open_request(text)) for _ in range(count + 4)]
        yield connections


def test_json_of_clients_that_left_is_not_parsed(server, text):
    with parsers_held(server, text) as connections:
        for connection in connections:
            connection.close()
        server.wait_idle()  # which those that are held could never reach by parsing
    assert server.post(text).status_code == 200


def test_a_deadline_holds_while_json_waits_for_a_parser(server, text):
    late = text[:-1] + b', "timeout_ms" : 2e2}'
    with parsers_held(server, text):
        assert_error(server.post(late), 504, "timed_out", "timeout_ms is 200")
        assert_error(server.post(text, params={"timeout_ms": 150}), 504, "timed_out", "timeout_ms is 150")
        wanting_json = server.post(
            pack(random_qkv(2000)), params={"timeout_ms": 2000}, headers={"accept": "application/json"}
        )
        assert_error(wanting_json, 504, "timed_out", "timeout_ms is 2000")


def test_a_deadline_holds_during_an_upload_and_the_rest_harms_nobody(server):
    body, line = pack(random_qkv(2000)), "POST /v1/attention?timeout_ms=200"
    with server.connect() as connection:
        connection.sendall(request(body[: 1 << 20], len(body), line))
        assert_error(read_answer(connection), 504, "timed_out", "timeout_ms is 200")
        server.wait_idle()
        wanted = server.post(body).content
        with server.paused():  # the same blocks now hold other requests
            futures = server.pile_up([body] * 2)
            connection.sendall(bytes(len(body) - (1 << 20)) + request(line="GET /health/live"))
            assert read_answer(connection).status_code == 200
        assert [future.result().content for future in futures] == [wanted] * 2


def test_parsing_counts_against_the_queue(server):
    rows = json.dumps([[0.5] * 64] * 15_000).encode()
    body = b'{"mask": "b:0,0", "q": %b, "k": %b, "v": %b}' % (rows, rows, rows)
    assert 5 * len(body) < QUEUE_BYTES / 2 < QUEUE_BYTES < 22 * len(body)
    with server.open_request(GOOD[:100], 1 << 20):
        server.wait_queued(1)
        assert_error(server.post(body), 429, "overloaded", f"needs {17 * len(body)} more bytes")
    with server.open_request(GOOD[:100], len(GOOD)):  # beside a small one it counts as alone
        wait_until(lambda: 0 < server.metric("attnd_queue_bytes") < 1 << 20)
        assert server.post(body).status_code == 200


@pytest.mark.parametrize("forks", [100, pytest.param(2200, marks=pytest.mark.slow)])
def test_forks_of_many_layers_step_together(server, forks):
    with Pool(server) as pool:
        bystander, before = pool.create(5), server.metric("attnd_caches")
        deep = pool.create(layers=1024, kv_heads=1, head_dim=8, v_head_dim=8)
        bodies = [Step([deep], [1], layer=layer).body() for layer in range(1024)]
        for first in range(0, 1024, 128):
            assert {each.status_code for each in server.post_together(bodies[first : first + 128])} == {200}
        with server.connect() as connection:
            ids = []
            for _ in range(forks):
                connection.sendall(request(line=f"POST {deep.path}/fork"))
                ids.append(read_answer(connection).json()["id"])
        tensors = {name: torch.ones(forks, 1, 1, 8).half() for name in "qkv"}
        assert tensors_of(server.post(pack(tensors, caches=json.dumps(ids))))["out"].shape == (forks, 1, 1, 8)
        for future in [server.threads.submit(server.http.delete, f"/v1/caches/{each}") for each in ids]:
            assert future.result().status_code == 204
        assert server.metric("attnd_caches") == before + 1
        assert_intact(bystander)


def test_the_most_regions_and_a_worker_that_restarts(server):
    path = Path(f"/dev/shm/attnd-test-{uuid.uuid4().hex}")
    path.write_bytes(bytes(16))
    body = json.dumps({"key": path.name, "byte_size": 16}).encode()
    try:
        with server.connect() as connection:
            for number in range(MAX_REGIONS + 1):
                connection.sendall(
                    request(body, line=f"POST /v2/systemsharedmemory/region/r{number}/register")
                )
                response = read_answer(connection)
                assert (response.status_code == 200) == (number < MAX_REGIONS)
        assert_error(response, 507, "cache_full", "1024 regions")
        victim, survivor = server.workers()
        with server.connect_to(survivor) as connection:
            path_of = "POST /v2/systemsharedmemory/region/r1023/{}".format
            connection.sendall(request(line=path_of("unregister")))
            assert read_answer(connection).status_code == 200
            descriptors = server.engine().num_fds()
            psutil.Process(server.process.pid).suspend()  # so that it starts no worker yet
            try:
                victim.kill()
                wait_until(lambda: server.engine().num_fds() < descriptors)
                connection.sendall(
                    request(body, line=path_of("register"))
                )  # it takes the victim's descriptor
                assert read_answer(connection).status_code == 200
            finally:
                psutil.Process(server.process.pid).resume()
        wait_until(lambda: len(set(server.workers()) - {victim}) == 2)
        wait_all_serve(server)
        assert len(server.http.get("/v2/systemsharedmemory/status").json()) == MAX_REGIONS
    finally:
        server.http.post("/v2/systemsharedmemory/unregister")
        path.unlink()


def test_the_short_form_of_the_hostile_benchmark(pytestconfig):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = [
        sys.executable,
        "-m",
        "benchmarks.neighbours",
        "hostile",
        "--seconds",
        "12",
        "--device",
        device,
    ]
    command += ["--seed", "1"]
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"beside them: [1-9][\d,]* steps checked", result.stdout)


def test_a_stalled_import_counts_its_header(server):
    with server.connect() as connection:
        connection.sendall(request((1 << 20).to_bytes(8, "little") + b"{", 1 << 21, "POST /v1/caches/import"))
        wait_until(lambda: server.metric("attnd_queue_bytes") == 1 << 20)


def test_calls_that_wait_on_a_busy_cache_are_dropped_with_their_clients(shared, server):
    with Pool(server) as pool:
        cache = pool.create(5, kv_heads=1, dtype="float32")
        line = f"POST /v1/attention?caches={quote(json.dumps([cache.id]))}"
        with server.connect() as busy:
            busy.sendall(request(long_job(), line=line))
            wait_until((shared[1] / "entered").exists)
            for _ in range(3):
                assert_error(Step([cache], [1]).send(timeout_ms=50), 504, "timed_out")
            server.wait_queued(1)
            with server.connect() as leaving, server.arriving(1):
                leaving.sendall(request(b'{"length": 1}', line=f"POST {cache.path}/truncate"))
            server.wait_queued(1)
        assert_intact(cache)


def test_a_worker_that_dies_with_its_last_requests_unread_leaves_no_cache_busy(server):
    with Pool(server) as pool:
        cache, (victim, _) = pool.create(5), server.workers()
        unknown = [f"{cache.id}{'x' * 500}{n}" for n in range(2000)]  # a message that takes several reads
        large = pack({"q": torch.zeros(2000, 1, 1, 8)}, caches=json.dumps(unknown))
        with server.connect_to(victim) as first, server.connect_to(victim) as second, server.paused():
            with server.arriving(1):  # only the engine knows the shape of probs, and must ask the worker
                first.sendall(request(Step([cache], [1], return_probs=True).body()))
            with server.arriving(1):
                second.sendall(request(large))
                time.sleep(1)  # for its parse
            victim.kill()
            wait_until(lambda: is_gone(victim))
        wait_until(lambda: len(set(server.workers()) - {victim}) == 2)
        server.wait_idle()
        assert_intact(cache)
        wait_all_serve(server)
