"""Fills Triton's cache with the common kernels, in processes, where no earlier start has.

Much of a compile holds the GIL, so the threads of one process keep only about five cores busy.
"""

import fcntl
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import triton

from attnd_kernels.backends.gpu import compiler
from attnd_kernels.cgroups import usable_cores, usable_memory

log = logging.getLogger(__name__)

CHILD = [sys.executable, "-P", "-m", "attnd_kernels.prebuild"]
LEAST_JOBS, MOST_JOBS = 5, 16
BYTES_FOR_EACH_JOB = 3 << 30  # a job takes about 1 GB, and the rest of the server needs room too


def fill_cache(capability: int, progress_seconds: float) -> None:
    """Servers that share the cache and start together wait for the first of them."""
    jobs = min(usable_cores(), usable_memory() // BYTES_FOR_EACH_JOB, MOST_JOBS)
    if jobs < LEAST_JOBS or compiler.prebuilt_folder(capability):
        return
    mark = Path(triton.knobs.cache.dir) / f"attnd-{compiler.build_name(capability)}"
    mark.parent.mkdir(parents=True, exist_ok=True)
    with mark.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not mark.stat().st_size and _run_child(capability, jobs, progress_seconds):
            print("The common kernels are in this cache.", file=file)


def _run_child(capability: int, jobs: int, progress_seconds: float) -> bool:
    """What it saves in its folder is thrown away: compiling leaves each kernel in Triton's cache too."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    began = logged = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*CHILD, folder, f"sm_{capability}", f"--jobs={jobs}"],
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child,
    ):
        line = ""
        for line in map(str.strip, child.stdout or ()):
            if line.startswith("built") and (now := time.monotonic()) - logged >= progress_seconds:
                log.info("compiling the common kernels: %s after %.0f s", line, now - began)
                logged = now
    if child.returncode:
        message = "compiling in %d processes ended with status %d (%s): this one compiles the rest"
        log.warning(message, jobs, child.returncode, line)
    return not child.returncode
