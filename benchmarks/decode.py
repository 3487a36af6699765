"""Our kernels over shuffled pages beside the peers, outputs checked: `python -m benchmarks.decode`.

FlashInfer takes part if it is installed. It compiles for a few minutes on first use.
"""

import argparse
import ast
import gc
import multiprocessing
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import triton

from attnd_kernels import attention
from attnd_kernels.backends.decode.backend import DecodeBackend, DecodeVariant
from attnd_kernels.backends.gpu import driver
from attnd_kernels.backends.gpu.compiler import current_stream
from attnd_kernels.backends.gpu.staging import SEGMENT_BYTES, Staging
from attnd_kernels.dispatch import HOPPER_CAPABILITY, gpu_backends
from benchmarks import flashinfer_peers
from benchmarks.contexts import Contexts
from benchmarks.decode_cases import FP8_GQA, GQA, SUITES, UNCACHED, Case
from benchmarks.gpu import OURS, fastest_peer, speedup, verdict
from benchmarks.peers import Call
from benchmarks.race import Result, measure

Makers = Mapping[str, Callable[[], Call | None]]

PEERS: dict[str, Callable[[Contexts], Call | None]] = {
    "FA3": Contexts.fa3,
    "cuDNN": Contexts.cudnn,
    "FA2": Contexts.fa2,
    **flashinfer_peers.PEERS,
}
RESIDENT = "tables on the device"


def decoding(contexts: Contexts, trial: str = "", uploads: bool = True, **options: Any) -> Call:
    """Each call sends its tables, as a served step does; or else they are on the device beforehand."""
    changes = {name: ast.literal_eval(text) for name, text in (p.split("=") for p in trial.split(",") if p)}
    usual = contexts.job(**options)
    variant = cast(DecodeVariant, usual.variant)
    variant = variant._replace(settings=variant.settings._replace(**changes))
    backends = gpu_backends(contexts.q.device, HOPPER_CAPABILITY, usual.backend == "wide")
    backend = cast(DecodeBackend, next(each for each in backends if each.name == usual.backend))
    backend.compile(variant)
    job = backend.prepare_as(variant, usual.problem, usual.inputs, usual.paged)
    launch = backend.upload([job], lasting=True)
    tables = cast(Staging, launch.held[0])

    def call() -> torch.Tensor:
        if uploads:  # as the ring buffer does, which a graph cannot capture
            stream, size = current_stream(contexts.q.device), len(tables.source)
            copy = backend.fetch if size <= SEGMENT_BYTES else driver.copy
            copy(tables.address, tables.source.data_ptr(), size, stream)
        backend.launch(launch)
        return job.outputs["out"]

    return call


def prefilling(contexts: Contexts, **options: Any) -> Call:
    job = contexts.job(**options)

    def call() -> torch.Tensor:
        contexts.dispatcher.run([job])
        return job.outputs["out"]

    return call


def run(contexts: Contexts, ours: Makers, others: Makers, **options: Any) -> Result:
    result, error = contexts.judge(**options)
    measure({**ours, **others}, error, result)
    for name in ours:
        if name in result.failures or not result.errors[name] <= result.bound:
            sys.exit(f"{name} failed or is wrong: {result}")
    for name, failure in result.failures.items():
        print(f"({name} did not run: {failure})")
    return result


def report_suite(cases: Sequence[Case], trials: Sequence[str]) -> None:
    columns = ["case", f"{OURS}, us", RESIDENT, "GB/s", "peers, us"]
    columns += "over the fastest paged", "over the fastest", "over ours on"
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case in cases:
        print(f"| {' | '.join(_cells(case, trials))} |", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


def _cells(case: Case, trials: Sequence[str]) -> list[str]:
    contexts = Contexts(case)
    ours = {OURS: partial(decoding, contexts), RESIDENT: partial(decoding, contexts, uploads=False)}
    ours |= {trial: partial(decoding, contexts, trial) for trial in trials}
    result = run(contexts, ours, {name: partial(make, contexts) for name, make in PEERS.items()})
    seconds = {name: result.seconds[name] if name == OURS else result.seconds.pop(name) for name in ours}
    # A peer's fp8 has other scales, and so other roundings, than the keys that the reference reads.
    bound = result.bound * (8 if case.shape.storage_dtype else 2)
    for name in [name for name in result.seconds if not result.errors[name] <= bound]:
        print(f"({name} is left out: it is off by {result.errors[name]:.1e}, past {bound:.1e})")
        del result.seconds[name]

    peers = [f"{name} {time * 1e6:.1f}" for name, time in result.seconds.items() if name != OURS]
    over_ours = ""
    if case.baseline:
        other = Contexts(case.baseline)
        ratio = run(other, {OURS: partial(decoding, other)}, {}).seconds[OURS] / seconds[OURS]
        over_ours = f"{case.baseline.name}: {ratio:.2f}x"
        over_ours += f"; {verdict(ratio, case.baseline_target)}" if case.baseline_target else ""
    return [
        case.name,
        "; ".join([f"{seconds[OURS] * 1e6:.1f}", *(f"{name} {seconds[name] * 1e6:.1f}" for name in trials)]),
        f"{seconds[RESIDENT] * 1e6:.1f}",
        f"{contexts.key_bytes / seconds[OURS] / 1e9:.0f}",
        ", ".join(peers),
        _over_paged(case, result),
        f"{speedup(result):.2f}x {fastest_peer(result)}" if peers else "",
        over_ours,
    ]


def _over_paged(case: Case, result: Result) -> str:
    """Only FlashInfer's kernels read pages as ours do, so the targets are set against them."""
    paged = result.seconds.keys() & flashinfer_peers.PEERS.keys()
    if not paged:
        return ""
    fastest = min(paged, key=result.seconds.__getitem__)
    ratio = speedup(result, fastest)
    return f"{ratio:.2f}x {fastest}" + (f"; {verdict(ratio, case.target)}" if case.target else "")


def report_alibi() -> None:
    contexts = Contexts(SUITES["bfloat16"][0])
    ours, plain = partial(decoding, contexts, bias="alibi"), partial(decoding, contexts)
    kept = speedup(run(contexts, {OURS: ours}, {"plain": plain}, bias="alibi"), "plain")
    print(f"\nWith ALiBi, {contexts.case.name}: {kept:.3f}x of ours without; {verdict(kept, 0.95)}.")


def report_window() -> None:
    short = Contexts(Case("", (1024,)))
    options: dict[str, Any] = {"mask": "b:1023,0"}
    run(short, {OURS: partial(decoding, short, **options)}, {}, **options)
    for length in 131072, 131072 + 37:
        long = Contexts(Case("", (length,)))
        ours, short_one = partial(decoding, long, **options), partial(decoding, short, **options)
        seconds = run(long, {OURS: ours}, {"short": short_one}, **options).seconds
        ratio = seconds[OURS] / seconds["short"]
        print(
            f"\nWindow 1024 on {length} tokens: {seconds[OURS] * 1e6:.1f} us, {ratio:.2f}x the time on 1024. "
            f"Target at most 1.2x: {'met' if ratio <= 1.2 else 'MISSED'}."
        )


def report_prefill() -> None:
    case = Case("", (32768 + 2048,), GQA, rows=2048)
    c, in_fp8 = Contexts(case), Contexts(replace(case, shape=FP8_GQA))
    ours: Makers = {
        OURS: partial(prefilling, c),
        "unpaged": lambda: lambda: attention(c.q, c.k, c.v, layout="bshd", mask="b"),
    }
    result = run(c, ours, {"FA3": c.fa3})
    result.seconds["fp8"] = run(in_fp8, {OURS: partial(prefilling, in_fp8)}, {}).seconds[OURS]
    speeds = ", ".join(f"{name} {result.teraflops(name):.0f}" for name in result.seconds)
    paged, fp8 = speedup(result, "unpaged"), 1 / speedup(result, "fp8")
    print(f"\n2048 rows onto 32768 cached, TFLOP/s: {speeds}.")
    print(f"Paged over unpaged: {paged:.3f}x; {verdict(paged, 0.9)}.")
    print(f"fp8 over bfloat16: {fp8:.3f}x; {verdict(fp8, 0.85)}.")


def report_uncached() -> None:
    print()
    for case in UNCACHED:
        result = _uncached(Contexts(case))
        times = ", ".join(f"{who} {seconds * 1e6:.1f}" for who, seconds in result.seconds.items())
        ratio = speedup(result)
        print(f"{case.name}, with no cache, us: {times}. {ratio:.2f}x; {verdict(ratio, case.target or 1)}.")


def _uncached(c: Contexts) -> Result:
    ours: Makers = {OURS: lambda: lambda: attention(c.q, c.k, c.v, layout="bshd", mask="b")}
    if c.case.rows > 1:
        return run(c, ours, {"SDPA": c.causal_sdpa})
    return run(c, ours, {"FA3": c.fa3, "cuDNN": c.cudnn, "FA2": c.fa2})


REPORTS = {
    "alibi": report_alibi,
    "uncached": report_uncached,
    "window": report_window,
    "prefill": report_prefill,
}


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [*SUITES, *REPORTS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--try", dest="trials", nargs="+", default=[], help="settings such as keys=128,stages=2"
    )
    asked = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}.")
    print("bfloat16, 32 query heads on 8 key heads of size 128, unless named. Device time, from CUDA graphs.")
    if flashinfer_peers.is_installed():
        cases = [case for name in asked.only for case in SUITES.get(name, ())]
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            list(pool.map(flashinfer_peers.warm, flashinfer_peers.builds(cases)))
    for name in asked.only:
        if name in SUITES:
            report_suite(SUITES[name], asked.trials)
        else:
            REPORTS[name]()


if __name__ == "__main__":
    main()
