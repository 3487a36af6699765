"""Our kernels beside every peer that runs, side by side, outputs checked: `python -m benchmarks.gpu`."""

import argparse
import gc
import itertools
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import triton

from attnd_kernels import attention
from benchmarks import host
from benchmarks.cases import (
    BLOCKS,
    PLAIN,
    SUITE_TARGETS,
    SUITES,
    UNEVEN,
    UNEVEN_TARGET,
    VIDEO,
    VIDEO_TARGET,
    Case,
    Tensors,
)
from benchmarks.peers import PEERS, Call, flash_attention_3, has_flash_attention_4
from benchmarks.race import Result, race

OURS = "attnd"
MOST_WORKERS = 14


def ours(t: Tensors) -> Call:
    return lambda: attention(t.q, t.k, t.v, **t.options)


def warm(case: Case) -> None:
    """Compiles the case's kernels in this process. `race` reports whatever fails."""
    t = Tensors(case)
    for make in ours, *PEERS.values():
        with suppress(Exception):
            if call := make(t):
                call()
    _free_memory()


def run_case(case: Case) -> Result:
    result = race(Tensors(case), {OURS: ours, **PEERS})
    _free_memory()
    return result


def _free_memory() -> None:
    """The other workers share the GPU."""
    gc.collect()
    torch.cuda.empty_cache()


class Workers:
    """Processes that all compile at once, and then take turns on the GPU.

    A case is timed, with all its peers, in the process that compiled it: FA4 keeps its kernels in memory.
    """

    def __init__(self, cases: Sequence[Case]) -> None:
        count, context = min(os.cpu_count() or 1, MOST_WORKERS), multiprocessing.get_context("spawn")
        workers = [ProcessPoolExecutor(1, context) for _ in range(count)]
        self._worker_of = dict(zip(cases, itertools.cycle(workers), strict=False))
        for warming in [worker.submit(warm, case) for case, worker in self._worker_of.items()]:
            warming.result()

    def run(self, case: Case) -> Result:
        return self._worker_of[case].submit(run_case, case).result()


def right_peers(result: Result) -> set[str]:
    """A peer that rounds its bias to 16 bits gets some room."""
    return {name for name in result.seconds if name != OURS and result.errors[name] <= 4 * result.bound}


def fastest_peer(result: Result) -> str:
    return min(right_peers(result), key=result.seconds.__getitem__)


def speedup(result: Result, peer: str | None = None) -> float:
    return result.seconds[peer or fastest_peer(result)] / result.seconds[OURS]


def verdict(figure: float, target: float, label: str = "") -> str:
    return f"{target:g}x{label}: {'met' if figure >= target else 'MISSED'}"


def table_row(case: Case, result: Result) -> str:
    peer = fastest_peer(result)
    speeds = [f"{result.teraflops(name):.0f}" if name in result.seconds else "" for name in (OURS, *PEERS)]
    targets = [verdict(speedup(result), case.target)] if case.target else []
    if case.flex_target and "Flex" in result.seconds:
        over_flex = speedup(result, "Flex")
        targets.append(verdict(over_flex, case.flex_target, f" Flex ({over_flex:.2f}x)"))
    errors = f"{result.errors[OURS]:.1e} / {result.errors[peer]:.1e} / {result.bound:.1e}"
    return f"| {' | '.join([case.name, *speeds, f'{speedup(result):.2f}x', errors, '; '.join(targets)])} |"


def summary(result: Result) -> dict[str, object]:
    speeds = {name: round(result.teraflops(name), 2) for name in result.seconds}
    return {"teraflops": speeds, "errors": result.errors, "fastest_peer": fastest_peer(result)}


def run_suite(name: str, workers: Workers, results: dict[Case, Result]) -> None:
    columns = [name, OURS, *PEERS, "over the fastest", "error: ours / its / allowed", "target"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case in SUITES[name]:
        result = results[case] = workers.run(case)
        if OURS in result.failures or not result.errors[OURS] <= result.bound:
            sys.exit(f"{case.name}: our kernel failed or is wrong: {result}")
        print(table_row(case, result), flush=True)

    ratios = [speedup(results[case]) for case in SUITES[name]]
    mean, least = statistics.geometric_mean(ratios), min(ratios)
    print(f"\nOver the fastest peer: geometric mean {mean:.2f}x, least {least:.2f}x.")
    if targets := SUITE_TARGETS.get(name):
        print(f"Targets: mean {verdict(mean, targets[0])}; least {verdict(least, targets[1])}.")
    if VIDEO in SUITES[name]:
        kept = results[VIDEO].teraflops(OURS) / results[BLOCKS].teraflops(OURS)
        print(
            f"The longest over our speed on the shortest: {kept:.2f}x. Target {verdict(kept, VIDEO_TARGET)}."
        )
    if name == "uneven" and PLAIN[0] in results:
        pairs = zip(UNEVEN, PLAIN, strict=True)
        kept = statistics.geometric_mean(
            results[a].teraflops(OURS) / results[b].teraflops(OURS) for a, b in pairs
        )
        print(f"Over our speed at even lengths: {kept:.2f}x. Target {verdict(kept, UNEVEN_TARGET)}.")
    for case in SUITES[name]:
        for peer, failure in results[case].failures.items():
            print(f"- {peer} did not run {case.name}: {failure}")
        for peer in results[case].seconds.keys() - right_peers(results[case]) - {OURS}:
            print(f"- {peer} does not count for {case.name}: it is off by {results[case].errors[peer]:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every = [*SUITES, "host"]
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(every)}; all by default")
    parser.add_argument("--json", type=Path, help="also save the speeds here, for `benchmarks.chart`")
    arguments = parser.parse_args()
    names = arguments.suites or every
    if unknown := set(names) - set(every):
        parser.error(f"no suite is named {', '.join(unknown)}")
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU. For the CPU, run `python -m benchmarks.cpu`.")

    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    workers = Workers([case for name in names for case in SUITES.get(name, ())])

    card = torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, triton {triton.__version__}. Speeds in TFLOP/s.")
    print("They are the device's own, from CUDA graphs; the host's time is in the suite `host`.")
    for version, installed in (3, flash_attention_3()), (4, has_flash_attention_4()):
        if not installed:
            print(
                f"FlashAttention-{version} is not installed, so ratios and targets leave out a strong peer."
            )
    results: dict[Case, Result] = {}
    suites = {}
    for name in names:
        if name == "host":
            host.report()
            continue
        run_suite(name, workers, results)
        suites[name] = {case.name: summary(results[case]) for case in SUITES[name]}
        if arguments.json:
            arguments.json.write_text(json.dumps({"card": card, "suites": suites}, indent=1))


if __name__ == "__main__":
    main()
