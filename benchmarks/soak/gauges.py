"""What a server holds, sampled from outside, and how much of it may grow."""

import contextlib
import math
import subprocess
from collections.abc import Sequence
from statistics import median

import psutil

from attnd.bench.target import Target
from benchmarks.serving.servers import metrics

Sample = dict[str, float]

MB = 1e6
# The most that each may rise by. Pools of threads and processes fill as they are needed, and allocators keep
# their peaks. The others come and go with the load, or are shared; the server's must be 0 in the end.
SLACK = {"memory, MB": 100, "GPU memory, MB": 200, "open files": 24, "threads": 16}


def take_sample(target: Target, on_gpu: bool) -> Sample:
    """Of all the processes that this one has started."""
    found, processes = metrics(target), psutil.Process().children(recursive=True)
    sample: Sample = dict.fromkeys(("memory, MB", "open files", "threads"), 0)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            # PSS less that of libraries, which changes as other programs start and end.
            sizes = (part.pss if "memfd:" in part.path else part.anonymous for part in process.memory_maps())
            sample["memory, MB"] += sum(sizes) / MB
            sample["open files"] += process.num_fds()
            sample["threads"] += process.num_threads()
    sample |= _gpu_memory({process.pid for process in processes}) if on_gpu else {}
    return sample | {f"{name}, MB": found[name] / MB for name in ("attnd_cache_bytes", "attnd_queue_bytes")}


def report_growth(samples: Sequence[Sample]) -> list[str]:
    """Prints the medians of the first and the last quarter, and returns the faults."""
    quarter, faults = math.ceil(len(samples) / 4), []
    print(f"\n| median of {quarter} samples | first quarter | last quarter |\n|---|---|---|")
    for name in samples[0]:
        values = [sample[name] for sample in samples if name in sample]
        first, last = median(values[:quarter]), median(values[-quarter:])
        print(f"| {name} | {first:.1f} | {last:.1f} |")
        if last - first > SLACK.get(name, math.inf):
            faults.append(f"{name}: grew from {first:.0f} to {last:.0f}")
    return faults


def _gpu_memory(pids: set[int]) -> Sample:
    """In a container the driver may know the processes by other numbers."""

    def ask(query: str) -> list[list[str]]:
        command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
        lines = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
        return [line.split(",") for line in lines.splitlines()]

    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        if own := [
            int(used) for pid, used in ask("--query-compute-apps=pid,used_memory") if int(pid) in pids
        ]:
            return {"GPU memory, MB": sum(own) * 2**20 / MB}
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        used = sum(int(used) for (used,) in ask("--query-gpu=memory.used"))
        return {"GPU memory of all programs, MB": used * 2**20 / MB}
    return {}
