"""Where the GPU cannot be used, `make` and the server say why. A script stands in for nvidia-smi."""

import logging
import os
import shutil
import subprocess

import pytest
import torch

from attnd.device import OLDEST_DRIVERS, open_device
from attnd.errors import StartupError
from tests.deploy.tools import ROOT, tool

MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"


def smi_of(driver):
    return f'[ "$1" = -L ] && echo "GPU 0: NVIDIA H100" || printf "{driver}\\n{driver}\\n"'


def write_smi(folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("cuda", "smi", "visible", "level", "words"),
    [
        (
            "13.0",
            smi_of("550.54.15"),
            None,
            logging.WARNING,
            ["is 550.54.15", "580 or later", "upgrade the driver"],
        ),
        ("12.8", smi_of("470.256.02"), None, logging.WARNING, ["is 470.256.02", "525 or later"]),
        ("12.8", smi_of("550.54.15"), None, logging.WARNING, ["driver 550.54.15", "torch.cuda.init()"]),
        ("13.0", smi_of("580.65.06"), "", logging.WARNING, ["CUDA_VISIBLE_DEVICES=''", "unset it"]),
        ("13.0", f"echo {MISMATCH}; exit 18", None, logging.WARNING, [f"nvidia-smi fails: {MISMATCH}"]),
        (None, smi_of("580.65.06"), None, logging.WARNING, ["without CUDA", "install a CUDA build"]),
        ("13.0", None, None, logging.INFO, ["no nvidia-smi", "--gpus"]),
        (None, None, None, logging.INFO, ["without CUDA"]),
    ],
    ids=["old", "older", "unknown", "hidden", "broken", "CPU build", "no driver", "neither"],
)
def test_the_server_names_the_cause_and_the_fix(
    tmp_path, monkeypatch, caplog, cuda, smi, visible, level, words
):
    caplog.set_level(logging.INFO, "attnd")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if smi:
        write_smi(tmp_path, smi)

    assert open_device("auto").type == "cpu"
    (record,) = caplog.records
    assert record.levelno == level
    with pytest.raises(StartupError, match="--device is cuda, but") as raised:
        open_device("cuda")
    for message in record.getMessage(), str(raised.value):
        assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("driver", "flags", "goes_on", "warns"),
    [
        (f"{OLDEST_DRIVERS['13'] - 1}.99.01", [], False, True),
        (f"{OLDEST_DRIVERS['13']}.65.06", [], True, False),
        ("550.54.15", ["TORCH=cuda"], True, True),
        ("550.54.15", ["TORCH=cpu"], True, False),
    ],
)
def test_make_checks_the_driver_before_it_installs(tmp_path, driver, flags, goes_on, warns):
    """The next step fails for want of a Python, so nothing is downloaded."""
    write_smi(tmp_path, smi_of(driver))
    for path in "Makefile", "pyproject.toml", "requirements.lock", "scripts/install.sh":
        (tmp_path / path).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / path)
    command = tool("make"), "serve", "PYTHON=false", *flags
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode and not (tmp_path / ".venv").exists()
    assert ("'false' does not run" in done.stderr) == goes_on
    assert (f"NVIDIA's driver is {driver}" in done.stderr and "580 or later" in done.stderr) == warns
    assert ("Upgrade the driver" in done.stderr) != goes_on
