"""The limits and the API key, each on a server that sets it."""

import http.client
import json

import pytest
import torch

from tests.service.harness import (
    CACHE_BYTES,
    EXAMPLE,
    EXAMPLE_OUT,
    Server,
    assert_answer,
    assert_error,
    pack,
    random_qkv,
    wait_until,
)

KEY = "s3cret-key"


@pytest.fixture(scope="module")
def small():
    flags = [
        "--max-body-bytes",
        "200000",
        "--max-flops",
        "1e8",
        "--max-queue-requests",
        "4",
        "--replica",
        "tiny",
    ]
    with Server(*flags, ATTND_DEVICE="cpu", ATTND_MAX_QUEUE_BYTES="150000", ATTND_API_KEY=KEY) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running


def test_info_shows_the_flags(small):
    response = small.http.get("/v1/info")
    assert response.headers["x-attnd-replica"] == "tiny"
    assert response.json()["limits"] == {
        "max_body_bytes": 200_000,
        "max_json_bytes": 200_000,
        "max_flops": 10**8,
        "max_queue_bytes": 150_000,
        "max_queue_requests": 4,
        "cache_bytes": CACHE_BYTES,
    }


@pytest.mark.parametrize("header", ["", KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer"])
def test_the_key_guards_all_but_health_metrics_and_docs(small, header):
    headers = {"authorization": header}
    response = small.post(EXAMPLE, headers=headers)
    assert_error(response, 401, "unauthorized", "Authorization")
    assert response.headers["www-authenticate"] == "Bearer"
    for path in ("/v1/info", "/v1/explain?sq=1&sk=1", "/nothing"):
        assert_error(small.http.get(path, headers=headers), 401, "unauthorized")
    for path in ("/health/live", "/health/ready", "/metrics", "/docs", "/openapi.json"):
        assert small.http.get(path, headers=headers).status_code == 200
    assert KEY not in response.text + small.log()


def test_openapi_names_the_key(small):
    paths = small.http.get("/openapi.json").json()["paths"]
    assert "security" in paths["/v1/attention"]["post"] and "401" in paths["/v1/info"]["get"]["responses"]
    assert "security" not in paths["/health/live"]["get"]


def test_the_body_limit_is_exact(small):
    fits = json.dumps(EXAMPLE).encode().ljust(200_000)
    for wrap in (bytes, lambda body: iter([body[:70_000], body[70_000:]])):  # with a length, and chunked
        assert_answer(small.post(wrap(fits)), out=EXAMPLE_OUT)
        assert_error(small.post(wrap(fits + b" ")), 413, "too_large", "--max-body-bytes")


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
def test_a_refusal_reaches_a_client_that_is_still_sending(small, connection):
    headers = {"authorization": f"Bearer {KEY}", "connection": connection}
    for body, status in [(bytes(30_000_000), 413), (json.dumps(EXAMPLE), 200), (b"{", 400)]:
        client = http.client.HTTPConnection("127.0.0.1", small.port, timeout=30)
        client.request("POST", "/v1/attention", body, headers)
        answer = client.getresponse()
        assert (answer.status, "error" in json.load(answer)) == (status, status != 200)
        client.close()


def test_a_small_request_with_a_large_answer(small):
    tensors = random_qkv(300, heads=1, dim=1)
    assert small.attend(tensors)["out"].shape == (1, 1, 300, 1)
    assert_error(
        small.post(pack(tensors, return_probs="true")), 413, "too_large", "probs", "--max-body-bytes"
    )

    body = pack(random_qkv(150, heads=1, dim=1), return_probs="true")
    assert small.post(body).status_code == 200
    assert_error(small.post(body, headers={"accept": "application/json"}), 413, "too_large", "as JSON")


def test_only_visible_pairs_count_as_work(small):
    tensors = random_qkv(1000, heads=1, dim=1)
    assert_error(small.post(pack(tensors)), 413, "too_large", "256000000 flops", "--max-flops")
    assert small.post(pack(tensors, mask="t:10,0")).status_code == 200


def test_the_queue_is_bounded_in_requests(small):
    with small.paused():
        admitted = small.pile_up([EXAMPLE] * 4)
        assert_error(small.post(EXAMPLE), 429, "overloaded", "4 requests")
        assert small.http.get("/health/ready").status_code == 200
    for future in admitted:
        assert_answer(future.result(), out=EXAMPLE_OUT)
    assert_answer(small.post(EXAMPLE), out=EXAMPLE_OUT)


def test_the_queue_is_bounded_in_bytes_but_a_lone_request_fits(small):
    large = pack(random_qkv(120))
    large_answer = pack(random_qkv(200, heads=1, dim=1), return_probs="true")
    assert len(large) > 150_000 > 50 * len(large_answer)
    with small.paused():
        # It holds more than the part of the queue that is kept for small requests.
        (waiting,) = small.pile_up([json.dumps(EXAMPLE).encode() + b" " * 20_000])
        for body in (large, large_answer):
            assert_error(small.post(body), 429, "overloaded", "150000")
    assert_answer(waiting.result(), out=EXAMPLE_OUT)
    for body in (large, large_answer):
        small.wait_queued(0)
        assert small.post(body).status_code == 200
    wait_until(lambda: small.metric("attnd_queue_bytes") == 0)


@pytest.mark.parametrize(
    ("start", "declared"), [(b"", 2**30 + 1), (b'{"q": [[1, ', 2**28 + 1)], ids=["any", "JSON"]
)
def test_a_body_past_the_default_limits_is_refused_before_it_is_sent(server, start, declared):
    with server.open_request(start, declared) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    "shape", [[2**22 + 1, 1, 0, 1], [0, 2**40, 2**40, 1], [0, 1, 2**40, 1], [2**70, 1, 0, 1]]
)
def test_huge_empty_shapes(server, shape):
    tensor = {"dtype": "float32", "shape": shape, "data": []}
    assert_error(server.post(dict.fromkeys("qkv", tensor)), 413, "too_large", "q ")


def test_float64_has_the_cpus_work_limit(server):
    body = pack(random_qkv(140_000, heads=1, dim=1, dtype=torch.float64))
    assert_error(server.post(body), 413, "too_large", str(2**42))
