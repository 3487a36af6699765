"""Prebuilt kernels, and the progress that is logged while others compile."""

import logging
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attnd_kernels import dispatch
from attnd_kernels.backends.cpu import CpuBackend
from attnd_kernels.backends.gpu import first_start
from attnd_kernels.backends.gpu.compiler import PREBUILT
from attnd_kernels.prebuild import common_kernels

COMMAND = "-m", "attnd_kernels.prebuild"
SMALLEST = "from attnd_kernels.prebuild import *; kernel = Appender(CPU).kernel; "


def python(*arguments, status=0, **variables):
    """In a process of its own, where Triton compiles."""
    variables = os.environ | {"TRITON_INTERPRET": "0"} | {name: str(x) for name, x in variables.items()}
    done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_a_prebuilt_kernel_is_loaded_and_one_for_another_gpu_is_compiled_loudly(tmp_path):
    built, moved, cache = (tmp_path / name for name in ("built", "moved", "cache"))
    python("-c", f"{SMALLEST} kernel.prebuild(90, Path('{built}'))", TRITON_CACHE_DIR=tmp_path / "gone")
    built.rename(moved)
    (cubin,) = moved.rglob("*.cubin")
    program = f"""{SMALLEST} binary = kernel.build(90)
assert binary.kernel == Path('{cubin}').read_bytes() and binary.metadata.name == "_append"
assert not Path('{cache}').exists()
assert kernel.build(80).metadata.target.arch == 80 and Path('{cache}').exists()"""
    (warning,) = python("-c", program, TRITON_CACHE_DIR=cache, **{PREBUILT: moved}).stderr.splitlines()
    assert f"{PREBUILT} is {moved}, which has no kernels for sm_80" in warning


def test_each_gpu_gets_the_kernels_that_it_runs():
    hopper, ampere = ([kernel._function.fn.__name__ for kernel in common_kernels(n)] for n in (90, 80))
    assert set(hopper) - set(ampere) == {"hopper_kernel"}
    assert {"portable_kernel", "decode_kernel", "merge_kernel", "_list_tiles", "_append"} <= set(ampere)
    for capability, uses_pdl in (90, True), (80, False):
        decoders = [k for k in common_kernels(capability) if k._function.fn.__name__ == "decode_kernel"]
        assert {kernel._constants["C"].pdl.value for kernel in decoders} == {uses_pdl}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("flags", "interpret", "error"),
    [
        (["sm_75"], 0, "'sm_75' must be sm_80 or later"),
        (["sm_90", "--jobs", "0"], 0, "--jobs is 0"),
        (["sm_90"], 1, "TRITON_INTERPRET is set"),
    ],
)
def test_the_command_refuses(tmp_path, flags, interpret, error):
    assert error in python(*COMMAND, tmp_path, *flags, status=2, TRITON_INTERPRET=interpret).stderr


@pytest.mark.gpu
@pytest.mark.timeout(1800)
def test_with_prebuilt_kernels_a_start_compiles_none(tmp_path):
    built, cache = tmp_path / "built", tmp_path / "cache"
    python(*COMMAND, built, "sm_{}{}".format(*torch.cuda.get_device_capability()), CUDA_VISIBLE_DEVICES="")
    program = """if True:
        import torch, attnd_kernels as a, attnd_kernels.eager as f, attnd_kernels.reference as r
        q, k, v = torch.randn(3, 2, 4, 300, 64, dtype=torch.float16, device="cuda")
        (dispatcher := f.dispatcher_for(q.device)).warm_up()
        assert dispatcher.fallback is None
        assert (a.attention(q, k, v) - r.attention(q, k, v)).abs().max() < 0.01
    """
    python("-c", program, TRITON_CACHE_DIR=cache, **{PREBUILT: built})
    assert not list(cache.rglob("*.cubin"))


@pytest.fixture
def stage_child(tmp_path, monkeypatch, caplog):
    """The host has eight cores. Returns the file in which each child notes its arguments."""
    caplog.set_level(logging.INFO, "attnd_kernels")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(first_start, "usable_cores", lambda: 8)
    monkeypatch.setattr(first_start, "usable_memory", lambda: 1 << 40)

    def stage(program):
        note = f"import sys; print(*sys.argv[2:], file=open('{tmp_path}/children', 'a'))"
        monkeypatch.setattr(first_start, "CHILD", [sys.executable, "-c", f"{note}; {program}"])
        return tmp_path / "children"

    return stage


def test_of_the_starts_that_share_a_cache_only_the_first_compiles_in_processes(stage_child, caplog):
    children = stage_child("print('built 1 of 9 kernels')")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(first_start.fill_cache, [90, 90, 80], [0] * 3))
    assert sorted(children.read_text().splitlines()) == ["sm_80 --jobs=8", "sm_90 --jobs=8"]
    assert caplog.text.count("compiling the common kernels: built 1 of 9 kernels after") == 2


def test_if_those_processes_fail_the_log_says_why_and_the_next_start_tries_again(stage_child, caplog):
    children = stage_child("raise MemoryError('no room')")
    for _ in range(2):
        first_start.fill_cache(90, 0)
    assert len(children.read_text().splitlines()) == 2
    assert caplog.records[-1].levelno == logging.WARNING and "MemoryError: no room" in caplog.text


def test_a_host_with_little_memory_starts_no_such_process(stage_child, monkeypatch):
    children = stage_child("pass")
    monkeypatch.setattr(first_start, "usable_memory", lambda: 8 << 30)
    first_start.fill_cache(90, 0)
    assert not children.exists()


def test_warm_up_logs_its_progress(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "attnd_kernels")
    monkeypatch.setattr(dispatch, "PROGRESS_SECONDS", 0.01)

    class Slow(CpuBackend):
        def common_variants(self):
            return range(3)

        def compile(self, variant):
            """Ends only once the log has shown the count before it."""
            deadline = time.monotonic() + 30
            while f"compiling the common kernels: {variant} of 3 after" not in caplog.text:
                assert time.monotonic() < deadline
                time.sleep(0.01)

    dispatch.Dispatcher(dispatch.CPU, [Slow()]).warm_up()
    assert caplog.messages[-1].startswith("3 common kernels are ready after")
