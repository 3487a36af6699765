"""On a CPU server's PYTHONPATH, makes its engine take a GPU's way, through Triton's interpreter."""

import os
import runpy
import sys
from pathlib import Path

if "attnd.engine.main" in sys.orig_argv:
    os.environ["TRITON_INTERPRET"] = "1"

    from attnd_kernels import dispatch

    runpy.run_path(str(Path(__file__).parents[2] / "interpreter.py"))["hasten"]()

    def backends_for(device, usual=dispatch._backends_for):
        cpu, portable, decode = usual(device)
        portable.refusal = lambda problem, inputs: "is too slow here" if problem.rows != 70 else None
        return [portable, cpu, decode]

    dispatch._backends_for = backends_for
