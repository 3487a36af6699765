"""The short form of `python -m benchmarks.soak`."""

import subprocess
import sys

import pytest
import torch

from benchmarks.soak import gauges, stateless
from benchmarks.soak.client import WrongResponse
from tests.service.harness import environment, expected, random_qkv


def test_a_short_soak(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds", "8", "--callers", "4"]
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "answers checked" in result.stdout


def test_it_notices_a_wrong_answer():
    fields = random_qkv(20) | {"return_lse": True}
    answer = {"out": expected(fields), "lse": (fields["q"] @ fields["k"].mT / 8).logsumexp(3)}
    stateless.check(answer, fields)
    for error in 0.01, torch.nan:
        answer["out"][0, 1, 7, 3] += error
        with pytest.raises(WrongResponse):
            stateless.check(answer, fields)


def test_it_notices_growth_but_not_a_peak():
    samples = [{"open files": 50 + n, "threads": 90 if n == 39 else 20} for n in range(40)]
    assert gauges.report_growth(samples) == ["open files: grew from 54 to 84"]
