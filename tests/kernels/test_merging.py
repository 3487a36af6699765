import math

import pytest
import torch

from attnd_kernels import InvalidRequest, attention, merge, reference
from tests.kernels.draws import Draw
from tests.kernels.targets import PORTABLE


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-14), (torch.float32, 2e-6)])
def test_parts_give_the_whole(dtype, tolerance):
    draw = Draw(0, PORTABLE.device)
    request, sinks = draw.qkv(dtype, sk=50), draw.normal(2)
    parts = []
    for first, stop in (0, 20), (20, 20), (20, 50):
        keys = {name: request[name][:, :, first:stop] for name in "kv"}
        parts.append(attention(request["q"], **keys, sink_logits=None if first else sinks, return_lse=True))
    out, lse = (torch.stack(each) for each in zip(*parts, strict=True))
    out[1] = math.nan
    wanted = reference.attention(**request, sink_logits=sinks, return_lse=True)
    for got, exact in zip(merge(out, lse), wanted, strict=True):
        assert got.dtype == dtype
        torch.testing.assert_close(got.double(), exact, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("parts", [0, 2])
def test_nothing_seen(parts):
    out, lse = merge(torch.full((parts, 3, 4), math.nan), torch.full((parts, 3), -math.inf))
    assert out.tolist() == [[0] * 4] * 3
    assert lse.tolist() == [-math.inf] * 3


def test_huge_logits():
    out, lse = merge(torch.tensor([[1.0], [3.0], [9.0]]), torch.tensor([3e38, 3e38, -3e38]))
    assert (out.item(), lse.item()) == (2, pytest.approx(3e38))


def test_shapes_must_agree():
    with pytest.raises(InvalidRequest, match=r"lse has shape \[2, 4\].*\[2, 3\]"):
        merge(torch.zeros(2, 3, 4), torch.zeros(2, 4))
