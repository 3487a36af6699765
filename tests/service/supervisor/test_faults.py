"""Failures inside the engine, and of the engine."""

import pytest
import torch

from tests.service.caches import Pool
from tests.service.faults import (
    BLOCKS,
    COMPILES_SLOWLY,
    CUDA_FAULT,
    EMPTIES_THE_DEVICE,
    FAILS_TO_COMPILE,
    FALLS_BACK,
    FILLS_THE_DEVICE,
    GOOD,
    NO_MEMORY_TO_COMPILE,
    NO_MEMORY_TO_PREPARE,
    NO_MEMORY_TO_RUN,
    RAISES,
    Load,
    assert_echoed,
    assert_good,
    echo,
    fault,
    faulty_server,
    gated,
)
from tests.service.harness import assert_error, random_qkv, wait_until


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with faulty_server(folder) as running:
        yield running, folder


@pytest.fixture
def faulty(shared):
    with gated(*shared) as pair:
        yield pair


@pytest.mark.parametrize(
    ("scale", "status", "code"),
    [
        (NO_MEMORY_TO_PREPARE, 429, "overloaded"),
        (NO_MEMORY_TO_RUN, 429, "overloaded"),
        (NO_MEMORY_TO_COMPILE, 429, "overloaded"),
        (RAISES, 500, "engine_fault"),
        (FAILS_TO_COMPILE, 500, "engine_fault"),
    ],
)
def test_one_failure_does_not_fail_its_batch(faulty, scale, status, code):
    server, _ = faulty
    with server.paused() as engine:
        before, failing, after = server.pile_up([GOOD, fault(scale), GOOD])
    assert_error(failing.result(), status, code)
    assert_good(before.result())
    assert_good(after.result())
    assert server.engine() == engine


@pytest.mark.slow
def test_a_common_kernel_that_does_not_load_fails_only_its_own_requests(tmp_path):
    (tmp_path / "broken_kernel").touch()
    with faulty_server(tmp_path) as server:
        server.wait_ready()
        engine = server.engine()
        for _ in range(2):
            response = server.post(fault(1, torch.float64))
            assert_error(response, 500, "engine_fault")
            assert "kernel for this request's dtype, head size and options did not load" in response.text
            assert_good(server.post(GOOD))
        assert server.engine() == engine


def test_a_compile_delays_only_its_own_requests(faulty):
    server, folder = faulty
    slow = [server.post_later(fault(COMPILES_SLOWLY)) for _ in range(2)]
    wait_until((folder / "entered").exists)
    assert_good(server.post(GOOD))
    assert not any(future.done() for future in slow)
    (folder / "release").touch()
    assert [future.result().status_code for future in slow] == [200, 200]


@pytest.mark.gpu
def test_float64_does_not_hold_up_the_gpu(faulty):
    server, folder = faulty
    slow = server.post_later(fault(BLOCKS, torch.float64))
    wait_until((folder / "entered").exists)
    assert_good(server.post(GOOD))
    assert not slow.done()
    (folder / "release").touch()
    assert slow.result().status_code == 200


def test_a_fallback_shows_in_info_and_metrics(faulty):
    server, _ = faulty
    assert server.post(fault(FALLS_BACK)).status_code == 200
    info = server.http.get("/v1/info").json()
    assert (info["backend"], info["fallback"]) == ("portable", "told to")
    assert server.metric("attnd_build_info", backend="portable") == server.metric("attnd_build_info") == 1


def test_the_engine_dies_and_comes_back(faulty):
    server, folder = faulty
    restarts = server.metric("attnd_engine_restarts_total")
    running = server.post_later(fault(BLOCKS))
    wait_until((folder / "entered").exists)
    waiting = server.pile_up([GOOD] * 3)
    server.engine().kill()

    assert_error(running.result(), 500, "engine_fault")
    for future in waiting:
        assert_error(future.result(), 503, "unavailable")
    assert_error(server.http.get("/health/ready"), 503, "unavailable")
    assert_error(server.post(GOOD), 503, "unavailable")
    assert server.http.get("/health/live").status_code == 200

    server.wait_ready()
    assert_good(server.post(GOOD))
    assert server.metric("attnd_engine_restarts_total") == restarts + 1
    assert server.metric("attnd_queue_bytes") == 0


def test_the_engine_is_killed_under_load(faulty):
    server, _ = faulty
    cache = Pool(server).create(tokens=5)
    with Load(server, [server.connect() for _ in range(6)]) as load:
        server.engine().kill()
        load.wait_for(503, 6)
        server.wait_ready()
        load.go_on()
    assert load.statuses.keys() <= {200, 500, 503} and load.statuses[500] <= 6
    cache.assert_gone()
    assert server.metric("attnd_cache_bytes") == 0


@pytest.mark.gpu
def test_a_full_device_refuses_only_what_does_not_fit(faulty):
    server, _ = faulty
    (large, out), engine = echo(20), server.engine()
    assert server.post(fault(FILLS_THE_DEVICE)).status_code == 200
    try:
        with server.paused():
            before, failing, after = server.pile_up([GOOD, large, GOOD])
        assert_error(failing.result(), 429, "overloaded", "memory")
        assert_good(before.result())
        assert_good(after.result())
    finally:
        assert server.post(fault(EMPTIES_THE_DEVICE)).status_code == 200
    assert_echoed(server.post(large), out)
    assert server.engine() == engine


@pytest.mark.gpu
def test_a_cuda_fault_restarts_the_engine(faulty):
    server, _ = faulty
    poisoned = server.engine()
    assert_error(server.post(fault(CUDA_FAULT)), 500, "engine_fault", "died")
    server.wait_ready()
    assert server.engine() != poisoned
    assert_good(server.post(GOOD))


def test_a_dead_offload_process_is_replaced(faulty):
    server, _ = faulty
    request = {name: tensor.tolist() for name, tensor in random_qkv(200).items()}
    first = server.post(request)
    (offload,) = server.children("attnd.offload.main")
    offload.suspend()
    (lost,) = server.pile_up([request])
    offload.kill()
    assert_error(lost.result(), 429, "overloaded", "JSON")
    assert (first.status_code, server.post(request).content) == (200, first.content)


def test_repeated_failure_to_start_ends_the_server(tmp_path):
    (tmp_path / "broken").touch()
    with faulty_server(tmp_path, "--workers", "1", ready=False) as server:
        assert server.process.wait(120) == 1
        assert "the engine failed to start 3 times" in server.log()


@pytest.mark.slow
def test_workers_that_cannot_start_end_the_server(tmp_path):
    (tmp_path / "broken_worker").touch()
    with faulty_server(tmp_path, "--workers", "1", ready=False) as server:
        assert server.process.wait(120) == 1
        assert "a worker failed to start 3 times" in server.log() and "ZeroDivisionError" in server.log()
