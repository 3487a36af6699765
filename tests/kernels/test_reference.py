"""The reference against PyTorch's own attention, with masks and biases built here by hand."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

from attnd_kernels import reference
from tests.kernels.draws import Draw
from tests.kernels.targets import BF16, F64

SQ, SK = 7, 11
ALL = torch.ones(SQ, SK, dtype=torch.bool)
KEY = torch.arange(SK)
POSITION = torch.arange(SQ)[:, None] + SK - SQ


@pytest.fixture
def qkv():
    return tuple(Draw(0).qkv(F64, batch=2, heads=6, kv_heads=2, sq=SQ, sk=SK, dim=5, v_dim=3).values())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"scale": 0.7}, {"scale": 0.7}),
        ({"mask": "t"}, {"is_causal": True}),
        ({"mask": "b"}, {"attn_mask": causal_lower_right(SQ, SK)}),
        ({"mask": "t:2,1"}, {"attn_mask": ALL.tril(1).triu(-2)}),
        ({"mask": "xb:4"}, {"attn_mask": ALL.tril(5).triu(2)}),
        ({"mask": "g:2,3"}, {"attn_mask": ALL.tril(2).triu(-1)}),
        ({"mask": "b:1,0,2"}, {"attn_mask": ALL.tril(4).triu(3) | (KEY < 2)}),
        (
            {"mask": {"type": "prefix", "length": 3, "align": "top_left"}},
            {"attn_mask": ALL.tril() | (KEY < 3)},
        ),
        (
            {"mask": {"type": "chunked", "size": 4, "align": "bottom_right"}},
            {"attn_mask": torch.block_diag(*[torch.ones(4, 4).tril()] * 3)[4:SK, :SK].bool()},
        ),
        ({"mask_values": KEY % 3 == 0}, {"attn_mask": ALL & (KEY % 3 == 0)}),
    ],
)
def test_masks(qkv, ours, theirs):
    assert_close(reference.attention(*qkv, **ours), sdpa(*qkv, **theirs, enable_gqa=True))


def test_elementwise_bias(qkv):
    bias = Draw(1).normal(6, 1, SK, dtype=F64)
    assert_close(reference.attention(*qkv, bias_values=bias), sdpa(*qkv, attn_mask=bias, enable_gqa=True))


def test_alibi(qkv):
    slopes = 1 / torch.tensor([4, 16, 64, 256, 2, 8], dtype=F64)
    bias = -slopes[:, None, None] * (POSITION - KEY).abs()
    assert_close(reference.attention(*qkv, bias="alibi"), sdpa(*qkv, attn_mask=bias, enable_gqa=True))


def test_a_sink_logit_is_a_key_whose_value_is_zero(qkv):
    q, k, v = qkv
    sinks = Draw(1).normal(6, dtype=F64)
    k, v = (torch.cat([t, torch.zeros_like(t[:, :, :1])], dim=2) for t in (k, v))
    bias = torch.cat([torch.zeros(6, 1, SK), sinks[:, None, None]], dim=2)
    assert_close(reference.attention(*qkv, sink_logits=sinks), sdpa(q, k, v, bias, enable_gqa=True))


def test_softcap_lse_and_probs(qkv):
    q, k, v = qkv
    scores = 2 * torch.tanh(q @ k.repeat_interleave(3, dim=1).mT / math.sqrt(5) / 2)
    out, lse, probs = reference.attention(*qkv, softcap=2, return_lse=True, return_probs=True)
    assert_close(out, sdpa(q * 0, k, v, attn_mask=scores, enable_gqa=True))
    assert_close(lse, scores.exp().sum(-1).log())
    assert_close(probs, scores.softmax(-1))


def test_layouts_and_lengths(qkv):
    q, k, v = qkv
    lens = {"q_lens": [SQ, 2], "kv_lens": [4, 9]}
    first = sdpa(q[0], k[0, :, :4], v[0, :, :4], enable_gqa=True)
    second = sdpa(q[1, :, :2], k[1, :, :9], v[1, :, :9], enable_gqa=True)

    padded = reference.attention(
        q.transpose(1, 2), k.transpose(1, 2), v.mT, layout="bshd", v_layout="bhds", **lens
    )
    assert_close(padded[0], first.transpose(0, 1))
    assert_close(padded[1, :2], second.transpose(0, 1))
    assert not padded[1, 2:].any()

    def pack(t, m, n):
        return torch.cat([t[0, :, :m], t[1, :, :n]], dim=1).transpose(0, 1)

    packed = reference.attention(pack(q, SQ, 2), pack(k, 4, 9), pack(v, 4, 9), layout="thd", **lens)
    assert_close(packed, torch.cat([first, second], dim=1).transpose(0, 1))


def test_plain_is_the_usual_three_lines_in_the_same_dtype():
    q, k, v = (t[0] for t in Draw(0).qkv(BF16).values())
    usual = (q @ k.mT * 0.25).softmax(-1) @ v
    assert_close(reference.attention(q, k, v, layout="hsd", plain=True), usual.double(), atol=2**-9, rtol=0)
    assert (reference.attention(q, k, v, layout="hsd") - usual).abs().max() > 2**-9


def test_error_bound():
    exact = torch.tensor([1.0, -4.0], dtype=F64)
    assert reference.error_bound(exact, exact + 0.25, BF16) == 0.5 + 4 / 128
