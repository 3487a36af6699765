"""Headers, routes, info and metrics."""

import http.client
import io
import json
import re
import socket
import tomllib
from concurrent.futures import wait

import httpx
import numpy as np
import psutil
import pytest
import torch

from tests.service.harness import (
    CACHE_BYTES,
    EXAMPLE,
    EXAMPLE_OUT,
    assert_answer,
    assert_error,
    pack,
    random_qkv,
    read_answer,
    request,
    wait_until,
)

STAGES = ["receive", "decode", "queue", "transfer", "kernel", "encode"]


def test_unknown_routes_and_methods(server):
    for path in ("/v1/attentions", "/v1/attention/", "/redoc", "/%0d%0ax"):
        assert_error(server.http.post(path, json=EXAMPLE), 404, "not_found", "/docs")
    for method, path, allowed in [
        ("GET", "/v1/attention", "POST"),
        ("POST", "/v1/info", "GET, HEAD"),
        ("PUT", "/v1/caches/a.b", "GET, DELETE"),
        ("GET", "/v1/caches/import", "POST"),
    ]:
        response = server.http.request(method, path)
        assert_error(response, 405, "invalid_request", method, allowed)
        assert response.headers["allow"] == allowed


@pytest.mark.parametrize("form", ["small", "large", "chunked"])
def test_an_offer_of_http2_is_declined_and_the_body_is_read(server, form):
    """Java's HttpClient makes the offer by default, and curl with --http2."""
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}
    body = json.dumps(EXAMPLE).encode() + b" " * (1 << 20) * (form == "large")
    for _ in range(2):  # on one connection
        sent = iter([body[:9], body[9:]]) if form == "chunked" else body
        assert_answer(server.post(sent, headers=offer), out=EXAMPLE_OUT)
    assert server.http.get("/health/ready", headers=offer).status_code == 200


def exchange(server, request):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(request)
        with http.client.HTTPResponse(connection) as answer:
            answer.begin()
            return httpx.Response(answer.status, headers=answer.getheaders(), content=answer.read())


@pytest.mark.parametrize(
    "head",
    [
        b"GET /v1/explain?mask=b:1, 0&sq=2&sk=2 HTTP/1.1",
        "GET /v1/explain?mask=b:\u22121,0&sq=2&sk=2 HTTP/1.1".encode(),
        b"POST /v1/attention HTTP/1.1\r\ncontent-length: many",
        b"CONNECT / HTTP/1.1",
    ],
)
def test_broken_http_gets_the_error_format(server, head):
    assert_error(exchange(server, head + b"\r\n\r\n"), 400, "unreadable_body", "not valid HTTP")


def test_a_long_pipeline_is_answered_in_order(server):
    body = json.dumps(EXAMPLE).encode().ljust(3000)
    head = b"POST /v1/attention HTTP/1.1\r\nx-request-id: <%d>\r\ncontent-length: 3000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        server.threads.submit(connection.sendall, b"".join(head % n + body for n in range(300)))
        answers = b""
        while b"<299>" not in answers:
            answers += connection.recv(1 << 20)
    assert re.findall(rb"<(\d+)>", answers) == [b"%d" % n for n in range(300)]
    assert answers.count(b"200 OK") == 300


def test_a_long_query_string_is_refused_by_name(server):
    request = b"POST /v1/attention?q_lens=[%b1] HTTP/1.1\r\n\r\n" % (b"1," * 40_000)
    assert_error(exchange(server, request), 413, "too_large", "query string", "in the body")


def test_a_file_that_curl_sent_as_text_gets_advice(server):
    body = pack(random_qkv(4)).translate(None, b"\0\r\n")  # what is left by `curl -d @file`
    assert_error(server.post(body), 400, "unreadable_body", "--data-binary")


@pytest.mark.parametrize("path", ["/v1/attention", "/v1/caches/import"])
def test_files_of_other_kinds_are_named(server, path):
    saved, array = io.BytesIO(), io.BytesIO()
    torch.save(random_qkv(4), saved)
    np.save(array, np.ones(4))
    for body, kind in [
        ({"content": saved.getvalue()}, "torch.save"),
        ({"content": array.getvalue()}, ".npy"),
        ({"content": "version https://git-lfs.github.com/spec/v1\n"}, "LFS"),
        ({"files": {"file": pack(random_qkv(4))}}, "form"),
    ]:
        assert_error(server.http.post(path, **body), 400, "unreadable_body", kind)


@pytest.mark.parametrize(
    "path", ["/health/live", "/health/ready", "/v2/health/ready", "/metrics", "/v1/info"]
)
def test_head_is_get_with_no_body(server, path):
    with server.connect() as connection:
        connection.sendall(
            request(line=f"HEAD {path}") + request(line="GET /health/live", connection="close")
        )
        head, following, body = connection.makefile("rb").read().split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and following.startswith(b"HTTP/1.1 200")
    assert server.http.get(path).headers["content-type"].encode() in head and body == b'{"status":"ok"}'


@pytest.mark.parametrize(
    "path", ["/health/live", "/health/ready", "/v1/info", "/metrics", "/docs", "/openapi.json"]
)
def test_every_answer_is_stamped(server, path):
    first, second = server.http.get(path), server.http.get(path)
    assert first.status_code == 200
    assert first.headers["x-request-id"] != second.headers["x-request-id"]
    assert first.headers["x-attnd-replica"] == f"{socket.gethostname().partition('.')[0]}-{server.port}"


def test_a_callers_request_id_is_kept_if_it_is_sane(server):
    for sent, kept in [("trace-17", True), ("x" * 200, False), ("two words", False)]:
        assert (server.post(EXAMPLE, headers={"x-request-id": sent}).headers["x-request-id"] == sent) == kept


def test_a_call_pinned_to_another_replica_is_refused(server):
    own = server.http.get("/health/live").headers["x-attnd-replica"]
    assert server.post(EXAMPLE, headers={"x-attnd-replica": own}).status_code == 200
    assert_error(server.post(EXAMPLE, headers={"x-attnd-replica": "other-1"}), 421, "wrong_replica", own)


def test_server_timing_accounts_for_the_request(server):
    response = server.post(EXAMPLE)
    stages = dict(entry.split(";dur=") for entry in response.headers["server-timing"].split(", "))
    assert list(stages) == STAGES
    assert (
        0
        < float(stages["kernel"])
        < sum(map(float, stages.values()))
        < 1000 * response.elapsed.total_seconds()
    )


def test_info(server, info, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    on_gpu = torch.cuda.is_available()
    backend = (
        "cpu" if not on_gpu else "hopper" if torch.cuda.get_device_capability() == (9, 0) else "portable"
    )
    assert info == {
        "version": project["version"],
        "device": "cuda:0" if on_gpu else "cpu",
        "backend": backend,
        "fallback": None,
        "workers": 2,
        "limits": {
            "max_body_bytes": 2**30,
            "max_json_bytes": 2**28,
            "max_flops": 2**50 if on_gpu else 2**42,
            "max_queue_bytes": 2**32,
            "max_queue_requests": 4096,
            "cache_bytes": server.metric("attnd_cache_capacity_bytes"),
        },
    }
    assert 0.99 * CACHE_BYTES < info["limits"]["cache_bytes"] <= CACHE_BYTES
    assert (
        server.metric("attnd_build_info", **{name: info[name] for name in ("version", "device", "backend")})
        == 1
    )


def test_metrics_count_one_request(server):
    wanted = [
        ("attnd_requests_total", {"route": "/v1/attention", "status": "200"}, 1),
        ("attnd_request_duration_seconds_count", {"route": "/v1/attention"}, 1),
        *[("attnd_stage_duration_seconds_count", {"stage": stage}, 1) for stage in STAGES],
        ("attnd_batch_requests_count", {}, 1),
        ("attnd_batch_requests_sum", {}, 1),
        ("attnd_flops_total", {}, 4 * 55 * 2 * 64),  # a causal 10 by 10 shows 55 pairs
    ]
    server.wait_queued(0)
    before = [server.metric(name, **labels) for name, labels, _ in wanted]
    server.attend(random_qkv(10), mask="t")
    for (name, labels, rise), value in zip(wanted, before, strict=True):
        assert server.metric(name, **labels) - value == rise, name
    assert server.metric("attnd_stage_duration_seconds_sum", stage="kernel") > 0


def test_metrics_have_only_the_documented_names_and_no_raw_path(server):
    server.post(EXAMPLE)
    for path in "/no/such/12345", "/v1/caches/12345", "/v1/caches/12345/export", "/v1/tensors/12345/fork":
        server.http.get(path)
    samples = server.samples()
    histograms = ("request_duration_seconds", "stage_duration_seconds", "batch_requests")
    histograms += ("tenant_request_duration_seconds",)
    counters = ("requests", "flops", "kernel_compiles", "engine_restarts", "worker_restarts")
    counters += ("engine_requests", "template_lookups", "tenant_requests", "tenant_device_seconds")
    counters += ("tier_copied_bytes", "state_errors")
    assert {sample.name for sample in samples} == {
        *(f"attnd_{name}_{part}" for name in histograms for part in ("bucket", "count", "sum")),
        *(f"attnd_{name}_total" for name in counters),
        *("attnd_queue_requests", "attnd_queue_bytes", "attnd_build_info"),
        *("attnd_cache_bytes", "attnd_cache_capacity_bytes", "attnd_caches"),
        *("attnd_queue_capacity_requests", "attnd_queue_capacity_bytes"),
        *("attnd_ready", "attnd_backend_fallback", "attnd_tenant_cache_bytes", "attnd_tenant_caches"),
        *("attnd_tier_bytes", "attnd_tier_capacity_bytes", "attnd_cache_total_bytes", "attnd_state_failing"),
        *("attnd_cache_total_capacity_bytes", "attnd_state_lag_seconds", "attnd_recovered_caches"),
    }
    assert not any("12345" in sample.labels.get("route", "") for sample in samples)
    for route in "unmatched", "/v1/caches/{id}", "/v1/caches/{id}/export":
        assert server.metric("attnd_requests_total", route=route, status="404") >= 1
    assert (
        min(float(s.labels["le"]) for s in samples if s.name.endswith("request_duration_seconds_bucket"))
        == 50e-6
    )


def test_histogram_buckets_are_cumulative_and_include_their_bound(server):
    server.post(EXAMPLE)
    before = [server.metric("attnd_batch_requests_bucket", le=le) for le in ("1.0", "2.0", "+Inf")]
    server.post(EXAMPLE)
    after = [server.metric("attnd_batch_requests_bucket", le=le) for le in ("1.0", "2.0", "+Inf")]
    assert after == [count + 1 for count in before]


def test_an_append_is_answered_though_the_json_process_dies(server):
    cache = server.http.post("/v1/caches", json={"kv_heads": 1, "head_dim": 64, "dtype": "float32"}).json()
    tensors = random_qkv(512, 1, heads=1)
    options = {"params": {"caches": json.dumps([cache["id"]])}, "headers": {"accept": "application/json"}}
    assert server.post(pack(tensors), headers=options["headers"]).is_success  # so that the process runs
    offloads = server.children("attnd.offload.main")
    for offload in offloads:
        offload.suspend()
    answer = server.post_later(pack(tensors), **options)
    wait_until(lambda: server.http.get(f"/v1/caches/{cache['id']}").json()["lengths"] == [1])
    assert not wait([answer], 0.3).done
    for offload in offloads:
        offload.kill()
    assert_answer(answer.result(), out=tensors["v"].expand(1, 1, 512, 64).tolist())
    server.http.delete(f"/v1/caches/{cache['id']}")
    assert server.post(pack(tensors), headers=options["headers"]).is_success


def test_only_the_engine_loads_torch(server):
    def loads_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    assert loads_torch(server.engine())
    assert not any(
        map(loads_torch, [psutil.Process(server.process.pid), *server.children("attnd.offload.main")])
    )


def test_a_body_that_waits_for_100_continue(server):
    body = pack(random_qkv(4))
    with server.connect() as connection:
        connection.sendall(request(b"", len(body), expect="100-continue"))
        assert connection.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert read_answer(connection).content == server.post(body).content
