"""The `cpu` back end beside PyTorch's SDPA: `python -m benchmarks.cpu`."""

import argparse
import multiprocessing
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnd_kernels
from attnd_kernels import reference

HEADS, TOKENS, HEAD_DIM = 8, 2048, 64
LONG_TOKENS = 32768


class Case(NamedTuple):
    name: str
    options: dict[str, Any]
    peer: dict[str, Any]  # SDPA's arguments for the same attention. Its masks are made before the timing


def cases() -> list[Case]:
    window, _ = reference.structure("b:127,0", TOKENS, TOKENS)
    causal, distance = reference.structure("b", TOKENS, TOKENS)
    slopes = torch.tensor(reference.paper_slopes(HEADS))[None, :, None, None]
    alibi = (-slopes * distance.abs()).masked_fill(~causal, -torch.inf)
    bias = torch.randn(1, HEADS, TOKENS, TOKENS)
    return [
        Case("no mask", {}, {}),
        Case("causal", {"mask": "causal"}, {"is_causal": True}),
        Case("window of 128", {"mask": "b:127,0"}, {"attn_mask": torch.where(window, 0.0, -torch.inf)}),
        Case("causal ALiBi", {"mask": "causal", "bias": "alibi"}, {"attn_mask": alibi}),
        Case("elementwise bias", {"bias_values": bias}, {"attn_mask": bias}),
    ]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(case: Case, rounds: int) -> str:
    q, k, v = torch.randn(3, 1, HEADS, TOKENS, HEAD_DIM)
    ours = partial(attnd_kernels.attention, q, k, v, **case.options)
    peer = partial(sdpa, q, k, v, **case.peer)

    exact, plain = (reference.attention(q, k, v, **case.options, plain=plain) for plain in (False, True))
    our_error, peer_error = (float((call() - exact).abs().max()) for call in (ours, peer))
    if not our_error <= reference.error_bound(exact, plain, q.dtype) or not peer_error < 1e-4:
        sys.exit(
            f"{case.name}: wrong output, with errors of {our_error:.1e} (ours) and {peer_error:.1e} (SDPA)"
        )

    # Alternating, so that a busy machine slows both alike.
    times = [(seconds(ours), seconds(peer)) for _ in range(rounds)]
    our_ms, peer_ms = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
    return (
        f"| {case.name} | {our_ms:.1f} | {peer_ms:.1f} | {peer_ms / our_ms:.2f}x "
        f"| {our_error:.1e} | {peer_error:.1e} |"
    )


def long_sequence(options: dict[str, Any]) -> str:
    """Run in a new process, since a peak of memory cannot be reset. The figure includes the tensors."""
    attnd_kernels.attention(*torch.randn(3, 8, HEAD_DIM), **options)
    idle = psutil.Process().memory_info().rss
    q, k, v = torch.randn(3, LONG_TOKENS, HEAD_DIM)
    start = time.perf_counter()
    out = attnd_kernels.attention(q, k, v, **options)
    elapsed = time.perf_counter() - start
    above_idle = peak_bytes() - idle
    torch.testing.assert_close(out[-16:], reference.attention(q[-16:], k, v, **options).float())
    return f"{above_idle / 1e6:.0f} | {elapsed:.2f}"


def peak_bytes() -> int:
    # On Linux, `getrusage` counts the peak of the process that started this one too.
    if peak := proc_field("/proc/self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def proc_field(path: str, name: str) -> str | None:
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)

    cpu = proc_field("/proc/cpuinfo", "model name") or platform.processor()
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"{cpu} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"float32, {HEADS} heads of {HEAD_DIM}, {TOKENS} tokens; medians of {rounds} rounds\n")
    print("| case | ours, ms | SDPA, ms | speed | our error | SDPA's error |\n|---|--:|--:|--:|--:|--:|")
    for case in cases():
        print(compare(case, rounds), flush=True)

    print(f"\n| one head of {LONG_TOKENS} tokens | MB above idle | seconds |\n|---|--:|--:|")
    for name, extra in (
        ("causal", {}),
        ("causal ALiBi", {"bias": "alibi"}),
        ("causal softcap", {"softcap": 30}),
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(
                f"| {name} | {process.submit(long_sequence, {'mask': 'b', **extra}).result()} |", flush=True
            )


if __name__ == "__main__":
    main()
