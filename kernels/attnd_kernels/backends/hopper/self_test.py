"""Tries `hopper` and then `wide` under a release of Triton that they have never run with.

Gluon is experimental, and the kernel depends on where the compiler puts its barriers. So a new release may
build a kernel that is wrong, faults or hangs. The test runs in a child process, where none of that can harm
the caller's CUDA context. This module imports no Gluon, since even that may fail.
"""

import logging
import os
import subprocess
import sys

import torch
import triton

from attnd_kernels.backends.gpu import triton_compat

log = logging.getLogger(__name__)

CHILD = [sys.executable, "-P", "-m", "attnd_kernels.backends.self_test_child"]
SECONDS = 600  # to compile on a slow host. The child itself limits how long its kernels may run.
HOPPER_PASSED = "hopper passed"  # what the child prints before it goes on to `wide`


class Failed(Exception):
    """Its message is one short line. Its cause says what went wrong."""

    def __init__(self, backend: str) -> None:
        super().__init__(f"the {backend} kernel failed its self-test under Triton {triton.__version__}")
        self.backend = backend


def run_if_untried(device: torch.device) -> None:
    if triton_compat.VERSION in triton_compat.TRIED:
        return
    release = f"Triton {triton.__version__}"
    log.warning("attnd has not been tried with %s, so the hopper kernel must first pass a self-test", release)
    try:
        _run_child(device)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failed("hopper") from error
    log.info("the hopper kernel passed its self-test under %s", release)


def _run_child(device: torch.device) -> None:
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    child = subprocess.run(
        [*CHILD, str(device)],
        env=variables,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=SECONDS,
    )
    if child.returncode:
        cause = RuntimeError(f"the self-test ended with status {child.returncode}:\n{child.stderr[-4000:]}")
        raise Failed("wide" if HOPPER_PASSED in child.stdout else "hopper") from cause
