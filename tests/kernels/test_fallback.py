"""What happens when a kernel does not compile or load. Only that failure is staged."""

import logging

import pytest
import torch
from triton.runtime.errors import OutOfResources

from attnd_kernels import InvalidRequest, attention, eager
from attnd_kernels.backends.hopper.backend import HopperBackend
from attnd_kernels.backends.portable.backend import PortableBackend
from attnd_kernels.dispatch import Dispatcher, KernelUnavailable
from tests.kernels.draws import Draw
from tests.kernels.targets import F16, F32, PORTABLE, assert_accurate

DEVICE = torch.empty(0, device=PORTABLE.device).device


class BrokenHopper(HopperBackend):
    def compile(self, variant):
        raise RuntimeError("ptxas said no")


class BrokenPortable(PortableBackend):
    def compile(self, variant):
        raise RuntimeError("ptxas said no again")


@pytest.fixture
def dispatcher(monkeypatch):
    """`attention` uses it too."""
    made = Dispatcher(DEVICE, [BrokenHopper(DEVICE), PortableBackend(DEVICE)])
    monkeypatch.setattr(eager, "dispatcher_for", lambda device: made)
    assert (made.backend, made.fallback) == ("hopper", None)
    return made


@pytest.fixture
def tensors():
    return Draw(0, PORTABLE.device).qkv(F16, sq=20, sk=30, dim=64)


def test_the_request_that_met_the_failure_runs_on_portable(dispatcher, tensors, caplog):
    for _ in range(2):
        assert_accurate(PORTABLE._replace(name=None), tensors | {"mask": "b"})
    assert dispatcher.backend == "portable"
    assert dispatcher.fallback == "the hopper kernel did not compile: RuntimeError"
    (record,) = (record for record in caplog.records if record.name == "attnd_kernels.dispatch")
    assert record.levelno == logging.WARNING and "portable" in record.getMessage()
    assert "ptxas said no" in caplog.text


def test_warm_up_survives_it(dispatcher, monkeypatch):
    common = PortableBackend(DEVICE).common_variants()[-1:]  # on a GPU, all of them would take a minute
    monkeypatch.setattr(PortableBackend, "common_variants", lambda self: common)
    dispatcher.warm_up()
    assert (dispatcher.backend, dispatcher.compiles) == ("portable", 1)
    assert dispatcher.fallback


def test_a_caller_who_named_hopper_is_refused(dispatcher, tensors):
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="but the hopper kernel did not compile"):
            attention(**tensors, backend="hopper")


def test_a_full_device_does_not_switch_hopper_off(dispatcher, tensors, monkeypatch):
    def compile_without_memory(self, variant):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    monkeypatch.setattr(BrokenHopper, "compile", compile_without_memory)
    with pytest.raises(RuntimeError, match="out of memory"):
        attention(**tensors)
    assert (dispatcher.backend, dispatcher.fallback) == ("hopper", None)


@pytest.mark.parametrize(
    ("error", "raised", "words"),
    [
        (OutOfResources(736, 512, "tensor memory"), KernelUnavailable, "portable kernel .* OutOfResources"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), RuntimeError, "out of memory"),
    ],
)
def test_a_variant_that_fails_harms_no_other(tensors, monkeypatch, caplog, error, raised, words):
    class Cramped(PortableBackend):
        def common_variants(self):
            return [v for v in super().common_variants() if v.v_width == 64 and not v.rich][:2]

        def compile(self, variant):
            if variant.dtype == "float32":
                raise error
            super().compile(variant)

    dispatcher = Dispatcher(DEVICE, [Cramped(DEVICE)])
    monkeypatch.setattr(eager, "dispatcher_for", lambda device: dispatcher)
    dispatcher.warm_up()
    (record,) = (record for record in caplog.records if record.levelno == logging.ERROR)
    assert "portable" in record.getMessage() and "float32" in record.getMessage()
    assert str(error) in caplog.text and dispatcher.compiles == 1

    for backend in None, "portable":
        with pytest.raises(raised, match=words):
            attention(**Draw(0, PORTABLE.device).qkv(F32, dim=64), backend=backend)
    assert_accurate(PORTABLE, tensors)


def test_a_back_end_that_loads_nothing_stops_the_start():
    with pytest.raises(RuntimeError, match="no again"):
        Dispatcher(DEVICE, [BrokenHopper(DEVICE), BrokenPortable(DEVICE)]).warm_up()
