"""What is particular to the `cpu` back end: its groups and blocks, and its use of memory."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attnd_kernels import attention, ops
from attnd_kernels.backends.cpu import CpuBackend, backend, blocks, groups
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo
from tests.kernels.draws import Draw
from tests.kernels.paging import OverPages
from tests.kernels.targets import CPU, F32, assert_accurate


class Operators(TorchDispatchMode):
    """Watches what PyTorch is asked to do."""

    calls = pairs = largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "attnd":  # and look inside that too
            with self:
                return ops._attention(*args)
        results = operator(*args, **kwargs or {})
        if "flash" in str(operator):
            self.calls += 1
            self.pairs += args[0].shape[:3].numel() * args[1].shape[2]
        for result in results if isinstance(results, tuple) else [results]:
            if torch.is_tensor(result):
                self.largest = max(self.largest, result.untyped_storage().nbytes())
        return results


@pytest.mark.parametrize("seed", range(40))
def test_a_tight_budget_cuts_batches_heads_and_rows(monkeypatch, seed):
    draw = Draw(seed)
    budget = draw.choice([30, 500, 4000])
    for module in (backend, blocks, groups):
        monkeypatch.setattr(module, "BUDGET", budget)
    assert_accurate(CPU, draw.request(CPU, longest=40))


@pytest.mark.parametrize("seed", range(60))
def test_pages_are_read_a_few_heads_or_a_few_keys_at_a_time(monkeypatch, seed):
    draw = Draw(seed)
    monkeypatch.setattr(backend, "BUDGET", draw.choice([1000, 4000]))
    monkeypatch.setattr(backend, "COPY_BUDGET", draw.choice([1, 1, 6000]))
    assert_accurate(OverPages(CPU), draw.request(CPU, longest=40))


def test_sink_tokens_do_not_copy_the_keys_between_them_and_the_window():
    k = torch.zeros(1, 64).half().expand(1 << 22, 64)
    with Operators() as operators:
        attention(k[:1], k, k, mask="b:99,0,4")
    assert operators.largest < 1 << 20


def test_blocks_of_keys_keep_their_sums_under_a_huge_bias(monkeypatch):
    monkeypatch.setattr(backend, "BUDGET", 128 * 8)
    monkeypatch.setattr(backend, "COPY_BUDGET", 1)
    q, k, v = torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, 9, 8), torch.arange(9.0)[:, None].expand(1, 1, 9, 8)
    out = OverPages(CPU).attention(q=q, k=k, v=v, bias_values=torch.full((1, 9), -1e30))
    torch.testing.assert_close(out[0] if isinstance(out, tuple) else out, torch.full_like(q, 4))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("probs", [False, True])
def test_scattered_sequences_with_the_same_ranges_share_a_call(packed, probs):
    draw = Draw(0)
    lens = [draw.choice([0, 3, 7, 8]) for _ in range(300)]
    request = draw.qkv(F32, batch=300, kv_heads=1, sq=8, sk=8)
    if packed:
        request = {name: draw.normal(sum(lens), 2, 16) for name in "qkv"} | {"layout": "thd"}
    request |= {"q_lens": lens, "kv_lens": lens, "mask": "b:2,0,1", "bias_values": draw.normal(300, 1, 8, 8)}
    assert_accurate(CPU, request | {"return_lse": True, "return_probs": probs})
    with Operators() as operators:
        attention(**request)
    assert operators.calls == 3


@pytest.mark.parametrize("mask", ["b:127,0", "b:123,0,4", {"type": "chunked", "size": 128}], ids=str)
def test_hidden_blocks_are_skipped(mask):
    with Operators() as operators:
        attention(*torch.zeros(3, 4096, 8), mask=mask)
    assert 0 < operators.pairs <= 4096 * 128 * 1.5


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "t:-1,5"},
        {"bias": "alibi"},
        {"bias": {"type": "relative", "max_distance": 10**6}, "bias_values": torch.zeros(32, 4)},
        {"softcap": 5.0},
        {"mask_values": torch.ones(6000, dtype=torch.bool), "bias_values": torch.zeros(6000, 1)},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.sampled(3)
def test_scores_are_never_held_whole(options):
    with Operators() as operators:
        attention(*torch.zeros(3, 1, 4, 6000, 1), **options, return_lse=True)
    assert 0 < operators.largest <= 4 * groups.BUDGET


@pytest.mark.parametrize("mask", ["b:127,0", "t:3,40", "g:-20,90", "t:0,0"])
@pytest.mark.parametrize("v_dim", [8, 16, 24])
@pytest.mark.sampled(5)
def test_a_sliding_window_takes_a_few_calls(mask, v_dim):
    request = Draw(0).qkv(F32, heads=4, kv_heads=2, sq=1000, sk=1050, v_dim=v_dim) | {"mask": mask}
    assert_accurate(CPU, request | {"return_lse": True}, strict=True)
    with Operators() as operators:
        attention(**request)
    assert operators.calls <= 4


def test_a_float64_bias_keeps_its_precision():
    bias = torch.tensor([1e12, 1e12 + 1], dtype=torch.float64)
    out = attention(torch.zeros(1, 1), torch.zeros(2, 1), torch.tensor([[0.0], [1.0]]), bias_values=bias)
    assert float(out) == pytest.approx(1 / (1 + math.exp(-1)))


def test_a_finite_slope_hides_no_key():
    q, k, v = torch.zeros(1, 1), torch.zeros(9, 1), torch.ones(9, 1)
    assert attention(q, k, v, mask="g:1,1", alibi_slopes=torch.tensor([3e38])).tolist() == [[1]]


def test_autocast_does_not_narrow_the_products():
    request = Draw(0).qkv(F32) | {"softcap": 5.0}
    with torch.autocast("cpu", torch.bfloat16):
        inside = attention(**request)
    assert torch.equal(inside, attention(**request))


def test_tensors_on_another_device_are_refused():
    problem = check(dict.fromkeys("qkv", TensorInfo((2, 2), "float32")))
    here, elsewhere = torch.zeros(2, 2), torch.zeros(2, 2, device="meta")
    assert CpuBackend().refusal(problem, {"q": here, "k": here, "v": here}) is None
    assert "v is on meta" in CpuBackend().refusal(problem, {"q": here, "k": here, "v": elsewhere})


@pytest.mark.parametrize("options", [{}, {"mask": "b"}, {"mask": "b", "softcap": 50.0}], ids=str)
@pytest.mark.parametrize("rows", [33, 34, 35, 257])
def test_the_last_few_rows_are_as_accurate_as_the_rest(rows, options):
    request = Draw(0).qkv(F32, batch=1, heads=2, kv_heads=2, sq=rows, sk=8000, dim=64) | options
    request["v"] = request["v"] + 3  # roundings then add up
    assert_accurate(CPU, request, strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("mask", ["n", "t"])
@pytest.mark.parametrize("length", [1, 3, 7, 15, 16, 17])
def test_a_row_of_nan_does_not_pass_for_an_empty_one(dtype, mask, length):
    q, k, v = torch.ones(3, length, 8, dtype=dtype)
    q[0, 0] = math.nan
    out, lse = attention(q, k, v, mask=mask, return_lse=True)
    assert out[0].isnan().all() and lse[0].isnan()


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_callers_matmul_precision_does_not_narrow_the_products(precision):
    """Few processors act on the setting, so this looks for the float64 that it cannot touch."""
    request = Draw(0).qkv(F32)
    exact = attention(**{name: request[name].double() for name in "qkv"})
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        assert torch.equal(attention(**request), exact.float())
    finally:
        matmul.fp32_precision = before
