"""attnd over HTTP on loopback, beside two baselines and an echo, with answers checked."""

import argparse
import contextlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version

from attnd.bench.report import stages_text
from benchmarks.serving import cached, overload, stateless
from benchmarks.serving.rig import Rig, Row
from benchmarks.serving.servers import PORT, Server, wait_ready

# Each with the servers that it needs.
CASES: dict[str, tuple[Callable[[Rig], Iterator[Row]], set[str]]] = {
    "step": (cached.step, {"attnd"}),
    "context": (cached.context, {"attnd"}),
    "fork": (cached.fork, {"attnd"}),
    "decode": (cached.decode, {"attnd"}),
    "lone": (stateless.lone, {"attnd", "naive", "litserve"}),
    "mixed": (stateless.mixed, {"attnd", "litserve"}),
    "large": (stateless.large, {"attnd"}),
    "fairness": (stateless.fairness, {"attnd"}),
    "overload": (overload.overload, {"small queue"}),
    "parsing": (overload.parsing, {"attnd"}),
}
# Batch size, batch timeout in seconds, workers, and API servers.
LITSERVE_SETTINGS = [
    (8, 0, 1, 1),
    (8, 0.002, 4, 4),
    (16, 0.01, 4, 8),
    (32, 0.02, 2, 8),
]
READY_SECONDS, RECOVERY_SECONDS = 150, 20
COLUMNS = ["case", "attnd", "beside", "figure", "target", "attnd's median stages, ms"]


def start(kind: str, device: str, workers: int | None) -> Iterator[Server]:
    serve = ["attnd", "serve", "--port", PORT, "--device", device]
    serve += ["--workers", str(workers)] if workers else []
    # Servers share the device, so none may take a share of what happens to be free.
    cache_bytes = 1 << (33 if device == "cuda" else 28)
    if kind == "attnd":
        yield Server(kind, [*serve, f"--cache-bytes={cache_bytes}"], echo=True)
    elif kind == "small queue":
        flags = f"--cache-bytes={cache_bytes // 4}", f"--max-queue-requests={overload.QUEUE_REQUESTS}"
        yield Server("attnd with a small queue", [*serve, *flags])
    elif kind == "naive":
        yield Server(kind, ["benchmarks.serving.peers.naive", PORT, device])
    else:
        for setting in LITSERVE_SETTINGS[: None if device == "cuda" else 2]:
            name = "LitServe (batch {}, timeout {} s, workers {}, API servers {})".format(*setting)
            yield Server(name, ["benchmarks.serving.peers.lit", PORT, device, *map(str, setting)], rests=True)


def describe(device: str) -> str:
    card = f"The CPU ({platform.machine()}), scaled down, so that the targets say nothing"
    if device == "cuda":
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        card = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[0]
    packages = []
    for name in "torch", "fastapi", "uvicorn", "litserve":
        with contextlib.suppress(PackageNotFoundError):
            packages.append(f"{name} {version(name)}")
    return f"{card}; {len(os.sched_getaffinity(0))} cores; {', '.join(packages)}"


def print_row(row: Row) -> None:
    verdict = f"{row.target}: {'met' if row.met else 'MISSED'}" if row.target else ""
    cells = [
        row.case,
        row.ours,
        row.beside,
        row.figure,
        verdict,
        stages_text(row.result) if row.result else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def run_cases(rig: Rig, names: list[str]) -> list[str]:
    """Returns the names of those that failed."""
    print(f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    failed, took = [], []
    for name in names:
        began = time.monotonic()
        try:
            for row in CASES[name][0](rig):
                print_row(row)
        except Exception as error:
            failed.append(name)
            print_row(Row(name, f"FAILED: {type(error).__name__}: {error}"))
            for kind in CASES[name][1]:
                rig.server(kind).recover(RECOVERY_SECONDS)
        took.append(f"{name} {time.monotonic() - began:.0f}")
    print("", *(f"- {note}" for note in [*rig.notes, f"Seconds taken: {', '.join(took)}"]), sep="\n")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a scaled-down trial"
    )
    parser.add_argument("--workers", type=int, help="for `attnd serve`")
    arguments = parser.parse_args()
    names, device = arguments.cases or list(CASES), arguments.device
    if unknown := set(names) - set(CASES):
        parser.error(f"no case is named {', '.join(unknown)}")
    if device == "cuda" and not shutil.which("nvidia-smi"):
        sys.exit("This needs an NVIDIA GPU. For a scaled-down trial, add --device cpu.")

    for number in signal.SIGTERM, signal.SIGHUP:  # so that the servers end too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        servers = {
            kind: [stack.enter_context(server) for server in start(kind, device, arguments.workers)]
            for kind in sorted({kind for name in names for kind in CASES[name][1]})
        }
        wait_ready([server for group in servers.values() for server in group], READY_SECONDS)
        print(f"{describe(device)}. Workers: {arguments.workers or 'the default'}.")
        print(f"Times are medians unless named. The servers took {time.monotonic() - began:.0f} s to start.")
        if failed := run_cases(Rig(servers, smoke=device == "cpu"), names):
            for kind in servers.keys() & {"attnd", "small queue"}:
                print(
                    f"\nThe log of {servers[kind][0].name} ends:\n{servers[kind][0].log_tail()}",
                    file=sys.stderr,
                )
            sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
