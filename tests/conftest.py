"""With no GPU, Triton's kernels run in its interpreter, and tests marked `gpu` are skipped."""

import os
from importlib.util import find_spec

import pytest
import torch

pytest_plugins = "pytester", "tests.sampling", "tests.skips"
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


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONG.split())
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
