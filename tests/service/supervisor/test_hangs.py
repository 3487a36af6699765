"""A process that stands still is replaced, and one that is only slow is not."""

import time

import pytest
import torch

from tests.service.faults import (
    BLOCKS,
    GOOD,
    assert_good,
    fault,
    faulty_server,
    gated,
    long_job,
    lose_a_busy_worker,
)
from tests.service.harness import assert_error, assert_near, is_gone, tensors_of, wait_until

HANG_SECONDS = 3


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hangs")
    with faulty_server(folder, "--hang-seconds", str(HANG_SECONDS), keep_alive=False) as running:
        yield running, folder


@pytest.fixture
def wary(shared):
    with gated(*shared) as pair:
        yield pair


def is_ready(server):
    return server.http.get("/health/ready").is_success


def test_a_long_job_is_not_taken_for_hung(wary):
    server, folder = wary
    children, long = server.children(), server.post_later(long_job())
    wait_until((folder / "entered").exists)
    until = time.monotonic() + HANG_SECONDS + 0.5
    while time.monotonic() < until:
        assert_good(server.post(GOOD))
        time.sleep(0.1)
    (folder / "release").touch()
    out = tensors_of(long.result())["out"]
    assert_near(out, torch.ones_like(out, dtype=torch.float64))
    assert server.children() == children


@pytest.mark.slow
def test_a_frozen_worker_is_replaced(wary):
    lose_a_busy_worker(*wary, lambda worker: worker.suspend())


def test_a_frozen_engine_fails_readiness_and_then_is_replaced(wary):
    server, _ = wary
    with server.paused() as engine:
        waiting = server.post_later(GOOD)
        wait_until(lambda: not is_ready(server))
    assert_good(waiting.result())
    server.wait_ready()
    assert server.engine() == engine

    with server.paused():
        assert_error(server.post(GOOD), 503, "unavailable", "died before")
        wait_until(lambda: is_gone(engine))
    server.wait_ready()
    assert_good(server.post(GOOD))


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.float64, marks=pytest.mark.gpu)], ids=["loop", "side thread"]
)
@pytest.mark.slow
def test_an_engine_that_is_stuck_in_a_launch_is_replaced(wary, dtype):
    server, _ = wary
    restarts, stuck = server.metric("attnd_engine_restarts_total"), server.post_later(fault(BLOCKS, dtype))
    wait_until(lambda: not is_ready(server))
    assert_error(server.post(GOOD), 503, "unavailable")
    assert server.http.get("/health/live").status_code == 200
    assert_error(stuck.result(), 500, "engine_fault", "died")
    server.wait_ready()
    assert_good(server.post(GOOD))
    assert server.metric("attnd_engine_restarts_total") == restarts + 1
