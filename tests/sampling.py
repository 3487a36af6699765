"""Marks all but a sample of a costly test's cases `slow`. The sample rotates with the commit."""

import os
import subprocess
from collections import defaultdict

import pytest

VARIABLE = "ATTND_TEST_SAMPLE"
INTERPRETED_SAMPLE = 5  # shares no factor with the usual 2, 3 or 4 values of a parameter


def pytest_configure(config):
    if not os.environ.get(VARIABLE):  # xdist's workers inherit it, so a commit during the run changes nothing
        os.environ[VARIABLE] = str(number_of_commit(config.rootpath))
    if not os.environ[VARIABLE].isdecimal():
        raise pytest.UsageError(f"{VARIABLE} is {os.environ[VARIABLE]!r}, but must be a whole number")


def number_of_commit(root):
    """0 outside a git checkout, or with no git."""
    try:
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return 0
    return int(commit[:6], 16)


def pytest_report_header():
    return f"sample of cases: {VARIABLE}={os.environ[VARIABLE]}"


@pytest.hookimpl(tryfirst=True)  # before `-m` and `-k` deselect
def pytest_collection_modifyitems(items):
    tests = defaultdict(list)
    for item in items:
        if step := sample_of(item):
            tests[item.path, item.originalname, step].append(item)
    for (_, _, step), cases in tests.items():
        first = int(os.environ[VARIABLE]) % min(step, len(cases))  # so that every test keeps a case
        for index, item in enumerate(cases):
            if index % step != first:
                item.add_marker(pytest.mark.slow)


def sample_of(item):
    """One in how many of a test's cases is not slow. The GPU's cases are quick, and all run."""
    if item.get_closest_marker("gpu"):
        return None
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(getattr(value, "interpreted", False) for value in values):
        return INTERPRETED_SAMPLE
    marker = item.get_closest_marker("sampled")
    return marker.args[0] if marker else None
