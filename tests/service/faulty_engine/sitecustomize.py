"""On a server's PYTHONPATH, makes its engine misbehave for requests with certain scales.

FAULTS names a folder. The engine creates `entered` there when it blocks, and goes on once `release` exists.
It fails at start while `broken` exists.
"""

import os
import sys
import time
from pathlib import Path


def inject(folder):
    import torch

    from attnd_kernels.dispatch import Dispatcher

    prepare, run, is_compiled = Dispatcher.prepare, Dispatcher.run, Dispatcher.is_compiled
    compile_job, compiled = Dispatcher.compile, set()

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
        run(self, jobs)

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


if "attnd.engine.main" in sys.orig_argv:
    if Path(os.environ["FAULTS"], "broken").exists():
        os._exit(3)
    inject(Path(os.environ["FAULTS"]))
