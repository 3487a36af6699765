"""What a core of HAProxy carries with deploy/haproxy's files: python -m benchmarks.proxy

It needs haproxy, wrk and openssl. A second HAProxy stands in for the replicas. The figures are over the
proxy's own processor time, so the three programs may share cores.
"""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from attnd.bench.workloads import Heads, attention

START = Path(__file__).parents[1] / "deploy/haproxy/start.sh"
SECONDS = 8

# Each is heads, tokens, and whether the call is pinned to a replica.
CASES = {"a decode step": (Heads(32, 8, 128), 1, True), "a mean mixed request": (Heads(8, 8, 64), 264, False)}

STAND_IN = """
global
    tune.bufsize 2000000
    maxconn 200
    nbthread 1
frontend replica
    mode http
    timeout client 1m
    bind {address}
    http-request return status 200 if METH_GET
    http-request wait-for-body time 1m
    http-request return status 200 content-type application/x-safetensors file {folder}/answer
"""


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "{}:{}".format(*probe.getsockname())


@contextlib.contextmanager
def running(*command: str | Path, **variables: str) -> Iterator[psutil.Process]:
    variables["PATH"] = f"{os.environ['PATH']}:/usr/sbin"
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        try:
            time.sleep(3)  # for its first health checks
            if child.poll() is not None:
                raise SystemExit(f"{command[0]} did not start")
            yield psutil.Process(child.pid)
        finally:
            child.terminate()


def measure(folder: Path, is_pinned: bool, tls_file: Path | None) -> float:
    """Requests for each second of the proxy's processor time."""
    replica, listen = free_address(), free_address()
    (folder / "replica.cfg").write_text(STAND_IN.format(address=replica, folder=folder))
    (folder / "post.lua").write_text(f'wrk.method = "POST"\nwrk.body = io.open("{folder}/body"):read("*a")')
    variables = {"PROXY_SERVERS": f"a={replica}", "PROXY_LISTEN": listen, "PROXY_ADMIN": free_address()}
    variables |= {"PROXY_THREADS": "1", "PROXY_MAXCONN": "256", "TMPDIR": str(folder)}
    if tls_file:
        variables["PROXY_TLS_FILE"] = str(tls_file)
    load = ["wrk", "-t1", "-c16", f"-d{SECONDS}", "--timeout=60", f"-s{folder}/post.lua"]
    load += ["-HX-Attnd-Replica: a"] * is_pinned + [f"http{'s' if tls_file else ''}://{listen}/v1/attention"]
    with running("haproxy", "-db", "-f", folder / "replica.cfg"), running(START, **variables) as master:
        (proxy,) = master.children()
        before = sum(proxy.cpu_times()[:2])
        report = subprocess.run(load, check=True, capture_output=True, text=True).stdout
        seconds: float = sum(proxy.cpu_times()[:2]) - before
    if re.search(r"Non-2xx|Socket errors|\b0 requests", report):
        raise SystemExit(report)
    return int(re.findall(r"(\d+) requests in", report)[0]) / seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, pem = Path(name), Path(name, "tls.pem")
        certify = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=attnd -out {pem} -keyout {pem}.key"
        subprocess.run(certify.split(), check=True, capture_output=True)
        print("| case | KB in and out | TLS | requests a second | GB/s |\n|---|--:|---|--:|--:|")
        for case, (heads, tokens, is_pinned) in CASES.items():
            size = (folder / "body").write_bytes(b"".join(attention(heads, tokens, tokens).body))
            size += (folder / "answer").write_bytes(bytes(2 * tokens * heads.query * heads.size))
            for tls_file in None, pem:
                rate = measure(folder, is_pinned, tls_file)
                figures = f"{rate:,.0f} | {rate * size / 1e9:.2f}"
                print(
                    f"| {case} | {size / 1e3:,.0f} | {'yes' if tls_file else 'no'} | {figures} |", flush=True
                )


if __name__ == "__main__":
    main()
