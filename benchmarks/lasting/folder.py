"""What a state folder costs a decode step and a start, and how fast a cache comes back from it."""

import contextlib
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attnd
from attnd.bench import caches
from attnd.bench.load import Load
from attnd.bench.target import BenchError
from attnd.engine.tiers.sync import PERIOD
from attnd.settings import TierSettings
from benchmarks.lasting.rig import Filler, Rig, speed, verdict, wait_saved
from benchmarks.serving.rig import LLAMA, checked, mb, ms
from benchmarks.serving.servers import Server, wait_ready

LEAST_RATE, LEAST_SPEED, MOST_DELAY_SECONDS = 0.95, 0.7, 2
TURNS, TURN_SECONDS = 4, PERIOD * TierSettings().sync_seconds  # a turn holds one save of each cache
STORED_CACHES = 5
READ_BYTES = 8 << 20


def overhead(rig: Rig, server: Server, plain: Server) -> None:
    callers, tokens = rig.size(256, 8), rig.size(1024, 256)
    rates: dict[Server, list[float]] = {plain: [], server: []}
    with contextlib.ExitStack() as stack:
        scripts = {
            each: caches.steps(LLAMA, stack.enter_context(caches.filled(each.target, LLAMA, tokens, callers)))
            for each in rates
        }
        wait_saved(server)
        for each in [plain, server, server, plain] * (TURNS // 2):
            for script in scripts[each]:
                each.target.call(script[-1])
            load = Load(each.target, scripts[each], TURN_SECONDS / rig.size(1, 5), 0.3)
            rates[each].append(checked(load.run(), each.name).rate)
    without, with_folder = (", ".join(f"{rate:,.0f}" for rate in its) for its in rates.values())
    ratio = statistics.median(rates[server]) / statistics.median(rates[plain])
    print(f"{callers} callers' steps a second: {without} without --state-dir, and {with_folder} with it.")
    print(f"  {verdict(ratio, LEAST_RATE)}", flush=True)


def restart(rig: Rig, server: Server, pool: str, state: Path) -> None:
    filler, stored, began = Filler(rig, server), [], time.monotonic()
    for _ in range(STORED_CACHES):
        cache = filler.filled(rig.large_tokens)
        stored.append((cache.id, filler.probe(cache)))
    stopping = time.monotonic()
    if server.stop():
        raise BenchError(f"the server did not save its caches:\n{server.log_tail()}")
    size, ended = STORED_CACHES * rig.large_bytes, time.monotonic()
    print(f"{mb(size)} filled and saved in {ended - began:.1f} s, {ended - stopping:.1f} after SIGTERM.")

    files, ready = sorted((state / "full").glob("pages-*")), {}
    for name in "empty", "full":
        _drop_from_memory(list((state / name).glob("*")))
        began = time.monotonic()
        with rig.server(pool, f"--state-dir={state / name}") as started:
            wait_ready([started], 900)
            ready[name] = time.monotonic() - began
            if name == "full":
                filler.client, times = attnd.Client(started.target.url), []
                for cache_id, wanted in stored[:2]:
                    times.append(filler.timed_comeback(filler.client.cache(cache_id), wanted))
    delay = ready["full"] - ready["empty"]
    print(f"  ready after {ready['full']:.1f} s, and with an empty folder {ready['empty']:.1f} s; ", end="")
    print(f"at most {MOST_DELAY_SECONDS} s more: {'met' if delay <= MOST_DELAY_SECONDS else 'MISSED'}")

    plain = {threads: _read_seconds(files, rig.large_bytes, threads) for threads in (1, 8)}
    reads = ", ".join(f"{speed(rig.large_bytes, its)} in {threads}" for threads, its in plain.items())
    print(f"{mb(rig.large_bytes)} come back from the disk in {' and '.join(map(ms, times))}.")
    print(
        f"  that is {speed(rig.large_bytes, min(times))}; reading the files gives {reads} threads: ", end=""
    )
    print(verdict(min(plain.values()) / min(times), LEAST_SPEED), flush=True)


def _drop_from_memory(files: list[Path]) -> None:
    """Asks the kernel to forget its copy, so that they are read from the disk."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_seconds(files: list[Path], size: int, threads: int) -> float:
    def read(parts: list[tuple[Path, int]]) -> None:
        buffer = bytearray(READ_BYTES)
        for path, offset in parts:
            with path.open("rb", buffering=0) as file:
                os.preadv(file.fileno(), [buffer], offset)

    _drop_from_memory(files)
    parts = [(path, offset) for path in files for offset in range(0, path.stat().st_size, READ_BYTES)]
    parts = parts[-(size // READ_BYTES) :]
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(read, [parts[n::threads] for n in range(threads)]))
        return time.perf_counter() - began
