"""Under an untried release of Triton, `hopper` passes its self-test or is switched off loudly."""

import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.nvidia import driver as nvidia

from attnd_kernels import InvalidRequest, dispatch
from attnd_kernels.backends.cpu import CpuBackend
from attnd_kernels.backends.gpu import table, triton_compat
from attnd_kernels.backends.hopper import backend as hopper
from attnd_kernels.backends.hopper import self_test, self_test_cases, tuning
from attnd_kernels.backends.self_test_child import wide_requests
from attnd_kernels.dispatch import CPU, Dispatcher
from tests.kernels.draws import Draw
from tests.kernels.jobs import checked
from tests.kernels.targets import F16, HOPPER, param

FAILED = f"the hopper kernel failed its self-test under Triton {triton.__version__}"


@pytest.fixture
def untried(monkeypatch, caplog):
    monkeypatch.setattr(triton_compat, "TRIED", ())
    caplog.set_level(logging.INFO, "attnd_kernels")


@pytest.fixture
def on_hopper(monkeypatch):
    """Makes a dispatcher that believes in an H100. Its back ends are the real ones, on the CPU."""
    usual = dispatch.gpu_backends
    monkeypatch.setattr(dispatch, "gpu_backends", lambda device, *others: usual(CPU, *others))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return lambda: Dispatcher(torch.device("cuda", 0))


def stage_child(monkeypatch, program):
    monkeypatch.setattr(self_test, "CHILD", [sys.executable, "-c", program])


def test_a_tried_release_needs_no_self_test(on_hopper, monkeypatch, caplog):
    monkeypatch.setattr(triton_compat, "TRIED", (triton_compat.VERSION,))
    stage_child(monkeypatch, "raise SystemExit(1)")
    assert (on_hopper().backend, caplog.messages) == ("hopper", [])


@pytest.mark.parametrize(
    ("program", "seconds", "cause"),
    [
        ("raise ImportError('Gluon has moved')", 60, "Gluon has moved"),
        ("import os; os.kill(os.getpid(), 9)", 60, "status -9"),
        ("import time; time.sleep(60)", 0.2, "timed out"),
    ],
    ids=["an error", "a crash", "a hang"],
)
def test_a_failure_switches_hopper_off_loudly(
    untried, on_hopper, monkeypatch, caplog, program, seconds, cause
):
    stage_child(monkeypatch, program)
    monkeypatch.setattr(self_test, "SECONDS", seconds)
    dispatcher = on_hopper()
    assert (dispatcher.backend, dispatcher.fallback) == ("portable", FAILED)
    assert caplog.records[-1].levelno == logging.WARNING
    assert FAILED in caplog.text and cause in caplog.text
    with pytest.raises(InvalidRequest, match=f"but {FAILED}"):
        dispatcher.prepare(*checked(Draw(0).qkv(F16)), "hopper")


def test_a_failure_of_wide_leaves_hopper_on(untried, on_hopper, monkeypatch):
    stage_child(monkeypatch, f"print({self_test.HOPPER_PASSED!r}); raise SystemExit(1)")
    dispatcher, request = on_hopper(), checked(Draw(0).qkv(F16, dim=512))
    assert (dispatcher.backend, dispatcher.fallback) == ("hopper", FAILED.replace("hopper", "wide"))
    assert dispatcher.backend_for(*request) == "portable"


@pytest.mark.parametrize("target", [param(HOPPER)])
def test_on_a_gpu_it_passes_and_says_so(untried, target, caplog):
    dispatcher = Dispatcher(torch.device(target.device))
    assert (dispatcher.backend, dispatcher.fallback) == ("hopper", None), caplog.text
    assert [record.levelno for record in caplog.records] == [logging.WARNING, logging.INFO]
    assert "has not been tried" in caplog.messages[0] and "passed its self-test" in caplog.messages[1]


def test_the_cases_tell_a_right_kernel_from_a_wrong_or_idle_one():
    class Wrong(CpuBackend):
        def run(self, jobs):
            super().run(jobs)
            jobs[0].outputs["out"][-1, -1, -1, -1] += 0.25

    class Idle(CpuBackend):
        def run(self, jobs):
            pass

    cases = self_test_cases.requests(CPU, heads=4)
    self_test_cases.compare(CpuBackend(), cases + wide_requests(CPU))
    for backend in Wrong(), Idle():
        with pytest.raises(RuntimeError, match="the output is off by"):
            self_test_cases.compare(backend, cases)


def test_the_other_back_ends_need_no_gluon():
    program = """if True:
        import sys, torch
        from attnd_kernels import dispatch
        from attnd_kernels.backends.hopper import self_test
        assert [backend.name for backend in dispatch.gpu_backends(dispatch.CPU, 90)] == ["portable", "decode"]
        assert not [name for name in sys.modules if name.startswith("triton.experimental.gluon")]
    """
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"TRITON_INTERPRET": "0"})


def test_descriptors_encoded_beforehand_are_what_tritons_launcher_would_pass(monkeypatch):
    """Only the driver is staged: it returns what it is asked to encode, or to launch."""
    encoders = dict.fromkeys(("fill_tma_descriptor", "fill_tma_descriptor_tiled"), lambda *given: given)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=SimpleNamespace(**encoders)))
    config = tuning.configure("float16", 96, 96, 0, False, False, False)
    kernel = hopper.HopperBackend(CPU).kernels(config)[0]
    descriptors = hopper._descriptors(CPU, config, hopper.RowShapes(96, 96, 192, 192, 192, 0, 192))
    same = {"elem_size": 2, "elem_type": 6, "block_size": [1, 1, 64, 64], "fp4_padded": False}
    metadata = [same | {"swizzle": n} for n, descriptor in enumerate(descriptors) if descriptor]
    kernel._binary = SimpleNamespace(metadata=SimpleNamespace(tensordesc_meta=metadata))
    signature = dict(enumerate(kernel._signature.values()))
    launcher = SimpleNamespace(
        launch=nvidia.wrap_handle_tensordesc(lambda *given: given, signature, metadata)
    )

    def launched(*last):
        arguments = (1, 2, 3), (0,) * (table.OPERANDS + 1), 4, 5, 6, 7, *last
        if triton_compat.VERSION < (3, 7):
            return launcher.launch(*range(13), *arguments)[13:]
        return tuple(launcher.launch(arguments)[-1])

    wanted = launched(*descriptors)
    triton_compat.take_encoded_descriptors(launcher)
    assert launched(*kernel.encode(descriptors)) == wanted
