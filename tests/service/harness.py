"""A real server in a subprocess, and what the tests send to it."""

import contextlib
import functools
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import safetensors.torch
import torch
from prometheus_client.parser import text_string_to_metric_families

from attnd.ipc.arena import Arena

READY_SECONDS = 180
COMMAND = [sys.executable, "-m", "attnd", "serve"]
SAFETENSORS = "application/x-safetensors"
EXAMPLE = {"q": [[1, 0], [0, 1]], "k": [[1, 0], [0, 1]], "v": [[1, 2], [3, 4]], "mask": "causal"}
EXAMPLE_OUT = [[1, 2], [2.339523, 3.339523]]
CACHE_BYTES = 1 << 30  # a pool is reserved at start, and several servers share a GPU
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ERROR_FIELDS = {
    "name_taken": {"id"},
    "cache_not_found": {"ids"},
    "ref_not_found": {"ids"},
    "position_mismatch": {"lengths"},
}


def environment(**extra):
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("ATTND_")}
    inherited.pop("TRITON_INTERPRET", None)  # or a CPU server would interpret the GPU's kernels
    # Threads that spin while they wait would take the cores from the tests, and from other servers.
    return (
        inherited
        | {
            "ATTND_WORKERS": "2",
            "ATTND_HANG_SECONDS": "600",
            "ATTND_CACHE_BYTES": str(CACHE_BYTES),
            "OMP_WAIT_POLICY": "PASSIVE",
        }
        | extra
    )


def python_path(folder):
    """A server's PYTHONPATH, with which it runs the `sitecustomize` in that folder beside the tests."""
    paths = str(Path(__file__).with_name(folder)), os.environ.get("PYTHONPATH")
    return os.pathsep.join(filter(None, paths))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.005)
    return result


class Server:
    """Without `keep_alive`, `http` holds no connection to a worker that a test may kill."""

    def __init__(self, *flags, ready=True, keep_alive=True, **variables):
        self._log = tempfile.NamedTemporaryFile(mode="ab", suffix=".log")  # noqa: SIM115 (closed on exit)
        self.process = subprocess.Popen(
            [*COMMAND, "--port", "0", *flags], stderr=self._log, env=environment(**variables)
        )
        self.threads = ThreadPoolExecutor(64)
        limits = httpx.Limits(max_keepalive_connections=None if keep_alive else 0)
        self.http = httpx.Client(timeout=READY_SECONDS, trust_env=False, limits=limits)
        try:
            found = wait_until(lambda: self._alive() and re.search(r"listening on (\S+:(\d+))", self.log()))
            self.http.base_url, self.port = found[1], int(found[2])
            if ready:
                self.wait_ready()
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.threads.shutdown(cancel_futures=True)
        self.http.close()
        print(self.log()[-4000:])  # pytest shows it after a failure
        self._log.close()
        if arena := vars(self).pop("arena", None):
            os.close(arena.fd)

    def _alive(self):
        assert self.process.poll() is None, self.log()
        return True

    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def wait_ready(self):
        try:
            wait_until(lambda: self.http.get("/health/ready").is_success, READY_SECONDS)
        except (httpx.TransportError, AssertionError):
            raise AssertionError(f"the server did not get ready:\n{self.log()[-4000:]}") from None

    def post(self, body, **keywords):
        """A dict goes as JSON; bytes, or an iterator of them, go as they are."""
        return self.http.post(
            "/v1/attention", **{"json" if isinstance(body, dict) else "content": body}, **keywords
        )

    def post_later(self, body, **keywords):
        return self.threads.submit(self.post, body, **keywords)

    def attend(self, tensors, **options):
        """Through safetensors, with the options in the query string."""
        return tensors_of(self.post(pack(tensors), params=options))

    def connect(self, window=None):
        """With a small `window`, a large answer stays in the server until it is read."""
        connection = socket.socket()
        connection.settimeout(READY_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        connection.connect(("127.0.0.1", self.port))
        return connection

    def connect_to(self, worker, window=None):
        """Holds on to the connections that others get, until that worker is the least loaded."""
        with contextlib.ExitStack() as others:
            for _ in range(200):
                connection = self.connect(window)
                connection.sendall(request(line="GET /health/live"))
                read_answer(connection)
                if connection.getsockname()[1] in ports_of_callers(worker):
                    return connection
                others.enter_context(connection)
        raise AssertionError("the worker gets no connections")

    def open_request(self, body, declared=None):
        """A socket on which a request's head and `body` have been sent."""
        connection = self.connect()
        connection.sendall(request(body, declared))
        return connection

    def post_together(self, bodies):
        """Completes all the requests in one burst, which threads under one GIL cannot do."""
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(self.open_request(body[:-1], len(body))) for body in bodies]
            for connection, body in zip(connections, bodies, strict=True):
                connection.sendall(body[-1:])
            return [read_answer(connection) for connection in connections]

    def samples(self, name=""):
        lines = [line for line in self.http.get("/metrics").text.splitlines() if line.startswith(name)]
        families = text_string_to_metric_families("\n".join(lines))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        samples = self.samples(name)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_queued(self, requests):
        wait_until(lambda: self.metric("attnd_queue_requests") == requests)

    def children(self, module=""):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if module in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def engine(self):
        (engine,) = self.children("attnd.engine.main")
        return engine

    def workers(self):
        return self.children("attnd.api.main")

    @functools.cached_property
    def arena(self):
        folder = Path(f"/proc/{self.process.pid}/fd")
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "attnd-arena" in os.readlink(path):
                    return Arena(os.open(path, os.O_RDWR))
        raise AssertionError("the server has no arena")

    def wait_idle(self):
        self.wait_queued(0)
        assert self.metric("attnd_queue_bytes") == 0

    @contextlib.contextmanager
    def paused(self):
        """The engine stands still inside, so that requests pile up whatever the machine's speed."""
        self.wait_queued(0)
        engine = self.engine()
        engine.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: engine.status() == psutil.STATUS_STOPPED)
            yield engine
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                engine.send_signal(signal.SIGCONT)

    def pile_up(self, bodies, **keywords):
        """Sends requests to a paused engine, and returns their futures once all are waiting for it."""
        with self.arriving(len(bodies)):
            return [self.post_later(body, **keywords) for body in bodies]

    def line_up(self, *calls):
        """As `pile_up` for functions that each make one request. These arrive in the order given."""
        futures = []
        for call in calls:
            with self.arriving(1):
                futures.append(self.threads.submit(call))
        return futures

    @contextlib.contextmanager
    def arriving(self, requests):
        """Ends once the requests that were started inside wait for the engine, which must stand still."""
        before = self.metric("attnd_queue_requests")
        yield
        self.wait_queued(before + requests)
        # A request counts from its headers on. Its bytes stop growing once it has gone to the engine.
        held = None
        while held != (held := self.metric("attnd_queue_bytes")):
            time.sleep(0.1)


def request(body=b"", declared=None, line="POST /v1/attention", **headers):
    """As it goes on the wire."""
    headers = {"host": "x", "content-length": len(body) if declared is None else declared} | headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{line} HTTP/1.1\r\n{lines}\r\n".encode() + body


def read_to_end(connection):
    """All that comes until the server closes or resets the connection."""
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 20):
            received += piece
    return bytes(received)


def ports_of_callers(worker):
    return {found.raddr.port for found in worker.net_connections("tcp") if found.raddr}


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def read_answer(connection):
    with http.client.HTTPResponse(connection) as answer:
        answer.begin()
        return httpx.Response(answer.status, headers=answer.getheaders(), content=answer.read())


def pack(tensors, **metadata):
    return safetensors.torch.save({n: t.contiguous().clone() for n, t in tensors.items()}, metadata or None)


def tensors_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == SAFETENSORS
    return safetensors.torch.load(response.content)


def random_qkv(sq, sk=None, heads=2, dim=64, dtype=torch.float32, batch=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = {"q": sq, "k": sq if sk is None else sk, "v": sq if sk is None else sk}
    return {n: torch.randn(batch, heads, s, dim, generator=generator).to(dtype) for n, s in lengths.items()}


def expected(tensors, **keywords):
    """PyTorch's attention in float64."""
    return torch.nn.functional.scaled_dot_product_attention(*(tensors[n].double() for n in "qkv"), **keywords)


def assert_near(out, wanted):
    tolerance = TOLERANCE[out.dtype]
    torch.testing.assert_close(out.double(), wanted, atol=tolerance, rtol=tolerance)


def assert_answer(response, **wanted):
    """Compares a JSON answer's nested lists, in which non-finite numbers are strings."""
    assert response.status_code == 200, response.text
    answer = response.json(parse_constant=_not_strict_json)
    assert answer.keys() == wanted.keys()
    for name, values in wanted.items():
        came, values = np.array(answer[name], float), np.array(values, float)
        np.testing.assert_allclose(came, values, rtol=1e-4, atol=1e-4, strict=True, err_msg=name)


def assert_error(response, status, code, *fragments, **fields):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    assert response.headers["x-request-id"] and response.headers["x-attnd-replica"]
    assert ("retry-after" in response.headers) == (status in (429, 503))
    answer = response.json()
    assert answer.keys() == {"error", "code", *ERROR_FIELDS.get(code, ()), *fields}
    assert answer["code"] == code
    assert {name: answer[name] for name in fields} == fields
    assert len(answer["error"]) < 400
    for fragment in fragments:
        assert fragment in answer["error"]


def _not_strict_json(token):
    raise AssertionError(f"the answer holds a bare {token}")
