"""`attnd bench`, against a real server and against small ones that misbehave."""

import contextlib
import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
import safetensors.torch
import torch

from attnd.bench import caches, workloads
from attnd.bench.checking import CAUSAL, Mask
from attnd.bench.workloads import Heads
from attnd.cli import main, parse_settings
from attnd_kernels import reference
from tests.service.harness import environment, pack, wait_until

COMMAND = [sys.executable, "-m", "attnd", "bench"]
BRIEFLY = ["--seconds", "0.4", "--warmup", "0", "--tokens", "24"]


class Done(NamedTuple):
    failure: str | None  # the message that it exited with, which makes the status 1
    stdout: str
    stderr: str


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs the command in this process, to save its imports. Returns its end and the figures it saved."""
    monkeypatch.delenv("ATTND_API_KEY", raising=False)

    def run(port, *flags):
        saved, failure = tmp_path / "figures.json", None
        saved.unlink(missing_ok=True)
        arguments = ["attnd", "bench", f"http://127.0.0.1:{port}", *BRIEFLY, "--json", saved, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        try:
            main()
        except SystemExit as exit:
            failure = exit.code
        return Done(failure, *capsys.readouterr()), json.loads(saved.read_text()) if saved.exists() else None

    on_sigterm = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_sigterm)


def right_answer(body, **overrides):
    tensors = safetensors.torch.load(body)
    options = json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])["__metadata__"]
    out = reference.attention(*(tensors[name] for name in "qkv"), **options | overrides)
    return out.to(tensors["q"].dtype)


@contextlib.contextmanager
def mock(answer, key=None):
    """`answer(number, body)` gives a status and a body, or None to hang up. Number 0 precedes the load."""
    numbers = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            self.reply(200, b"{}")

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if key and self.headers["authorization"] != f"Bearer {key}":
                self.reply(401, b'{"error": "no key"}')
            elif reply := answer(next(numbers), body):
                self.reply(*reply)
            else:
                self.close_connection = True

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def honest(_, body):
    return 200, pack({"out": right_answer(body)})


def answers(figures, status="200"):
    return figures["statuses"][status]["count"]


@pytest.mark.parametrize("workload", ["mixed", "json"])
def test_it_counts_what_the_server_counts(server, bench, workload):
    before = server.metric("attnd_requests_total", route="/v1/attention", status="200")
    done, figures = bench(server.port, "--workload", workload, "--callers", "3", "--processes", "2")
    assert (done.failure, done.stderr) == (None, "")  # no progress bar, as this is no terminal
    assert figures["statuses"].keys() == {"200"} and figures["checked"] > 0 and not figures["wrong"]
    assert figures["median_stages_ms"]["kernel"] > 0
    assert f"{answers(figures):,}" in done.stdout
    served = before + answers(figures) + 1  # one goes before the load
    wait_until(lambda: server.metric("attnd_requests_total", route="/v1/attention", status="200") == served)


def test_decoding_truncates_its_caches_and_deletes_them_when_told_to_end(server):
    def truncations():
        return server.metric("attnd_requests_total", route="/v1/caches/{id}/truncate", status="200")

    held, before = server.metric("attnd_cache_bytes"), truncations()
    conflicts = server.metric("attnd_requests_total", status="409")
    flags = ["--workload", "decode", "--tokens", "24", "--seconds", "60"]
    with subprocess.Popen([*COMMAND, f"127.0.0.1:{server.port}", *flags], env=environment()) as process:
        try:
            wait_until(lambda: process.poll() is not None or truncations() >= before + 2)
            assert server.metric("attnd_cache_bytes") > held
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert server.metric("attnd_requests_total", status="409") == conflicts
    wait_until(lambda: server.metric("attnd_cache_bytes") == held)


def test_decode_steps_are_checked_in_an_open_loop(server, bench):
    held = server.metric("attnd_cache_bytes")
    done, figures = bench(server.port, "--workload", "decode", "--callers", "3", "--rate", "100")
    assert done.failure is None
    assert figures["checked"] > 0 and not figures["errors"]
    wait_until(lambda: server.metric("attnd_cache_bytes") == held)


def test_a_wrong_answer_fails_the_run(bench):
    with mock(lambda _, body: (200, pack({"out": right_answer(body, mask="n")}))) as port:
        done, figures = bench(port, "--workload", "prefill")
    assert "wrong answer: row 0 of head 0" in done.failure
    assert len(figures["wrong"]) == figures["checked"] > 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_check_passes_rounding_and_nothing_else(dtype):
    request = workloads.attention(Heads(4, 2, 64, dtype), 40, 50, Mask(7, 2))
    body = b"".join(request.body)
    out = right_answer(body)
    assert request.check(pack({"out": out})) is None
    assert request.check(json.dumps({"out": out.tolist()}).encode()) is None
    wrong = [right_answer(body, mask=mask) for mask in ("b:8,2", "b:7,1", "t:7,2", str(CAUSAL))]
    wrong += [out * 1.1, out * torch.nan, out.flip(2), out[:, 1:], out[..., 1:], out[0]]
    for answer in *(pack({"out": tensor}) for tensor in wrong), pack({"lse": out}), b"", b"[]", b"<html>":
        assert request.check(answer)


def test_the_check_of_a_step_sees_a_lost_append():
    heads = Heads(32, 8, 128)
    old = workloads.attention(heads, 1, 4096).check
    step = caches.steps(heads, [caches.Cache("a.b", old.keys, old.values)])[0][0]
    new = safetensors.torch.load(b"".join(step.body))
    k, v = (torch.from_numpy(runs[0].astype("float32"))[None].bfloat16() for runs in (old.keys, old.values))

    def answer(k, v):
        return pack({"out": reference.attention(new["q"], k, v, layout="bshd").bfloat16()})

    assert step.check(answer(torch.cat([k, new["k"]], 1), torch.cat([v, new["v"]], 1))) is None
    assert step.check(answer(k, v))


def test_refusals_and_lost_connections_are_counted_apart(bench):
    def moody(number, body):
        return (honest(number, body), (429, b'{"error": "full\\u001b"}'), None)[number % 3]

    with mock(moody) as port:
        done, figures = bench(port, "--seconds", "0.6")
    assert done.failure is None
    counts = [answers(figures, status) for status in ("429", "no answer", "200")]
    assert counts[0] >= counts[1] >= counts[2] >= max(counts[0] - 1, 1)
    assert "The first 429: full\n" in done.stdout


def test_an_open_loop_counts_the_wait_for_a_connection(bench):
    """A server of 20 answers a second, at most, is sent 400."""

    def slow(number, body):
        time.sleep(0.05)
        return honest(number, body)

    with mock(slow) as port:
        _, figures = bench(port, "--rate", "400", "--callers", "1", "--seconds", "1")
    good = answers(figures)
    assert 2 <= good <= 21 and 300 < good + answers(figures, "not sent") < 500
    assert figures["statuses"]["200"]["latency_ms"]["max"] > 800


def test_a_server_that_stops_answering_fails_the_run(bench):
    release = threading.Event()
    with mock(lambda number, body: honest(0, body) if number == 0 else release.wait(60) and None) as port:
        done, figures = bench(port, "--timeout", "1")
        release.set()
    assert "no request got a good answer" in done.failure
    assert answers(figures, "no answer") == 1


def test_the_key_comes_from_the_environment_and_the_plot_is_drawn(bench, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    with mock(honest, key="secret") as port:
        refused, _ = bench(port)
        monkeypatch.setenv("ATTND_API_KEY", "secret")
        done, _ = bench(port, "--plot", tmp_path / "plot.svg")
    assert "401" in refused.failure and "--api-key" in refused.failure
    assert done.failure is None and "secret" not in done.stdout
    assert "Latency by percentile" in (tmp_path / "plot.svg").read_text()


def test_an_unreachable_server_and_a_missing_matplotlib_are_named(bench, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        done, _ = bench(port)
        assert f"no answer from http://127.0.0.1:{port}" in done.failure
        done, _ = bench(port, "--plot", tmp_path / "plot.png")
        assert "attnd[bench]" in done.failure


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        *(([url], "URL") for url in ("ftp://localhost", "http://", "localhost:port", "a..b", "http://a b")),
        (["localhost", "--workload", "huge"], "mixed"),
        (["localhost", "--rate", "nan"], "--rate"),
        (["localhost", "--seconds", "0"], "--seconds"),
        (["localhost", "--callers", "1.5"], "--callers"),
        (["localhost", "--plot", "plot.txt"], ".png"),
        (["localhost", "--json", "no/such/folder.json"], "folder"),
    ],
)
def test_bad_flags_are_named(capsys, arguments, named):
    with pytest.raises(SystemExit, match="2"):
        parse_settings(["bench", *arguments], {})
    assert named in capsys.readouterr().err.splitlines()[-1]
