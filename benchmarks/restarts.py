"""How long a server takes to get ready: with no kernels, with cached or prebuilt ones, and after a fault."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

from attnd.bench.target import BenchError, BenchRequest, Target
from attnd_kernels.backends.gpu.compiler import PREBUILT
from benchmarks.serving.servers import PORT, Server, wait_ready

READY_SECONDS = 900
PIP_TARGET, WARM_TARGET, PREBUILT_TARGET = 90, 20, 20  # seconds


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


def time_start(
    event: str, device: str, target: float, variables: dict[str, str], with_faults: bool = False
) -> None:
    began = time.monotonic()
    with Server(
        "attnd", ["attnd", "serve", "--port", PORT, "--device", device], variables=variables
    ) as server:
        wait_ready([server], READY_SECONDS)
        seconds = time.monotonic() - began
        if not server.ready:
            sys.exit(1)
        print(
            f"| {event} | {seconds:.1f} s; within {target} s: {'met' if seconds <= target else 'MISSED'} |",
            flush=True,
        )
        if with_faults:
            faults(server)


def prebuild(folder: str, device: str, cache: dict[str, str]) -> None:
    """As the image's build does, with no GPU in sight. Triton's cache only makes that quicker."""
    gpu = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    command = [sys.executable, "-m", "attnd_kernels.prebuild", folder, gpu]
    subprocess.run(
        command, env=os.environ | cache | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.DEVNULL, check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.restarts", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--keep", help="an empty folder for the compiled kernels, which then stay")
    parser.add_argument("--no-faults", action="store_true", help="time only the starts")
    asked = parser.parse_args()
    print("| event | time |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        cache = {"TRITON_CACHE_DIR": asked.keep or f"{folder}/cache"}
        time_start("A first start, from pip", asked.device, PIP_TARGET, cache)
        time_start("A later start", asked.device, WARM_TARGET, cache, with_faults=not asked.no_faults)
        if asked.device != "cpu":
            prebuild(f"{folder}/prebuilt", asked.device, cache)
            as_in_the_image = {PREBUILT: f"{folder}/prebuilt", "TRITON_CACHE_DIR": f"{folder}/empty"}
            time_start("A first start, with prebuilt kernels", asked.device, PREBUILT_TARGET, as_in_the_image)


if __name__ == "__main__":
    main()
