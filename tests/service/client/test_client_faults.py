"""The client's connections and retries."""

import asyncio
import email.utils
import multiprocessing
import pickle
import shutil
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvloop

import attnd
from attnd import AsyncClient, Client
from attnd.client import clients, transport
from attnd.client.io_drivers import Sleep
from tests.service import client_kit
from tests.service import proxy as faults
from tests.service.client_kit import SHAPE, attention_of, tokens, url_of
from tests.service.harness import Server, wait_until
from tests.service.proxy import Proxy, answer

client, connect, proxy = client_kit.client, client_kit.connect, client_kit.proxy

STEP = tokens(3)
OUT = attention_of(STEP[0], STEP)
LARGE = (np.zeros((1, 1, 1 << 17, 64), np.float32),) * 3  # 96 MiB, which no socket's buffer holds


def refusal(status, code, **headers):
    return answer(status, b'{"error": "no", "code": "%b"}' % code.encode(), **headers)


@pytest.fixture
def naps(monkeypatch):
    """The seconds that the client means to sleep. It does not."""
    seconds = []
    monkeypatch.setattr(transport, "Sleep", lambda wanted: seconds.append(wanted) or Sleep(0))
    return seconds


def test_one_connection_serves_every_call_and_framing(connect, proxy):
    client = connect(proxy.url, api_key="secret\n", headers={"X-Team": "a"})
    proxy.faults.extend([faults.relay, faults.chunked, faults.relay, faults.until_closed])
    assert client.attention(*STEP) == OUT and client.attention(*STEP) == OUT
    with pytest.raises(attnd.InvalidRequest) as raised:
        client.attention(*STEP, mask="?")
    assert client.attention(*STEP) == OUT and client.attention(*STEP) == OUT
    assert [seen.port == proxy.seen[0].port for seen in proxy.seen] == [True] * 4 + [False]
    headers = proxy.seen[2].headers
    assert (headers["authorization"], headers["x-team"]) == ("Bearer secret", "a")
    assert headers["x-request-id"] == raised.value.request_id and "secret" not in repr(client)


def test_retries_back_off_and_honour_retry_after(proxy, naps):
    date = email.utils.formatdate(time.time() + 40, usegmt=True)
    proxy.faults.extend(
        [answer(502), answer(503), refusal(429, "overloaded", retry_after=7), answer(503, retry_after=date)]
    )
    assert Client(proxy.url).attention(*STEP) == OUT
    assert 0.05 <= naps[0] <= 0.1 <= naps[1] <= 0.2 and 7 < naps[2] <= 7.4 and 10 < naps[3] <= 41


@pytest.mark.parametrize(
    ("fault", "kind", "status", "tries"),
    [
        (refusal(429, "overloaded", retry_after=1), attnd.Overloaded, 429, 3),
        (refusal(503, "unavailable", retry_after=3600), attnd.Unavailable, 503, 1),
        (refusal(500, "engine_fault"), attnd.EngineFault, 500, 1),
        (refusal(504, "timed_out"), attnd.TimedOut, 504, 1),
        (refusal(401, "unauthorized"), attnd.Unauthorized, 401, 1),
        (refusal(418, "of_a_later_version"), attnd.AttndError, 418, 1),
        (answer(500, b"<html>"), attnd.BadAnswer, 500, 1),
        (answer(200, b"<html>"), attnd.BadAnswer, 200, 1),
        (answer(308, location="/elsewhere"), attnd.BadAnswer, 308, 1),
        (lambda handler: handler.wfile.write(b"SSH-2.0\r\n"), attnd.BadAnswer, None, 1),
        (faults.lose_answer, attnd.ConnectionFailed, None, 3),
    ],
)
def test_what_is_retried(connect, proxy, naps, fault, kind, status, tries):
    proxy.faults.extend([fault] * 3)
    with pytest.raises(attnd.AttndError) as raised:
        connect(proxy.url, retries=2).attention(*STEP)
    assert (type(raised.value), raised.value.status, len(proxy.seen)) == (kind, status, tries)


def test_a_resident_tensor_is_sent_again_only_once(connect, proxy):
    client = connect(proxy.url)
    q = client.upload(STEP[0])
    missing = answer(404, b'{"error": "no", "code": "ref_not_found", "ids": ["%b"]}' % q.id.encode())
    proxy.faults.extend([missing] * 2)
    with pytest.raises(attnd.RefNotFound):
        client.attention(q, *STEP[1:])
    first, second = (int(seen.headers["content-length"]) for seen in proxy.seen[1:])
    assert second - first >= STEP[0].nbytes
    client.drop(q)


def test_no_server(connect, naps):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        client = connect(f"http://127.0.0.1:{unheard.getsockname()[1]}")
        assert not client.is_ready() and not naps
        with pytest.raises(ConnectionError, match=r"could not connect to 127.0.0.1:\d+.*refused"):
            client.info()
    assert len(naps) == 4


def test_a_stale_connection_costs_no_retry(connect, proxy):
    client, handlers = connect(proxy.url, retries=0), []
    proxy.faults.append(lambda handler: (handlers.append(handler), faults.relay(handler)))
    assert client.attention(*STEP) == OUT
    handlers[0].reply(408, {"content-length": 0}, b"")  # as a proxy does to an idle one
    assert client.attention(*STEP) == OUT
    proxy.faults.append(faults.Handler.hang_up)  # just as the request comes
    assert client.attention(*STEP) == OUT
    assert len({seen.port for seen in proxy.seen}) == 3


@pytest.mark.parametrize("then_hang_up", [False, True])
def test_a_refusal_is_seen_while_the_body_is_being_sent(connect, proxy, then_hang_up):
    client = connect(proxy.url, retries=0)
    proxy.faults.append(faults.refuse_unread(then_hang_up))
    with pytest.raises(attnd.TooLarge, match="too big"):
        client.attention(*LARGE)
    assert client.attention(*STEP) == OUT


def test_a_real_servers_early_refusals(connect, cramped):
    with connect(url_of(cramped)) as client:
        with pytest.raises(attnd.TooLarge, match="max-body-bytes"):
            client.attention(*LARGE)
        with pytest.raises(attnd.UnreadableBody):
            client.import_cache(b"not a cache" * (1 << 20))
        assert client.attention(*STEP) == OUT


def test_the_servers_deadline(client, server):
    with server.paused(), pytest.raises(TimeoutError) as raised:
        client.attention(*STEP, timeout_ms=20)
    assert (raised.value.status, raised.value.code) == (504, "timed_out")


def test_cancelling_frees_the_server(server):
    async def main():
        with server.paused():
            task = asyncio.create_task(client.attention(*STEP))
            await asyncio.to_thread(server.wait_queued, 1)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        await asyncio.to_thread(server.wait_idle)
        other = tokens(3, seed=1)
        assert task.cancelled() and await client.attention(*other) == attention_of(other[0], other)

    client = AsyncClient(url_of(server))
    asyncio.run(main())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_many_tasks_take_turns(proxy, monkeypatch, run):
    async def main():
        return await asyncio.gather(*(client.attention(*step) for step in steps))

    monkeypatch.setattr(clients, "MAX_CALLS", 8)
    client, steps = AsyncClient(proxy.url), [tokens(2, seed) for seed in range(40)]
    assert run(main()) == [attention_of(step[0], step) for step in steps]
    assert len({seen.port for seen in proxy.seen}) == 8


def test_threads_share_a_client(server):
    def decode(seed):
        steps = [tokens(1, 10 * seed + n) for n in range(10)]
        with client.create_cache(**SHAPE) as cache:
            for count, step in enumerate(steps, 1):
                assert cache.attention(*step) == attention_of(step[0], *steps[:count])
            return cache.lengths

    with Client(url_of(server)) as client, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(decode, range(8))) == [[10]] * 8


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_leaves_its_parents_connections_alone(proxy):
    client = pickle.loads(pickle.dumps(Client(proxy.url, api_key="k")))
    client.info()
    child = multiprocessing.get_context("fork").Process(target=client.info, daemon=True)
    child.start()
    wait_until(lambda: child.exitcode is not None)
    client.info()
    before, in_child, after = proxy.seen
    assert child.exitcode == 0 and before.port == after.port != in_child.port
    assert in_child.headers["authorization"] == "Bearer k"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout -"
    path.write_bytes(subprocess.check_output([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"]))
    return path


def test_https_under_a_path(connect, server, certificate, naps, tmp_path):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with Proxy(server, tls=tls, prefix="/attnd") as proxy:
        with pytest.raises(attnd.ConnectionFailed, match="certificate verify failed"):
            connect(proxy.url).info()
        client = connect(proxy.url + "/", ssl_context=ssl.create_default_context(cafile=certificate))
        q = tokens(40_000)[0]  # several pieces each way
        assert np.array_equal(client.attention(q, *STEP[1:]), Client(url_of(server)).attention(q, *STEP[1:]))
        with client.create_cache(**SHAPE) as cache:
            assert cache.attention(*STEP) == OUT
            cache.export(tmp_path / "cache")
        with client.import_cache(tmp_path / "cache") as cache:
            assert cache.attention(STEP[0]) == OUT
        proxy.faults.append(faults.refuse_unread(then_hang_up=False))
        with pytest.raises(attnd.TooLarge):
            client.attention(*LARGE)
        assert not naps and len({seen.port for seen in proxy.seen}) == 1
        assert proxy.seen[0].path == "/attnd/v1/attention"


@pytest.mark.slow
def test_a_real_key_and_a_server_that_is_starting():
    with Server("--api-key", "secret", ready=False) as starting:
        assert Client(url_of(starting), api_key="secret", retries=60).attention(*STEP) == OUT
        with pytest.raises(attnd.Unauthorized, match="does not hold this server's key"):
            Client(url_of(starting), api_key="other").attention(*LARGE)
