"""The exact cases, on every back end and on the reference."""

import numpy as np
import pytest
import torch

from attnd_kernels import InvalidRequest, attention, reference
from attnd_kernels.spec.sparse import SPARSE_NAMES
from tests.cases import ATTENTION, REFUSED
from tests.kernels.targets import F32, F64, TARGETS, named, param

ONLY_OVER_HTTP = {"PyTorch's name for an option", "null inside a tensor"}


def floats(values, dtype):
    return torch.from_numpy(np.array(values, np.float64)).to(dtype)


def with_tensors(request, dtype):
    request = dict(request)
    for name in request.keys() & {"q", "k", "v", "bias_values", "alibi_slopes", "sink_logits"}:
        request[name] = floats(request[name], dtype if name in "qkv" else F32)
    for name in request.keys() & {"mask_values", *SPARSE_NAMES}:
        values = np.array(request[name])
        request[name] = torch.from_numpy(values) if values.dtype.kind in "bi" else floats(values, F32)
    return request


def assert_answer(results, case, dtype):
    results = named(results, case["request"])
    assert results.keys() == case["answer"].keys()
    for name, got in results.items():
        rtol = 2 * torch.finfo(dtype).eps if name == "out" else 0
        torch.testing.assert_close(
            got.double().cpu(), floats(case["answer"][name], F64), atol=1e-4, rtol=rtol
        )


@pytest.mark.parametrize(
    ("target", "case"),
    [
        param(target, case, label=case["name"])
        for target in TARGETS
        for case in ATTENTION
        if target.probs or "probs" not in case["answer"]
    ],
)
def test_back_end_gives_the_exact_answer(target, case):
    target.skip_unless_it_takes(case["request"])
    dtype = target.dtypes[0]
    assert_answer(target.attention(**with_tensors(case["request"], dtype)), case, dtype)


@pytest.mark.parametrize("case", ATTENTION, ids=lambda case: case["name"])
def test_reference_gives_the_exact_answer(case):
    assert_answer(reference.attention(**with_tensors(case["request"], F64)), case, F64)


@pytest.mark.parametrize(
    "case", [case for case in REFUSED if case["name"] not in ONLY_OVER_HTTP], ids=lambda case: case["name"]
)
def test_refused(case):
    with pytest.raises(InvalidRequest) as refusal:
        attention(**with_tensors(case["request"], F32))
    for words in case["error_contains"]:
        assert words in str(refusal.value)
