"""What the in-process call refuses beyond `check`. A back end that is named is never swapped for another."""

import pytest
import torch

from attnd_kernels import InvalidRequest, attention
from tests.kernels.draws import Draw
from tests.kernels.targets import F16, F32, HOPPER, assert_accurate, param


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"k": [[0.0]]}, "k is a list"),
        ({"v": torch.zeros(2, 2, device="meta")}, "v is on meta"),
        ({"q": torch.zeros(2, 2, requires_grad=True)}, "q requires a gradient"),
        ({"mask_values": torch.tensor([1, 2])}, "integers other than 0 and 1"),
        ({"kv_lens": torch.tensor([1.0])}, r"kv_lens\[0\] is 1.0"),
        ({"q": None}, "q is missing"),
        ({"v": None}, "v is missing"),
        ({"q": torch.zeros(2, 2, dtype=torch.int64)}, "q is int64"),
        ({"mask_values": torch.eye(2).bool().to_sparse()}, "mask_values is torch.sparse_coo"),
        ({"k": torch.nested.nested_tensor([torch.zeros(2)], layout=torch.jagged)}, "k is a nested tensor"),
        ({"mask": torch.eye(2).bool()}, "belongs in mask_values"),
        ({"bias": torch.eye(2)}, "belongs in bias_values"),
        ({"backend": ["cpu"]}, "backend is a list"),
        ({"backend": "hopper"}, "backend is 'hopper'"),
    ],
)
def test_refused(changes, words):
    with pytest.raises(InvalidRequest, match=words):
        attention(**dict.fromkeys("qkv", torch.zeros(2, 2)) | changes)


@pytest.mark.parametrize("target", [param(HOPPER)])
@pytest.mark.parametrize(
    ("dtype", "dim", "options"),
    [(F32, 64, {}), (F16, 257, {}), (F16, 64, {"return_probs": True}), (F16, 64, {"scale": -0.1})],
    ids=["float32", "head size", "probs", "negative scale"],
)
def test_what_hopper_refuses_runs_when_no_back_end_is_named(target, dtype, dim, options):
    request = Draw(0, target.device).qkv(dtype, dim=dim) | options
    with pytest.raises(InvalidRequest, match="backend is 'hopper', which"):
        target.attention(**request)
    assert_accurate(target._replace(name=None), request)
