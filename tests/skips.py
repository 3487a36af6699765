"""With CI=true a skip is a failure, so that a missing program or package cannot hide tests."""

import os
import re

import pytest

# The reasons that no install can remove.
ALLOWED = re.compile(
    r"needs an (NVIDIA|sm_\d+) GPU|needs a model hub|a recording stands in for the model"
    r"|needs a network namespace|needs KUBERNETES_CRDS|even with eager attention"
    r"|the back end leaves this to another"
)


def fail_if_skipped(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        if not ALLOWED.search(reason):
            report.outcome = "failed"
            report.longrepr = f"{path}:{line}: {reason}\nWith CI=true that fails: see tests/skips.py"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """`importorskip` at the top of a file skips it as it is collected."""
    return fail_if_skipped((yield))
