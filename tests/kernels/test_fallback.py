"""When `hopper` does not compile, `portable` takes over and says so. Only that failure is staged."""

import logging

import pytest
import torch

from attnd_kernels import InvalidRequest, attention, eager
from attnd_kernels.backends.hopper.backend import HopperBackend
from attnd_kernels.backends.portable.backend import PortableBackend
from attnd_kernels.dispatch import Dispatcher
from tests.kernels.draws import Draw
from tests.kernels.targets import F16, PORTABLE, assert_accurate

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


def test_nothing_stands_behind_portable():
    with pytest.raises(RuntimeError, match="no again"):
        Dispatcher(DEVICE, [BrokenHopper(DEVICE), BrokenPortable(DEVICE)]).warm_up()
