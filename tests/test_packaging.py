"""The wheel that `pip install .` would install, and the lock."""

import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import PathDistribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import attnd
from attnd import cli

ROOT = Path(__file__).parent.parent
LOCK = ROOT / "requirements.lock"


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


@pytest.fixture(scope="module")
def locked():
    """The version of each package that the lock has for this Python."""
    pins = [Requirement(line) for line in LOCK.read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"==[\w.]+", str(pin.specifier)) and not pin.url for pin in pins)
    return {canonicalize_name(pin.name): str(pin.specifier)[2:] for pin in pins if applies(pin)}


def applies(requirement, extras=("",)):
    return not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras)


def test_the_lock_agrees_with_pyproject_and_leaves_nothing_open(locked):
    """After a failure, run `make lock`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [text for extra in ("dev", "bench", "hf") for text in project["optional-dependencies"][extra]]
    pending, seen = list(filter(applies, map(Requirement, project["dependencies"] + extras))), set()
    while pending:
        name = canonicalize_name((wanted := pending.pop()).name)
        if name == "torch":  # each build has its own release, named where it is installed
            builds = re.findall(r"torch==([\w.+]+)", (ROOT / "scripts/install.sh").read_text())
            assert builds and all(build in wanted.specifier for build in builds)
        else:
            assert name in locked and locked[name] in wanted.specifier, wanted
            builds = [locked[name]]
        # Only an installed package tells what it needs in turn.
        for installed in distributions(name=name):
            if installed.version in builds and (key := (name, *sorted(wanted.extras))) not in seen:
                seen.add(key)
                needs = map(Requirement, installed.requires or ())
                pending += [need for need in needs if applies(need, ("", *wanted.extras))]


def test_the_locks_name_no_registry_and_no_path():
    assert "/" not in LOCK.read_text()
    assert '"resolved"' not in (ROOT / "scripts/npm/package-lock.json").read_text()
