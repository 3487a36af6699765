"""With no GPU, Triton's kernels run in its interpreter, and tests marked `gpu` are skipped."""

import os
from collections import Counter
from importlib.util import find_spec

import pytest
import torch

pytest.register_assert_rewrite("tests.service.harness", "tests.service.caches", "tests.service.faults")

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before anything imports Triton
    if find_spec("triton"):
        from tests import interpreter

        interpreter.hasten()

if "PYTEST_XDIST_WORKER_COUNT" in os.environ:  # the workers share the cores
    torch.set_num_threads(max(torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), 1))

# Files that take long go first, so that parallel runs end together.
LONG = "docs compile fleet lifecycle cache_order faults soak hangs playground schemathesis export cache_model"
INTERPRETED_SAMPLE = 5  # shares no factor with the usual 2, 3 or 4 values of a parameter


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONG.split())
    cases = Counter()
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif step := sample_of(item):
            cases[test := (item.path, item.originalname, step)] += 1
            if cases[test] % step != 1:
                item.add_marker(pytest.mark.slow)


def sample_of(item):
    """One in how many of a test's cases is not slow."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(getattr(value, "interpreted", False) for value in values):
        return INTERPRETED_SAMPLE
    marker = item.get_closest_marker("sampled")
    return marker.args[0] if marker else None
