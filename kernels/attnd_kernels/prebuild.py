"""Compiles the common kernels into a folder. It needs no GPU.

A process whose ATTND_PREBUILT_KERNELS names that folder loads them from it, and never writes to it. They
serve only the same release of Triton and the same source of attnd_kernels.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path

from attnd_kernels.append_kernel import Appender
from attnd_kernels.backends.gpu.compiler import INTERPRETED, Kernel
from attnd_kernels.backends.gpu.first_start import MOST_JOBS
from attnd_kernels.cgroups import usable_cores
from attnd_kernels.dispatch import CPU, HOPPER_CAPABILITY, gpu_backends
from attnd_kernels.widening import Widener


@cache
def common_kernels(capability: int) -> list[Kernel]:
    """All that `Dispatcher.warm_up` loads on such a GPU, each once, and in the same order in any process."""
    kernels = [
        kernel
        for backend in gpu_backends(CPU, capability, hopper=capability == HOPPER_CAPABILITY)
        for variant in backend.common_variants()
        for kernel in backend.kernels(variant)
    ]
    kernels += *Appender(CPU).kernels, Widener(CPU, capability).kernel
    return list({kernel.cache_key(): kernel for kernel in kernels}.values())


def prebuild(folder: Path, capabilities: list[int], jobs: int) -> None:
    """In processes, since much of a compile holds the GIL."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        builds = [
            pool.submit(_prebuild_one, folder, capability, index)
            for capability in dict.fromkeys(capabilities)
            for index in range(len(common_kernels(capability)))
        ]
        try:
            for done, build in enumerate(as_completed(builds), 1):
                build.result()
                print(f"built {done} of {len(builds)} kernels", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)


def _prebuild_one(folder: Path, capability: int, index: int) -> None:
    common_kernels(capability)[index].prebuild(capability, folder)


def _capability(text: str) -> int:
    if not re.fullmatch(r"sm_([89]\d|1\d\d)", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be sm_80 or later, such as sm_90 for an H100")
    return int(text.removeprefix("sm_"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m attnd_kernels.prebuild", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "gpu", type=_capability, nargs="+", help="sm_90 for an H100 or H200, sm_80 for an A100"
    )
    cores = min(usable_cores(), MOST_JOBS)
    parser.add_argument("--jobs", type=int, default=cores, help=f"processes (the cores, up to {MOST_JOBS})")
    asked = parser.parse_args()
    if asked.jobs < 1:
        parser.error(f"--jobs is {asked.jobs}, but must be at least 1")
    if INTERPRETED:
        parser.error("TRITON_INTERPRET is set, so Triton would compile nothing")
    prebuild(asked.folder, asked.gpu, asked.jobs)


if __name__ == "__main__":
    main()
