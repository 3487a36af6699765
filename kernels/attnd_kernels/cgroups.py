"""The cores and memory that this process may use, which a container's cgroup may limit."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that this process may run on, or fewer under a CPU quota."""
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quotas = *_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min(cores + [math.ceil(quota / period) for quota, period in quotas])


def usable_memory() -> int:
    """The machine's bytes, or fewer under a limit."""
    limits = *_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE] + [size for (size,) in limits])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in those files, for our cgroup and each above it that sets a limit.

    `controller` is empty for cgroup v2. A container may see its own cgroup as the root, under any path.
    """
    path = Path("/")
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, its_path = line.split(":", 2)
            if controller in controllers.split(","):
                path = Path(its_path)
    for folder in path, *path.parents:
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit, and so is -1
            texts = [(MOUNT / controller / folder.relative_to("/") / name).read_text() for name in files]
            if min(numbers := [int(word) for text in texts for word in text.split()]) > 0:
                yield numbers
