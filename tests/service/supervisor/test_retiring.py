"""After SIGTERM, a replica may stay for its proxy and for its caches."""

import time

import pytest

from tests.service.harness import EXAMPLE, EXAMPLE_OUT, Server, assert_answer, assert_error, wait_until

SHAPE = {"kv_heads": 1, "head_dim": 2, "dtype": "float32"}


def retire(server):
    assert server.metric("attnd_ready") == 1
    server.process.terminate()
    wait_until(lambda: server.metric("attnd_ready") == 0)


def test_it_makes_no_caches_but_serves_its_own_until_they_end():
    with Server("--device", "cpu", "--workers", "1", "--drain-cache-seconds", "600") as server:
        cache = server.http.post("/v1/caches", json=SHAPE).json()["id"]
        retire(server)
        for path in "/health/ready", "/v2/health/ready":
            assert_error(server.http.get(path), 503, "unavailable", "shutting down")
        assert server.http.get("/health/live").status_code == 200
        assert_answer(server.post(EXAMPLE), out=EXAMPLE_OUT)
        assert_answer(server.post(EXAMPLE | {"caches": [cache]}), out=EXAMPLE_OUT)

        file = server.http.get(f"/v1/caches/{cache}/export").content
        assert_error(server.http.post("/v1/caches/import", content=file), 503, "unavailable", "no caches")
        assert_error(server.http.post("/v1/caches", json=SHAPE), 503, "unavailable", "no caches")
        fork = server.http.post(f"/v1/caches/{cache}/fork").json()["id"]
        assert server.metric("attnd_caches") == 2
        assert server.http.delete(f"/v1/caches/{cache}").status_code == 204
        time.sleep(0.2)
        assert server.http.get(f"/v1/caches/{fork}").json()["lengths"] == [2]
        assert server.http.delete(f"/v1/caches/{fork}").status_code == 204
        assert server.process.wait(30) == 0
        assert "will be lost" not in server.log()


@pytest.mark.slow
def test_it_gives_notice_and_then_leaves_at_the_deadline():
    flags = "--drain-notice-seconds", "2", "--drain-cache-seconds", "1"
    with Server("--device", "cpu", "--workers", "1", *flags) as server:
        server.http.post("/v1/caches", json=SHAPE)
        began = time.monotonic()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert time.monotonic() - began >= 2
        assert "1 caches are left, and will be lost" in server.log()
