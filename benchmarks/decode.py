"""Our kernels over shuffled pages beside the peers over plain tensors: `python -m benchmarks.decode`."""

import argparse
import ast
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton

from attnd_kernels import attention
from attnd_kernels.backends.decode import tuning
from attnd_kernels.backends.decode.backend import DecodeBackend
from benchmarks.contexts import Contexts
from benchmarks.gpu import OURS, fastest_peer, speedup, verdict
from benchmarks.peers import Call
from benchmarks.race import Result, measure

Makers = Mapping[str, Callable[[], Call | None]]

STEPS = {
    "64x4096": [4096] * 64,
    "1x131072": [131072],
    "ragged: 32768, and 63 of 512 to 4224": [32768] + [512 + 128 * (n % 30) for n in range(63)],
}
PEERS = "FA3", "cuDNN", "FA2"


def decoding(contexts: Contexts, trial: str = "", uploads: bool = False, **options: Any) -> Call:
    """Its tables are on the device before the timing, as the peers' lengths are; unless it `uploads` them."""
    changes = {name: ast.literal_eval(text) for name, text in (p.split("=") for p in trial.split(",") if p)}
    usual = tuning.configure
    with patch.object(tuning, "configure", lambda *request: usual(*request)._replace(**changes)):
        job = contexts.job("decode", **options)
    backend = DecodeBackend(contexts.q.device)
    backend.compile(job.variant)
    launches = [backend.upload([job], lasting=True)]

    def call() -> torch.Tensor:
        if uploads:
            launches.append(backend.upload([job], lasting=True))
        backend.launch(launches[-1])
        return job.outputs["out"]

    return call


def planned(contexts: Contexts, **options: Any) -> Call:
    job = contexts.job("hopper" if contexts.dispatcher.backend == "hopper" else "portable", **options)

    def call() -> torch.Tensor:
        contexts.dispatcher.run([job])
        return job.outputs["out"]

    return call


def run(contexts: Contexts, ours: Makers, peers: Makers, **options: Any) -> Result:
    result, error = contexts.judge(**options)
    measure({**ours, **peers}, error, result)
    for name in ours:
        if name in result.failures or not result.errors[name] <= result.bound:
            sys.exit(f"{name} failed or is wrong: {result}")
    for name, failure in result.failures.items():
        print(f"({name} did not run: {failure})")
    return result


def report_steps(trials: Sequence[str]) -> None:
    columns = ["GB/s of K and V", OURS, *PEERS, "over the fastest", "with the tables' upload", "with ALiBi"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    over_fa3, notes = [], []
    for name, lengths in STEPS.items():
        contexts = Contexts(lengths)
        ours = {OURS: partial(decoding, contexts), "upload": partial(decoding, contexts, uploads=True)}
        ours |= {trial: partial(decoding, contexts, trial) for trial in trials}
        ours["prefill's kernel"] = partial(planned, contexts)
        result = run(contexts, ours, {"FA3": contexts.fa3, "cuDNN": contexts.cudnn, "FA2": contexts.fa2})
        with_alibi = {t or OURS: partial(decoding, contexts, t, bias="alibi") for t in ("", *trials)}
        alibi = run(contexts, with_alibi, {"plain": partial(decoding, contexts)}, bias="alibi")

        speeds = {who: f"{contexts.key_bytes / seconds / 1e9:.0f}" for who, seconds in result.seconds.items()}
        others = {who: result.seconds.pop(who) for who in ours if who != OURS}
        ratio, kept = speedup(result), speedup(alibi, "plain")
        cells = [
            name,
            *(speeds.get(who, "") for who in (OURS, *PEERS)),
            f"{ratio:.3f}x {fastest_peer(result)}; {verdict(ratio, 0.95)}",
            speeds["upload"],
            f"{kept:.3f}x of ours; {verdict(kept, 0.95)}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        over_fa3 += [speedup(result, "FA3")] if "FA3" in result.seconds else []
        for who in sorted(others.keys() - {"upload"}):
            biased = (
                f", with ALiBi {contexts.key_bytes / alibi.seconds[who] / 1e9:.0f}" if who in trials else ""
            )
            notes.append(f"- {name}, {who}: {speeds[who]}{biased}")
    if over_fa3:
        mean = statistics.geometric_mean(over_fa3)
        print(f"\nOver FA3: geometric mean {mean:.3f}x. Target {verdict(mean, 1.0)}.")
    print("\n".join(notes))


def report_window() -> None:
    short = Contexts([1024])
    options: dict[str, Any] = {"mask": "b:1023,0"}
    run(short, {OURS: partial(decoding, short, **options)}, {}, **options)
    for length in 131072, 131072 + 37:
        long = Contexts([length])
        ours, short_one = partial(decoding, long, **options), partial(decoding, short, **options)
        seconds = run(long, {OURS: ours}, {"short": short_one}, **options).seconds
        ratio = seconds[OURS] / seconds["short"]
        print(
            f"\nWindow 1024 on {length} tokens: {seconds[OURS] * 1e6:.1f} us, {ratio:.2f}x the time on 1024. "
            f"Target at most 1.2x: {'met' if ratio <= 1.2 else 'MISSED'}."
        )


def report_prefill() -> None:
    c = Contexts([32768 + 2048], rows=2048)
    ours: Makers = {
        OURS: partial(planned, c, mask="b"),
        "unpaged": lambda: lambda: attention(c.q, c.k, c.v, layout="bshd", mask="b"),
    }
    result = run(c, ours, {"FA3": c.fa3}, mask="b")
    speeds = ", ".join(f"{name} {result.teraflops(name):.0f}" for name in result.seconds)
    kept = speedup(result, "unpaged")
    print(f"\n2048 rows onto 32768 cached, TFLOP/s: {speeds}. {kept:.3f}x of unpaged; {verdict(kept, 0.9)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--try", dest="trials", nargs="+", default=[], help="settings such as keys=128,stages=2"
    )
    trials = parser.parse_args().trials
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}.")
    print("bfloat16, 32 query heads on 8 key heads of size 128. Device time, from CUDA graphs.")
    report_steps(trials)
    report_window()
    report_prefill()


if __name__ == "__main__":
    main()
