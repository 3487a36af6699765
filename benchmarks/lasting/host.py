"""A large cache comes back from the host, beside a plain copy of as many pinned bytes."""

import statistics
import time

import torch

from benchmarks.lasting.rig import Filler, Rig, speed, verdict
from benchmarks.serving.rig import mb, ms
from benchmarks.serving.servers import Server, metrics

LEAST_SPEED = 0.8
TURNS = 5


def comeback(rig: Rig, server: Server) -> None:
    filler, alone, swapping = Filler(rig, server), [], []
    with filler.filled(rig.large_tokens) as cache:
        wanted = filler.probe(cache)
        for turn in range(TURNS + 2):
            with filler.filled(rig.large_tokens):  # which pushes the first down
                if turn >= TURNS:
                    swapping.append(filler.timed_comeback(cache, wanted))
                    continue
            before = metrics(server.target)["attnd_tier_copied_bytes_total"]
            seconds = filler.timed_comeback(cache, wanted)
            alone.append((seconds, metrics(server.target)["attnd_tier_copied_bytes_total"] - before))
    seconds, size = statistics.median_low(alone)
    plain = _pinned_copy_seconds(rig, size)
    print(f"{mb(size)} come back from the host in {ms(seconds)}, or {speed(size, seconds)}.")
    print(f"  a pinned copy goes at {speed(size, plain)}: {verdict(plain / seconds, LEAST_SPEED)}")
    print(f"  where as much must first go down: {ms(min(swapping))}", flush=True)


def _pinned_copy_seconds(rig: Rig, size: int) -> float:
    source = torch.empty(size, dtype=torch.uint8, pin_memory=rig.device == "cuda").fill_(1)
    target, times = source.to(rig.device, copy=True), []
    for _ in range(TURNS):
        began = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - began)
    return statistics.median(times)
