"""The wheel that `pip install .` would install."""

import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

import attnd
from attnd import cli

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    (built,) = folder.glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        yield archive


def test_it_holds_both_packages_whole_and_nothing_else(wheel):
    """Triton compiles from a kernel's source, so every file matters."""
    sources = {
        file.relative_to(package.parent).as_posix()
        for package in (ROOT / "kernels/attnd_kernels", ROOT / "service/attnd")
        for file in package.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {"attnd/py.typed", "attnd_kernels/backends/hopper/kernel.py"} <= sources
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_it_installs_the_command(wheel):
    distribution = PathDistribution(zipfile.Path(wheel, f"attnd-{attnd.__version__}.dist-info/"))
    (command,) = distribution.entry_points.select(group="console_scripts")
    assert command.name == "attnd"
    assert command.load() is cli.main
