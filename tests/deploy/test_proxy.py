"""HAProxy's routing, retries and errors, before stand-ins that misbehave on cue."""

import contextlib
import gzip
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import torch

from tests.deploy.proxy import DOMAIN, START, Dns, Proxy
from tests.deploy.tools import attempt, certificate, free_port, new_host, tool
from tests.service.harness import EXAMPLE, assert_error, pack, read_answer, request, wait_until

SECRET = "5ec2e7" * 5
ID = f"attnd-1.{SECRET}"
STEP = EXAMPLE | {"caches": [ID]}
NOISE = {"q": torch.randn(64, 64, generator=torch.Generator().manual_seed(0))}
LARGE = {"q": torch.ones(1024, 1024)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        script, name = self.server.script, self.server.name
        self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path == "/health/ready":
            cue = 421 if self.headers["x-attnd-replica"] != name else 200 if self.server.is_ready else 503
        else:
            script.seen.append(name)
            cue = script.cues.pop(0) if script.cues else 200
        if cue == "hold":
            script.release.wait(120)
        elif cue == "watch":
            with contextlib.suppress(ConnectionResetError):
                self.rfile.read(1)
            script.release.set()
        self.close_connection = cue in ("drop", "watch")
        if not self.close_connection:
            self.send_response(200 if cue == "hold" else cue)
            self.send_header("x-attnd-replica", name)
            self.send_header("content-length", "0")
            self.end_headers()

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class Script:
    """What the replicas are to do with the next requests, and which of them got each."""

    def __init__(self):
        self.cues, self.seen, self.release = [], [], threading.Event()

    @contextlib.contextmanager
    def replica(self, name, port=0):
        with ThreadingHTTPServer((new_host(), port), Handler) as server:
            server.script, server.name, server.is_ready = self, name, True
            server.host, server.address = server.server_address[0], "{}:{}".format(*server.server_address)
            server.handle_error = lambda *_: None  # a health check ends with a reset
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield server
            finally:
                self.release.set()
                server.shutdown()


@pytest.fixture(scope="module")
def dns():
    with Dns() as running:
        yield running


@pytest.fixture(scope="module")
def rig(dns):
    """attnd-0 to attnd-2 are ready, attnd-3 retires, attnd-4 is dead, and attnd-5 is not in DNS."""
    script, port = Script(), free_port()
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(script.replica(f"attnd-{n}", port)) for n in range(4)]
        replicas[3].is_ready = False
        dns.hosts = {replica.name: replica.host for replica in replicas} | {"attnd-4": new_host()}
        proxy = stack.enter_context(Proxy(dns, PROXY_SLOTS="6", PROXY_SUFFIX=f"{DOMAIN}:{port}"))
        proxy.wait_ready("attnd-0", "attnd-1", "attnd-2")
        yield proxy, script


@pytest.fixture
def proxy(rig):
    return rig[0]


@pytest.fixture
def script(rig):
    rig[1].__init__()
    yield rig[1]
    rig[1].release.set()


@contextlib.contextmanager
def lone_proxy(dns, **keywords):
    """Before one replica, which it knows by configuration."""
    script = Script()
    with (
        script.replica("gpu7-8000") as replica,
        Proxy(dns, PROXY_SERVERS=f"{replica.name}={replica.address}", **keywords) as proxy,
    ):
        proxy.wait_ready(replica.name)
        yield proxy, script, replica


def send(proxy, url="/v1/attention", method="POST", **keywords):
    return proxy.http.request(method, url, **keywords)


def assert_breaks_off(proxy, **call):
    """On a connection that was kept alive, HAProxy passes the break on and gives no answer."""
    with contextlib.suppress(httpx.RemoteProtocolError):
        assert_error(send(proxy, **call), 500, "engine_fault")


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def test_one_connection_is_spread_over_the_ready_replicas(proxy, script):
    with socket.create_connection(proxy.address) as connection:
        for _ in range(12):
            connection.sendall(request(json.dumps(EXAMPLE).encode()))
            assert read_answer(connection).status_code == 200
    assert set(script.seen) == {"attnd-0", "attnd-1", "attnd-2"}


def test_a_request_goes_to_the_least_loaded_and_cache_calls_count_as_load(proxy, script):
    script.cues = ["hold"] * 4
    with ThreadPoolExecutor(4) as threads:
        held = [threads.submit(send, proxy, f"/v1/caches/attnd-{n}.x/fork") for n in (0, 0, 2, 2)]
        wait_until(lambda: not script.cues)
        answers = [send(proxy, json=EXAMPLE) for _ in range(6)]
        script.release.set()
    assert {answer.headers["x-attnd-replica"] for answer in answers} == {"attnd-1"}
    assert [future.result().status_code for future in held] == [200] * 4


OWNED = {
    "path": {"method": "GET", "url": f"/v1/caches/{ID}"},
    "path with an action": {"url": f"/v1/caches/{ID}/truncate", "json": {"length": 0}},
    "escaped path": {"method": "DELETE", "url": f"/v1/caches/attnd%2D1%2E{SECRET}"},
    "cursor": {"method": "GET", "url": "/v1/caches", "params": {"name": "a;after=attnd-0.x", "after": ID}},
    "escaped cursor over header": {
        "method": "GET",
        "url": f"/v1/caches?after=attnd%2D1%2E{SECRET}",
        "headers": {"X-Attnd-Replica": "attnd-0"},
    },
    "header": {"url": "/v1/caches", "headers": {"X-Attnd-Replica": "attnd-1"}},
    "query string": {"params": {"caches": json.dumps([ID])}, "json": EXAMPLE},
    "query string over body": {"params": {"caches": json.dumps([ID])}, "json": {"caches": ["attnd-0.x"]}},
    "JSON": {"json": STEP},
    "indented JSON": {"content": json.dumps(STEP, indent=2)},
    "safetensors": {"content": pack(NOISE, caches=json.dumps([ID]))},
    "large safetensors": {"content": pack(LARGE, caches=json.dumps([ID]))},
}


@pytest.mark.parametrize("call", OWNED.values(), ids=OWNED)
def test_a_cache_call_goes_to_its_owner_and_only_once(proxy, script, call):
    script.cues = [200, 200, 503, "drop"]
    assert [send(proxy, **call).status_code for _ in range(3)] == [200, 200, 503]
    assert_breaks_off(proxy, **call)
    assert script.seen == ["attnd-1"] * 4


def test_an_owner_that_is_not_ready_still_gets_its_calls(proxy, script):
    assert send(proxy, "/v1/caches/attnd-3.x", "GET").status_code == 200
    assert script.seen == ["attnd-3"]


@pytest.mark.parametrize("owner", ["attnd-4", pytest.param("attnd-5", marks=pytest.mark.slow)])
def test_a_dead_owner_is_named_and_no_other_replica_gets_its_call(proxy, script, owner):
    answer = send(proxy, f"/v1/caches/{owner}.{SECRET}", "GET", headers={"x-request-id": f"to-{owner}"})
    assert_error(answer, 503, "unavailable", f"the replica {owner},", "caches are lost")
    assert answer.headers["x-request-id"] == f"to-{owner}"
    assert script.seen == []

    line = wait_until(lambda: [line for line in proxy.log().splitlines() if f'"to-{owner}"' in line])[0]
    assert json.loads(line).items() >= {"replica": owner, "status": 503}.items()
    assert SECRET not in proxy.log()


def test_a_caches_name_is_not_taken_for_an_id(proxy, script):
    fields = {"name": "caches/attnd-4.txt"}
    assert send(proxy, "/v1/caches", json=fields).status_code == 200
    assert send(proxy, "/v1/caches", "GET", params=fields).status_code == 200
    assert send(proxy, "/v1/caches/import", params=fields, content=pack(NOISE)).status_code == 200


def test_the_proxy_names_every_replica_that_dns_has_ready_or_not(proxy, script):
    answer = send(proxy, "/v1/replicas", "GET")
    assert answer.json() == {"replicas": [f"attnd-{n}" for n in range(5)]}
    assert (answer.headers["x-attnd-replica"], script.seen) == ("proxy", [])


def test_the_proxy_names_no_empty_slot_and_every_configured_server():
    with Dns() as dns, Proxy(dns, PROXY_SLOTS="1", PROXY_SUFFIX=f"{DOMAIN}:1") as proxy:
        assert send(proxy, "/v1/replicas", "GET").json() == {"replicas": []}
    servers = f"dead={new_host()}:1 nameless=nameless{DOMAIN}:1"
    with Dns() as dns, Proxy(dns, PROXY_SERVERS=servers) as proxy:
        assert send(proxy, "/v1/replicas", "GET").json() == {"replicas": ["dead", "nameless"]}


STATELESS = {
    "JSON": {"json": EXAMPLE},
    "safetensors": {"content": pack(NOISE, mask="causal"), "params": {"scale": 0.5}},
    "GET": {"method": "GET", "url": "/v1/info"},
    "a new cache": {"url": "/v1/caches", "json": {"kv_heads": 1}},
}


@pytest.mark.parametrize("fault", [503, "drop"])
@pytest.mark.parametrize("call", STATELESS.values(), ids=STATELESS)
def test_a_stateless_request_is_sent_again_to_another_replica(proxy, script, call, fault):
    script.cues = [fault]
    assert send(proxy, **call).status_code == 200
    assert len(set(script.seen)) == len(script.seen) == 2


@pytest.mark.parametrize("status", [429, 500, 504, 507])
def test_other_errors_are_passed_on(proxy, script, status):
    script.cues = [status]
    assert send(proxy, json=EXAMPLE).status_code == status
    assert len(script.seen) == 1


def test_retries_end(proxy, script):
    script.cues = [503] * 9
    assert send(proxy, json=EXAMPLE).status_code == 503
    assert len(script.seen) == 4


HIDDEN = {
    "an escaped name": {"content": json.dumps(STEP).replace("caches", r"c\u0061ches")},
    "an escaped id": {"content": json.dumps(STEP).replace("-1.", r"-1\u002e")},
    "UTF-16": {"content": json.dumps(STEP).encode("utf-16")},
    "UTF-32": {"content": json.dumps(STEP).encode("utf-32-be")},
    "gzip": {"content": gzip.compress(json.dumps(STEP).encode()), "headers": {"content-encoding": "gzip"}},
    "a query string that does not decode": {"url": f"/v1/attention?caches=[{ID}]&x=%zz", "json": EXAMPLE},
    "past the buffer": {"json": {"q": [0] * 200_000} | {"caches": [ID]}},
}


@pytest.mark.parametrize("call", HIDDEN.values(), ids=HIDDEN)
def test_a_request_that_may_have_appended_is_not_sent_again(proxy, script, call):
    script.cues = ["drop"]
    assert_breaks_off(proxy, **call)
    assert len(script.seen) == 1


def test_a_caller_that_leaves_is_passed_on(proxy, script):
    script.cues = ["watch"]
    with socket.create_connection(proxy.address) as connection:
        connection.sendall(request(json.dumps(EXAMPLE).encode()))
        wait_until(lambda: script.seen)
    assert script.release.wait(30)
    assert len(script.seen) == 1


@pytest.mark.slow
def test_a_stalled_body_gets_the_error_format(proxy):
    with socket.create_connection(proxy.address) as connection:
        connection.sendall(request(b"{", declared=9))
        assert_error(read_answer(connection), 400, "unreadable_body", "stalled")


def test_metrics_are_not_published(proxy, script):
    assert_error(send(proxy, "/metrics", "GET"), 404, "not_found", "scrape each replica")


def test_a_replica_that_breaks_off_then_is_silent_then_is_gone(dns):
    with lone_proxy(dns, PROXY_ANSWER_TIMEOUT="1s") as (proxy, script, replica):
        script.cues = ["drop", "hold"]
        answer = send(proxy, json=STEP, headers={"x-attnd-replica": 'a"b', "x-request-id": "a b"})
        assert_error(answer, 500, "engine_fault", replica.name, "may have run")
        assert answer.headers["x-request-id"] != "a b"
        assert_error(send(proxy, json=EXAMPLE), 504, "timed_out", replica.name)
        wait_until(lambda: not script.cues)
        assert len(script.seen) == 2

        replica.name = "another-at-its-address"
        proxy.wait_ready()
        assert_error(send(proxy, json=EXAMPLE), 503, "unavailable", "no replica is ready")
        assert proxy.http.get(f"http://{proxy.admin}/health").status_code == 200


def test_tls_and_a_stop_that_finishes_its_requests(dns, tmp_path):
    host = new_host()
    with (
        ThreadPoolExecutor(1) as threads,
        lone_proxy(dns, host=host, PROXY_TLS_FILE=str(certificate(tmp_path, host))) as (proxy, script, _),
    ):
        script.cues = ["hold"]
        held = threads.submit(send, proxy, json=EXAMPLE)
        wait_until(lambda: script.seen)
        proxy.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: not is_listening(proxy.address))
        script.release.set()
        assert held.result().status_code == 200
        assert held.result().url.scheme == "https"
        proxy.http.close()
        assert proxy.process.wait(30) == 0


@pytest.mark.slow
def test_replicas_outlast_a_failure_of_dns_but_not_their_names():
    script, port = Script(), free_port()
    with (
        Dns() as dns,
        script.replica("attnd-0", port) as replica,
        Proxy(dns, PROXY_SLOTS="1", PROXY_SUFFIX=f"{DOMAIN}:{port}") as proxy,
    ):
        dns.hosts["attnd-0"] = replica.host
        proxy.wait_ready("attnd-0")
        dns.is_broken = True
        for _ in range(40):  # past HAProxy's own 30 s
            assert send(proxy, json=EXAMPLE).status_code == 200
            script.release.wait(1)
        assert send(proxy, "/v1/replicas", "GET").json() == {"replicas": ["attnd-0"]}
        dns.hosts, dns.is_broken = {}, False
        wait_until(lambda: proxy.in_state("MAINT") == {"attnd-0"})
        wait_until(lambda: send(proxy, "/v1/replicas", "GET").json() == {"replicas": []})


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({}, "set PROXY_SLOTS or PROXY_SERVERS"),
        ({"PROXY_SLOTS": "many"}, "PROXY_SLOTS is 'many'"),
        ({"PROXY_SLOTS": "2", "PROXY_SUFFIX": ".lan"}, "PROXY_SUFFIX is '.lan'"),
        ({"PROXY_SERVERS": "a=127.0.0.1:1 127.0.0.1:2"}, "holds '127.0.0.1:2'"),
    ],
)
def test_bad_settings_are_refused(variables, complaint):
    done = attempt(START, "-c", **variables)
    assert done.returncode == 2
    assert complaint in done.stderr


def test_a_thousand_slots_pass_with_no_warning(dns, tmp_path):
    tool("haproxy")
    done = attempt(START, "-c", "-dW", PROXY_SLOTS="1000", PROXY_NAMESERVER=dns.address, TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
