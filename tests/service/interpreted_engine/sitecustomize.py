"""On a CPU server's PYTHONPATH, makes its engine take a GPU's way, through Triton's interpreter.

Preparing the fast path fails for a step whose scale is 0.777.
"""

import os
import runpy
import sys
from pathlib import Path

if "attnd.engine.main" in sys.orig_argv:
    os.environ["TRITON_INTERPRET"] = "1"

    from attnd_kernels import dispatch

    runpy.run_path(str(Path(__file__).parents[2] / "interpreter.py"))["hasten"]()

    def default_backends(dispatcher, usual=dispatch.Dispatcher._default_backends):
        cpu, portable, decode = usual(dispatcher)
        portable.refusal = lambda problem, inputs: "is too slow here" if problem.rows != 70 else None
        return [portable, cpu, decode]

    dispatch.Dispatcher._default_backends = default_backends

    from attnd_kernels import decode_steps

    def step_kind(dispatcher, cached, *others, usual=decode_steps.step_kind):
        return 1 / 0 if cached.new.scale == 0.777 else usual(dispatcher, cached, *others)

    decode_steps.step_kind = step_kind
