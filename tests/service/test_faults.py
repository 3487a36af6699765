"""Failures inside the engine, and of the engine. `faulty_engine` injects them by a request's scale."""

import os
from pathlib import Path

import pytest
import torch

from tests.service.harness import (
    Server,
    assert_error,
    assert_near,
    expected,
    pack,
    random_qkv,
    tensors_of,
    wait_until,
)

NO_MEMORY_TO_PREPARE, NO_MEMORY_TO_RUN, RAISES, BLOCKS, CUDA_FAULT = 101, 102, 103, 104, 105
COMPILES_SLOWLY, FAILS_TO_COMPILE, FALLS_BACK, NO_MEMORY_TO_COMPILE = 106, 107, 108, 109

TENSORS = random_qkv(20, dtype=torch.float16)
GOOD = pack(TENSORS)


def fault(scale, dtype=torch.float16):
    return pack(random_qkv(20, dtype=dtype), scale=str(scale))


def assert_good(response):
    assert_near(tensors_of(response)["out"], expected(TENSORS))


def faulty_server(folder, **keywords):
    paths = [str(Path(__file__).with_name("faulty_engine")), os.environ.get("PYTHONPATH")]
    return Server(PYTHONPATH=os.pathsep.join(filter(None, paths)), FAULTS=str(folder), **keywords)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with faulty_server(folder) as running:
        yield running, folder


@pytest.fixture
def faulty(shared):
    server, folder = shared
    server.wait_ready()
    for name in ("entered", "release"):
        (folder / name).unlink(missing_ok=True)
    yield server, folder
    (folder / "release").touch()
    server.wait_queued(0)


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


@pytest.mark.gpu
def test_a_cuda_fault_restarts_the_engine(faulty):
    server, _ = faulty
    poisoned = server.engine()
    assert_error(server.post(fault(CUDA_FAULT)), 500, "engine_fault", "died")
    server.wait_ready()
    assert server.engine() != poisoned
    assert_good(server.post(GOOD))


def test_a_dead_codec_process_is_replaced(faulty):
    server, _ = faulty
    request = {name: tensor.tolist() for name, tensor in random_qkv(200).items()}
    first = server.post(request)
    (codec,) = server.children("codec_process")
    codec.suspend()
    (lost,) = server.pile_up([request])
    codec.kill()
    assert_error(lost.result(), 429, "overloaded", "JSON")
    assert (first.status_code, server.post(request).content) == (200, first.content)


def test_repeated_failure_to_start_ends_the_server(tmp_path):
    (tmp_path / "broken").touch()
    with faulty_server(tmp_path, ready=False) as server:
        assert_error(server.http.get("/health/ready"), 503, "unavailable")
        assert server.process.wait(30) == 1
        assert "failed to start 3 times" in server.log()
