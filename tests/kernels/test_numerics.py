"""Extreme and non-finite numbers: the traps that attention kernels fall into."""

import math

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.draws import Draw, laid_out
from tests.kernels.targets import (
    BF16,
    F16,
    F32,
    F64,
    TARGETS,
    assert_accurate,
    each_target,
    each_target_and_dtype,
    each_target_of_any_scale,
    each_target_with_and_without_probs,
    param,
)

each_path = pytest.mark.parametrize(
    "options",
    [{}, {"mask": "t"}, {"mask": "b:20,0,3"}, {"mask": "b", "bias": "alibi"}, {"mask": "b", "softcap": 9.0}],
    ids=["none", "causal", "window", "alibi", "softcap"],
)


def counting(dtype, sq, sk):
    """Scores are 0 and `v[j]` is `j`."""
    return {
        "q": torch.zeros(sq, 1, dtype=dtype),
        "k": torch.zeros(sk, 1, dtype=dtype),
        "v": torch.arange(sk).to(dtype)[:, None],
    }


@each_target_of_any_scale
@each_path
@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_zero_and_negative_scale(target, options, scale):
    request = Draw(0, target.device).qkv(target.dtypes[0], heads=1, sq=40, sk=70)
    assert_accurate(target, request | options | {"scale": scale, "return_lse": True})


@each_target_and_dtype
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("mask", [None, "t"])
def test_huge_logits_pick_the_best_key(target, dtype, sign, mask):
    """`score * scale - maximum`, if fused, leaves a rounding error that is itself huge."""
    size = 6e4 if dtype == F16 else 1e15
    sk = 150
    rank = torch.randperm(sk, generator=torch.Generator().manual_seed(0))
    request = counting(dtype, sk, sk)
    request["q"] += sign * size
    request["k"] = (size * 0.97**rank).to(dtype)[:, None]
    scores = 0.7 * request["q"].double() @ request["k"].double().T
    if mask:
        scores.masked_fill_(torch.ones(sk, sk, dtype=torch.bool).triu(1), -math.inf)

    out, lse = target.attention(**request, mask=mask, scale=0.7, return_lse=True)
    assert_close(out[:, 0].double().cpu(), scores.argmax(1).double(), rtol=torch.finfo(dtype).eps, atol=0)
    assert_close(lse.double().cpu(), scores.amax(1), rtol=1e-6, atol=0)


@each_target_and_dtype
@pytest.mark.parametrize("rise", [0.02, 0.07, 0.3, 4], ids=lambda rise: f"{rise} a key")
@pytest.mark.parametrize("rows", ["all", "a few"])
def test_logits_that_rise_from_tile_to_tile(target, dtype, rise, rows):
    """`hopper` keeps an old maximum until a weight grows too large, and each warp finds that out alone.

    It goes from the last tile back, and the other back ends from the first.
    """
    sq, sk = (40, 300) if target.interpreted else (300, 1000)
    request = Draw(0, target.device).qkv(dtype, heads=1, sq=sq, sk=sk, dim=64)
    steps = torch.arange(sk, device=target.device) // 4
    request["k"][..., 0] = steps.flip(0) if target.name == "hopper" else steps
    request["q"][..., 0] = 0
    request["q"][..., :: 1 if rows == "all" else 37, 0] = 4 * rise * 8
    assert_accurate(target, request | {"return_lse": True})


@pytest.mark.parametrize("target", [param(target) for target in TARGETS if BF16 in target.dtypes])
@pytest.mark.parametrize("size", [1e-24, 1e24])
@pytest.mark.parametrize("jump", [0, 10, 18, 21, 23, 80])
def test_extreme_values_under_a_jump_in_the_logits(target, size, jump):
    """`hopper`'s weights are largest just before it gives up an old maximum."""
    request = Draw(0, target.device).qkv(BF16, heads=1, sq=200, sk=2048, dim=64)
    request["q"], request["v"] = request["q"] / 16, (request["v"] + 3) * size
    request["q"][..., 0], request["k"][..., 0] = 8, jump
    first_visited = slice(-128, None) if target.name == "hopper" else slice(128)
    request["k"][..., first_visited, 0] = 0
    assert_accurate(target, request)


@each_target_and_dtype
@pytest.mark.parametrize("spread", [4, 12, 40])
@pytest.mark.parametrize("mask", [None, "b"])
def test_widely_spread_logits(target, dtype, spread, mask):
    """`hopper` keeps the row maximum fresh for some rows and keys here, and stale for the others."""
    sq, sk = (20, 150) if target.interpreted else (300, 2000)
    request = Draw(0, target.device).qkv(dtype, heads=1, sq=sq, sk=sk, dim=64)
    request["q"][..., sq // 3 :, :] *= spread
    request["k"][..., sk // 3 : sk // 2, :] /= spread
    assert_accurate(target, request | {"mask": mask, "return_lse": True})


@each_target
@pytest.mark.parametrize("before", [-math.inf, -3e38, -1e4, -12, -10])
def test_the_first_keys_that_count_come_late(target, before):
    sq, sk = (20, 300) if target.interpreted else (200, 900)
    request = Draw(0, target.device).qkv(F16, heads=1, sq=sq, sk=sk, dim=64)
    first = torch.arange(sq)[:, None] * (sk // sq)
    bias = torch.zeros(sq, sk).masked_fill(torch.arange(sk) < first, before)
    assert_accurate(target, request | {"bias_values": bias, "return_lse": True})


@each_target
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sk", [5, 1100])
def test_huge_equal_logits_share_their_weight_with_a_sink(target, sign, sk):
    request = counting(target.dtypes[0], 1, sk)
    request["q"] += sign * 2.0**14
    request["k"] += 2.0**14
    request["v"] = torch.full_like(request["v"], sk + 1)
    out = target.attention(**request, sink_logits=torch.tensor([sign * 2.0**28]))
    assert float(out) == pytest.approx(sk, abs=0.3)


@each_target
@pytest.mark.parametrize("sink", [-math.inf, -3e38, 3e38])
def test_extreme_sink_logits(target, sink):
    request = counting(target.dtypes[0], 3, 2) | {"mask": "b", "sink_logits": torch.tensor([sink])}
    out = assert_accurate(target, request | {"return_lse": True})["out"]
    assert out[:, 0].tolist() == ([0, 0, 0] if sink > 0 else [0, 0, 0.5])


@each_target
@pytest.mark.parametrize("power", [-1, -0.1, 0.13, 1])
def test_extreme_softcaps(target, power):
    softcap = (1e30 if target.any_scale else 2.0**30) ** power
    request = Draw(0, target.device).qkv(target.dtypes[0], heads=1)
    out, lse = target.attention(**request, softcap=softcap, return_lse=True)
    scores = softcap * torch.tanh(request["q"].double() @ request["k"].double().mT / 4 / softcap)
    tolerance = {"atol": 16 * torch.finfo(out.dtype).eps, "rtol": 0}
    assert_close(out.double(), scores.softmax(-1) @ request["v"].double(), **tolerance)
    assert_close(lse.double(), scores.logsumexp(-1), **tolerance)


@each_target_with_and_without_probs
@pytest.mark.parametrize("bias_dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("sk", [4, 1100])
def test_a_bias_at_the_limit_of_its_dtype_is_just_a_number(target, bias_dtype, sk, probs):
    limits = torch.finfo(bias_dtype)
    bias = torch.full((4, sk), limits.min, dtype=bias_dtype)
    bias[1, 1] = 0
    bias[2, 2:] = -math.inf
    bias[3, 2:4] = limits.max
    weights = (bias == bias.amax(1, keepdim=True)).float()
    weights /= weights.sum(1, keepdim=True)

    request = counting(target.dtypes[0], 4, sk)
    out, lse, *rest = target.attention(**request, bias_values=bias, return_lse=True, return_probs=probs)
    assert_close(
        out.float().cpu(), weights @ request["v"].float(), rtol=max(1e-5, torch.finfo(out.dtype).eps), atol=0
    )
    assert lse.isfinite().all()
    assert float(lse[1]) == pytest.approx(0, abs=1e-6)
    if probs:
        assert_close(rest[0].cpu(), weights)


@each_target
def test_a_bias_is_not_narrowed_to_the_dtype_of_q(target):
    bias = torch.tensor([100_000.0, 100_000.0 + 1])  # past float16's range, and equal in bfloat16
    out = target.attention(**counting(F16, 1, 2), bias_values=bias)
    assert float(out) == pytest.approx(1 / (1 + math.exp(-1)), abs=1e-3)


@each_target_with_and_without_probs
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bias_has_no_say_where_the_key_is_hidden(target, poison, probs):
    draw = Draw(0, target.device)
    request = draw.qkv(target.dtypes[0], heads=1, sq=20, sk=40) | {
        "q_lens": [18],
        "kv_lens": [33],
        "mask": "t",
    }
    visible = (torch.arange(40, device=target.device) % 5 != 3).expand(20, 40)
    bias = draw.normal(20, 40).masked_fill(~visible.tril(), poison)
    bias[18:] = poison
    request |= {"bias_values": bias, "mask_values": visible, "return_lse": True, "return_probs": probs}
    assert_accurate(target, request)


@each_target
@each_path
@pytest.mark.parametrize("layout", ["bhsd", "bshd", "thd"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_spoilt_head_spoils_no_other(target, options, layout, poison):
    sqs, sks = ([5, 9, 5], [9, 20, 9]) if target.interpreted else ([70, 131, 70], [99, 200, 99])
    tensors = Draw(0, target.device).qkv(target.dtypes[0], batch=3, sq=max(sqs), sk=max(sks), dim=24)
    spoilt = torch.zeros(3, 2, max(sqs), 1, dtype=torch.bool, device=target.device)
    spoilt[1] = spoilt[2, 0] = True

    def run(q, k, v):
        q, k, v = (laid_out(t, layout, lens).contiguous() for t, lens in ((q, sqs), (k, sks), (v, sks)))
        out, lse = target.attention(
            q=q, k=k, v=v, layout=layout, q_lens=sqs, kv_lens=sks, return_lse=True, **options
        )
        others = ~laid_out(spoilt, layout, sqs if layout == "thd" else None)[..., 0]
        return out[others], lse[others]

    clean = run(**tensors)
    dirty = run(**{name: t.masked_fill(spoilt[:, :, :1], poison) for name, t in tensors.items()})
    assert torch.equal(dirty[0], clean[0])
    assert torch.equal(dirty[1], clean[1])


@each_target
@pytest.mark.parametrize("side", [2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1, 10**30])
def test_huge_window_sides_do_not_wrap(target, side):
    request = counting(target.dtypes[0], 3, 5)
    assert target.attention(**request, mask=f"b:{side},{side}")[:, 0].tolist() == pytest.approx([2, 2, 2])
    assert target.attention(**request, mask=f"b:0,{side},{side}")[:, 0].tolist() == pytest.approx([2, 2, 2])
    assert not target.attention(**request, mask=f"g:-{side},{side}").any()
