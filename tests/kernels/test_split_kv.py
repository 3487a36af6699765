"""Few rows against many keys, where the Triton back ends use split-KV and packed GQA."""

import math

import pytest
import torch

from attnd_kernels import reference
from attnd_kernels.backends.gpu import sequences, table
from tests.kernels.draws import MASKS, Draw, laid_out
from tests.kernels.jobs import assert_batch_invariant, prepare
from tests.kernels.targets import assert_accurate, each_target, each_target_and_mix, each_triton_target

BIASES = ("none", "alibi", "relative", "dense")


def long(target):
    return 1030 if target.interpreted else 5003


def bias_for(kind, draw, batch, heads, rows, keys):
    if kind == "alibi":  # gentle, so that far splits still count
        return {"alibi_slopes": draw.normal(batch, heads).abs() / keys}
    if kind == "dense":
        return {"bias_values": draw.normal(batch, heads, rows, keys)}
    return draw.relative(heads) if kind == "relative" else {}


@each_triton_target
def test_these_requests_are_packed_and_split(target):
    request = Draw(0, target.device).qkv(target.dtypes[0], heads=3, kv_heads=1, sq=5, sk=long(target))
    rows = torch.tensor(memoryview(prepare(target, request).sequences).cast("i"))
    rows = rows.view(-1, table.SEQUENCE_FIELDS)
    assert len(rows) > 2
    assert rows[:, table.SPLIT].tolist() == list(range(len(rows)))
    assert (rows[:, table.PACK] == 3).all()


@each_target_and_mix(mask=MASKS, bias=BIASES)
@pytest.mark.sampled(2)
def test_every_mask_and_bias(target, mask, bias):
    draw = Draw(list(MASKS).index(mask), target.device)
    heads, kv_heads, sq = (2, 1, 3) if target.interpreted else (12, 2, draw.choice([1, 16, 37, 128]))
    request = draw.qkv(target.dtypes[0], heads=heads, kv_heads=kv_heads, sq=sq, sk=long(target))
    request |= bias_for(bias, draw, 1, heads, sq, long(target))
    assert_accurate(target, request | {"mask": MASKS[mask], "return_lse": True})


@each_target
@pytest.mark.parametrize(
    ("group", "sq"), [(1, 128), (3, 1), (3, 43), (5, 13), (7, 19), (7, 128), (71, 2), (130, 1)]
)
def test_group_sizes_that_do_not_divide_a_tile(target, group, sq):
    """A row's heads then straddle two tiles. Each head has a slope and a sink of its own."""
    draw, kv_heads = Draw(group, target.device), 1 if target.interpreted else 3
    heads = group * kv_heads
    request = draw.qkv(target.dtypes[0], heads=heads, kv_heads=kv_heads, sq=sq, sk=1030)
    request |= {"alibi_slopes": draw.normal(heads).abs() / 99, "sink_logits": 4 + draw.normal(heads)}
    assert_accurate(target, request | {"mask": "b:70,0" if target.interpreted else "b", "return_lse": True})


@each_target
@pytest.mark.parametrize(
    "mask", ["b", "b:800,0,70", {"type": "chunked", "size": 520, "align": "bottom_right"}], ids=str
)
def test_each_key_and_the_sink_count_once(target, mask):
    """With equal scores `exp(lse)` is the number of keys, plus the sink's weight."""
    request = Draw(0, target.device).qkv(target.dtypes[0], heads=3, kv_heads=1, sq=4, sk=long(target))
    request["q"].zero_()
    weights = torch.tensor([1.0, 50.0, 3000.0], device=target.device)
    request |= {"mask": mask, "sink_logits": weights.log(), "return_lse": True}
    lse = assert_accurate(target, request)["lse"]
    counts = reference.structure(mask, 4, long(target), device=target.device)[0].sum(1)
    assert torch.equal(lse[0].exp().round(), counts + weights[:, None])


@each_target_and_mix(
    shown=[[], [0], [-1], [600], [3, -2]], by=["mask_values", "bias_values"], sinks=[False, True]
)
def test_splits_that_see_no_key(target, by, sinks, shown):
    draw = Draw(0, target.device)
    request = draw.qkv(
        target.dtypes[0], heads=1 if target.interpreted else 4, kv_heads=1, sq=2, sk=long(target)
    )
    visible = torch.zeros(long(target), dtype=torch.bool)
    visible[shown] = True
    request[by] = visible if by == "mask_values" else visible.float().log()
    if sinks:
        request["sink_logits"] = draw.normal(request["q"].shape[1])
    assert_accurate(target, request | {"return_lse": True})


@each_target
@pytest.mark.parametrize("size", [-3e38, -1e30, 1e9, 3e38])
def test_splits_keep_their_weights_under_a_huge_bias(target, size):
    """`lse` is the same number for every split here, however many keys each one sees."""
    sk = long(target)
    bias = torch.full((3, sk), -math.inf)
    bias[0, :7] = bias[0, 500:] = bias[1, ::3] = bias[2, 0] = bias[2, -3:] = size
    q, k = (torch.zeros(length, 8, dtype=target.dtypes[0]) for length in (3, sk))
    v = (torch.arange(sk) / sk).to(q.dtype)[:, None]
    out, lse = target.attention(q=q, k=k, v=v, bias_values=bias, return_lse=True)
    weights = bias.isfinite().float()
    wanted = weights @ v.float() / weights.sum(1, keepdim=True)
    torch.testing.assert_close(out.float().cpu(), wanted, atol=1e-3, rtol=0)
    torch.testing.assert_close(lse.cpu(), torch.full((3,), size))


@each_target_and_mix(layout=["bhsd", "bshd", "thd"], bias=BIASES)
@pytest.mark.sampled(3)
def test_ragged_and_padded_batches(target, layout, bias):
    """Some sequences are split and others are not. Padding is NaN."""
    sqs, sks = [3, 0, 1, 5, 2], [long(target), 1100, 0, 2, 70]
    if not target.interpreted:
        sqs, sks = [*sqs, 128, 1, 17], [*sks, 1024, 4097, 2047]
    draw, heads = Draw(0, target.device), 2 if target.interpreted else 6
    shape = {"batch": len(sqs), "sq": max(sqs), "sk": max(sks)}
    tensors = draw.qkv(target.dtypes[0], heads=heads, kv_heads=1 if target.interpreted else 2, **shape)
    request = {name: laid_out(t, layout, sqs if name == "q" else sks) for name, t in tensors.items()}
    request |= bias_for(bias, draw, len(sqs), heads, max(sqs), max(sks))
    request |= {"layout": layout, "q_lens": sqs, "kv_lens": sks, "sink_logits": 3 + draw.normal(heads)}
    assert_accurate(target, request | {"mask": "b", "return_lse": True})


@each_target
@pytest.mark.parametrize("feature", [*BIASES, "mask_values"])
def test_the_same_bits_alone_and_in_a_batch(target, feature):
    draw, requests = Draw(0, target.device), []
    for n in range(2 if target.interpreted else 9):
        heads, sq = (n + 1, 2) if target.interpreted else (draw.choice([1, 3, 8]), draw.randint(2, 128))
        # Dense biases share a launch on hopper only if their rows are equally long.
        sk = long(target) + (0 if feature == "dense" else 1 if target.interpreted else 700) * n
        request = draw.qkv(target.dtypes[0], heads=heads, kv_heads=1, sq=sq, sk=sk)
        request |= bias_for(feature, draw, 1, heads, sq, sk)
        if feature == "mask_values":
            request["mask_values"] = torch.arange(sk, device=target.device) >= 300 * n
        requests.append(request | {"mask": ["b", None, "b:600,0,4"][n % 3], "return_lse": True})
    # `hopper` gives small tiles, and so a launch of their own, to the requests whose rows fit in one.
    small = sum(request["q"][..., 0].numel() <= 64 for request in requests) if target.name == "hopper" else 0
    assert assert_batch_invariant(target, requests, draw) == max(small, len(requests) - small)


@each_triton_target
def test_many_short_sequences_take_packed_gqa(target, monkeypatch):
    if target.interpreted:
        monkeypatch.setattr(sequences, "PACKED_MIN_HEADS", 8)
    batch, heads, kv_heads = (2, 4, 1) if target.interpreted else (64, 32, 8)
    request = Draw(0, target.device).qkv(
        target.dtypes[-1], batch=batch, heads=heads, kv_heads=kv_heads, sq=2, sk=256, dim=128
    )
    request |= {"mask": "b", "return_lse": True}
    assert prepare(target, request).pack == 4
    assert_accurate(target, request)
    assert_accurate(target, request | {"kv_lens": [256, 0] * (batch // 2)})
