"""Times other settings of a kernel beside the present ones and FA3.

    python -m benchmarks.tune "causal 4x4096, 32 heads" ping_pong=False k_stages=2,v_stages=2

The first argument is a part of a case's name; each further one is a trial.
"""

import argparse
import ast
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from attnd_kernels import attention
from attnd_kernels.backends.gpu import launch, plan
from attnd_kernels.backends.hopper import tuning as hopper_tuning
from attnd_kernels.backends.portable import tuning as portable_tuning
from attnd_kernels.eager import dispatcher_for
from benchmarks.cases import SUITES, Case, Tensors
from benchmarks.peers import PEERS, Call
from benchmarks.race import race


@contextmanager
def trying(trial: str, case: Case) -> Iterator[None]:
    """A trial is `name=value,...`: fields of the kernel's settings, or `wave_bytes`."""
    changes = {name: ast.literal_eval(value) for name, value in (p.split("=") for p in trial.split(",") if p)}
    wave_bytes = changes.pop("wave_bytes", plan.WAVE_BYTES)
    configure = hopper_tuning.configure
    if case.dtype == torch.float32:
        settings = portable_tuning.SINGLE
        changed: Any = patch.dict(
            settings, {width: row._replace(**changes) for width, row in settings.items()}
        )
    else:
        changed = patch.object(
            hopper_tuning, "configure", lambda *a: dataclasses.replace(configure(*a), **changes)
        )
    with changed, patch.object(plan, "WAVE_BYTES", wave_bytes):
        yield


def ours(trial: str, t: Tensors) -> Call:
    launch._plans.clear()
    dispatcher_for.cache_clear()
    _dispatchers.append(dispatcher_for(t.q.device))

    def call() -> torch.Tensor:
        with trying(trial, t.case):
            backend = "portable" if t.case.dtype == torch.float32 else "hopper"
            out: torch.Tensor = attention(t.q, t.k, t.v, **t.options, backend=backend)
        return out

    return call


_dispatchers: list[object] = []  # each trial's own, which holds what its graph reads


def tune(case: Case, trials: Sequence[str], peers: Sequence[str] = ("FA3",)) -> None:
    makers: dict[str, Callable[[Tensors], Call | None]] = {name: PEERS[name] for name in peers}
    makers |= {trial or "present": partial(ours, trial) for trial in ["", *trials]}
    result = race(Tensors(case), makers)
    print(case.name)
    for name in result.seconds:
        wrong = "" if result.errors[name] <= result.bound else f"  WRONG: bound {result.bound:.1e}"
        print(
            f"  {result.teraflops(name):4.0f} TFLOP/s  error {result.errors[name]:.1e}  {name}{wrong}",
            flush=True,
        )
    for name, failure in result.failures.items():
        print(f"  {name}: {failure}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case")
    parser.add_argument("trials", nargs="*")
    arguments = parser.parse_args()
    for case in (case for name in SUITES if name != "untuned" for case in SUITES[name]):
        if arguments.case in case.name:
            tune(case, arguments.trials)


if __name__ == "__main__":
    main()
