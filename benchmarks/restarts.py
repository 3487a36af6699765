"""How long a server takes to get ready: with no compiled kernels, with them, and after a fault."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable

from attnd.bench.target import BenchError, BenchRequest, Target
from benchmarks.serving.servers import PORT, Server, wait_ready

READY_SECONDS = 900
WARM_TARGET = 20  # seconds


def is_ready(target: Target) -> bool:
    try:
        Target(target.url, timeout=READY_SECONDS).call(BenchRequest(path="/health/ready", method="GET"))
    except BenchError:
        return False
    return True


def seconds_until(condition: Callable[[], bool], began: float) -> float:
    while not condition():
        if time.monotonic() - began > READY_SECONDS:
            sys.exit("The server did not recover.")
        time.sleep(0.02)
    return time.monotonic() - began


def start(device: str) -> tuple[Server, float]:
    began = time.monotonic()
    server = Server("attnd", ["attnd", "serve", "--port", PORT, "--device", device])
    wait_ready([server], READY_SECONDS)
    return server, time.monotonic() - began


def faults(server: Server) -> None:
    for event, harm in ("killed", "kill"), ("frozen", "suspend"):
        (engine,), began = server.processes("attnd.engine.main"), time.monotonic()
        getattr(engine, harm)()
        noticed = seconds_until(lambda: not is_ready(server.target), began)
        back = seconds_until(lambda: is_ready(server.target), began)
        print(f"| The engine is {event} | not ready at {noticed:.1f} s; ready at {back:.1f} s |", flush=True)
    began = time.monotonic()
    for worker in server.processes("attnd.api.main"):
        worker.kill()
    print(
        f"| All workers are killed | ready at {seconds_until(lambda: is_ready(server.target), began):.1f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.restarts", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--keep", help="an empty folder for the compiled kernels, which then stay")
    asked = parser.parse_args()
    print("| event | time |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = asked.keep or folder
        for is_warm in False, True:
            server, seconds = start(asked.device)
            with server:
                if not server.ready:
                    sys.exit(1)
                verdict = f"; under {WARM_TARGET} s: {'met' if seconds < WARM_TARGET else 'MISSED'}"
                print(
                    f"| A {'warm' if is_warm else 'cold'} start | {seconds:.1f} s{verdict * is_warm} |",
                    flush=True,
                )
                if is_warm:
                    faults(server)


if __name__ == "__main__":
    main()
