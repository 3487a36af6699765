"""On a server's PYTHONPATH, makes its engine misbehave for requests with certain scales.

FAULTS names a folder. The engine creates `entered` there when it blocks, and goes on once `release` exists.
It fails at start while `broken` exists, and so do the workers while `broken_worker` does.
If `broken_kernel` exists at its start, float64 is a common variant that does not load.
"""

import ctypes
import os
import sys
import time
from pathlib import Path


def inject(folder):
    import torch

    from attnd_kernels.dispatch import Dispatcher

    prepare, run, is_compiled = Dispatcher.prepare, Dispatcher.run, Dispatcher.is_compiled
    compile_job, compiled, run_in_slices = Dispatcher.compile, set(), Dispatcher.run_in_slices

    def block():
        (folder / "entered").touch()
        while not (folder / "release").exists():
            time.sleep(0.005)

    def exhaust(device):
        torch.empty(1 << 50, dtype=torch.uint8, device=device)

    def faulty_prepare(self, problem, *arguments):
        if problem.scale == 101:
            exhaust(self.device)
        return prepare(self, problem, *arguments)

    def faulty_run(self, jobs):
        for job in jobs:
            match job.problem.scale:
                case 102:
                    exhaust(self.device)
                case 103:
                    raise ZeroDivisionError
                case 104:
                    block()
                case 105:  # a device-side assertion, which poisons the CUDA context
                    torch.zeros(1, device=self.device)[torch.tensor([9], device=self.device)].cpu()
                case 111:
                    (folder / "entered").touch()
                    ctypes.PyDLL(None).sleep(60)  # with the GIL
                case 112:  # as if the device were full but for 32 MiB
                    torch.cuda.empty_cache()
                    allowed = torch.cuda.memory_reserved() + (32 << 20)
                    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
                case 113:
                    torch.cuda.set_per_process_memory_fraction(1.0)
                case 114:  # far slower than any estimate
                    until = time.thread_time() + 0.05
                    while time.thread_time() < until:
                        pass
        run(self, jobs)

    def faulty_run_in_slices(self, job, slices):
        while job.problem.scale == 110 and not (folder / "release").exists():
            (folder / "entered").touch()
            time.sleep(0.005)
            yield
        yield from run_in_slices(self, job, slices)

    def faulty_is_compiled(self, job):
        rare = job.problem.scale in (106, 107, 108, 109) and job.problem.scale not in compiled
        return not rare and is_compiled(self, job)

    def faulty_compile(self, job):
        match job.problem.scale:
            case 106:
                block()
            case 107:
                raise SyntaxError
            case 108:
                self.fallback = "told to"
                Dispatcher.backend = "portable"
            case 109:
                raise RuntimeError("Triton Error [CUDA]: out of memory")
        compiled.add(job.problem.scale)
        return compile_job(self, job)

    Dispatcher.prepare, Dispatcher.run = faulty_prepare, faulty_run
    Dispatcher.is_compiled, Dispatcher.compile = faulty_is_compiled, faulty_compile
    Dispatcher.run_in_slices = faulty_run_in_slices


def break_a_kernel():
    from attnd_kernels.backends.cpu import CpuBackend

    prepare = CpuBackend.prepare

    def prepare_by_dtype(self, problem, *arguments):
        job = prepare(self, problem, *arguments)
        job.variant = problem.dtype
        return job

    def compile_all_but_float64(self, variant):
        if variant == "float64":
            raise OverflowError("out of tensor memory")

    CpuBackend.prepare, CpuBackend.compile = prepare_by_dtype, compile_all_but_float64
    CpuBackend.common_variants = lambda self: ("float64", "float32")
    CpuBackend.is_compiled = lambda self, variant: variant != "float64"


if "attnd.engine.main" in sys.orig_argv:
    if Path(os.environ["FAULTS"], "broken").exists():
        os._exit(3)
    if Path(os.environ["FAULTS"], "broken_kernel").exists():
        break_a_kernel()
    inject(Path(os.environ["FAULTS"]))
if "attnd.api.main" in sys.orig_argv and Path(os.environ["FAULTS"], "broken_worker").exists():
    from attnd.api import app

    app.create_app = lambda service: 1 / 0
