"""Each back end against the reference, over shapes, layouts, masks and biases."""

import itertools
import math

import pytest
import torch

from attnd_kernels import reference
from tests.kernels.draws import EDGES, MASKS, STORAGES, Draw, laid_out
from tests.kernels.targets import (
    BF16,
    F16,
    F32,
    F64,
    HOPPER,
    TARGETS,
    assert_accurate,
    each_target,
    each_target_and_dtype,
    each_target_and_seed,
    param,
)
from tests.kernels.variants import HOPPER_VARIANTS, Variant, width

RELATIVE = {"bias": {"type": "relative"}}
each_mask = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)


@each_target_and_seed(150, interpreted=40)
@pytest.mark.sampled(2)
def test_random_request(target, seed):
    assert_accurate(target, Draw(seed, target.device).request(target))


@each_target_and_dtype
@pytest.mark.parametrize(
    "options",
    [{}, {"mask": "b"}, {"mask": "b:100,0", "bias": "alibi"}, {"mask": "t", "softcap": 20.0}, RELATIVE],
    ids=["none", "causal", "alibi", "softcap", "relative"],
)
@pytest.mark.sampled(3)
def test_promised_accuracy(target, dtype, options):
    shape = {"heads": 2, "sq": 100, "sk": 150} if target.interpreted else {"heads": 8, "sq": 700, "sk": 1100}
    request = Draw(0, target.device).qkv(dtype, kv_heads=2, dim=64, **shape)
    if options is RELATIVE:
        request["bias_values"] = Draw(1, target.device).normal(32, shape["heads"], dtype=dtype)
    assert_accurate(target, request | options | {"return_lse": True}, strict=True)


@each_target
@each_mask
@pytest.mark.sampled(2)
def test_each_row_sees_exactly_its_keys_at_tile_edges(target, mask):
    """With equal scores `lse` counts the keys, so that one key too many or too few shows in any dtype."""
    draw = Draw(0, target.device)
    if target.interpreted:
        pairs = [(0, 1), (1, 0), (1, 129), (17, 15), (33, 64), (65, 63), (64, 65), (129, 128), (31, 257)]
    else:
        pairs = list(itertools.product(EDGES, EDGES))
    sqs, sks = map(list, zip(*pairs, strict=True))
    dtype = target.dtypes[0]
    q = torch.zeros(sum(sqs), 1, 16, dtype=dtype, device=target.device)
    k, v = draw.normal(2, sum(sks), 1, 16, dtype=dtype)
    request = {"q": q, "k": k, "v": v, "layout": "thd", "q_lens": sqs, "kv_lens": sks, "mask": mask}
    lse = assert_accurate(target, request | {"return_lse": True})["lse"]
    counts = torch.cat([reference.structure(mask, sq, sk)[0].sum(1) for sq, sk in pairs])
    assert torch.equal(lse[:, 0].exp().round().long().cpu(), counts)


@each_target
@each_mask
@pytest.mark.parametrize(("sq", "sk"), [(1, 2500), (19, 1300), (600, 600)])
def test_long_keys(target, mask, sq, sk):
    """Few rows against many keys is where a back end may split the keys, and must count a sink once."""
    if target.interpreted:
        sq, sk = min(sq, 140), 140 if sq == sk else 1030
    draw = Draw(sq, target.device)
    request = draw.qkv(target.dtypes[0], heads=2 if target.interpreted else 6, kv_heads=1, sq=sq, sk=sk)
    request["sink_logits"] = 5 + draw.normal(request["q"].shape[1])
    assert_accurate(
        target, request | {"mask": mask, "alibi_slopes": request["sink_logits"] / 999, "return_lse": True}
    )


HEAD_DIMS = [(1, 1), (7, 7), (63, 9), (9, 63), (65, 65), (72, 72), (80, 80), (96, 96), (127, 128), (64, 96)]
HEAD_DIMS += [(129, 129), (192, 128), (255, 256), (256, 256), (257, 3), (3, 511), (512, 512)]


def is_tested(target, dtype, dims):
    if max(dims) > target.max_head_dim:
        return False
    if target is HOPPER:
        return Variant(str(dtype).removeprefix("torch."), *map(width, dims)) in HOPPER_VARIANTS
    return dtype == F32 or not target.interpreted


@pytest.mark.parametrize(
    ("target", "dtype", "dims"),
    [
        param(target, dtype, dims, label=f"{dtype.itemsize * 8}-{dims[0]}-{dims[1]}")
        for target in TARGETS
        for dtype in target.dtypes[:2]
        for dims in HEAD_DIMS
        if is_tested(target, dtype, dims)
    ],
)
def test_head_sizes(target, dtype, dims):
    sq, sk = (18, 35) if target.interpreted else (150, 290)
    request = Draw(0, target.device).qkv(dtype, kv_heads=1, sq=sq, sk=sk, dim=dims[0], v_dim=dims[1])
    assert_accurate(target, request | {"mask": "b", "return_lse": True})


@each_target
@pytest.mark.parametrize("letters", ["sd", "hsd", "bsd", "bhsd", "thd"])
def test_every_layout_gives_the_same_numbers(target, letters):
    batch, heads = 2 if letters[0] in "bt" else 1, 2 if "h" in letters else 1
    tensors = Draw(0, target.device).qkv(
        target.dtypes[0], batch=batch, heads=heads, sq=5, sk=7, dim=3, v_dim=4
    )
    sqs, sks = [5, 3][:batch], [6, 7][:batch]
    orders = ["".join(order) for order in itertools.permutations(letters)]
    for layout, v_layout in list(zip(orders, orders[1:] + orders[:1], strict=True))[
        :: 1 + 4 * target.interpreted
    ]:
        layout = "thd" if letters == "thd" else layout
        request = {
            "q": laid_out(tensors["q"], layout, sqs).contiguous(),
            "k": laid_out(tensors["k"], layout, sks).contiguous(),
            "v": laid_out(tensors["v"], v_layout, sks).contiguous(),
        }
        options = {"layout": layout, "v_layout": v_layout, "q_lens": sqs, "kv_lens": sks, "mask": "b"}
        assert_accurate(target, request | options | {"return_lse": True, "return_probs": target.probs})


@each_target
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dim", [5, 64])
def test_strided_and_misaligned_inputs(target, storage, dim):
    draw = Draw(0, target.device)
    request = {
        name: draw.stored(t, storage) for name, t in draw.qkv(target.dtypes[0], batch=2, dim=dim).items()
    }
    assert_accurate(target, request | {"mask": "t", "return_lse": True})


@each_target
@pytest.mark.parametrize("axis", range(4), ids=list("bhsd"))
@pytest.mark.parametrize("names", ["q", "kv"])
def test_expanded_inputs(target, axis, names):
    request = Draw(0, target.device).qkv(target.dtypes[0], batch=2, dim=64)
    for name in names:
        request[name] = request[name].narrow(axis, 0, 1).expand_as(request[name])
    assert_accurate(target, request | {"mask": "b:9,0", "return_lse": True})


@each_target
@pytest.mark.parametrize("shape", [{"batch": 0}, {"sq": 0}, {"sk": 0}, {"sq": 0, "sk": 0}], ids=str)
def test_empty_tensors(target, shape):
    request = Draw(0, target.device).qkv(target.dtypes[0], **shape)
    options = {"mask": "b", "bias": "alibi", "return_lse": True, "return_probs": target.probs}
    assert_accurate(target, request | options)
    assert_accurate(target, request | options | {"sink_logits": torch.tensor([1.0, -2.0])})


@each_target
def test_no_packed_sequences(target):
    nothing = torch.zeros(0, 2, 8, dtype=target.dtypes[0])
    assert target.attention(q=nothing, k=nothing, v=nothing, layout="thd", q_lens=[]).shape == (0, 2, 8)


@each_target
@pytest.mark.parametrize("name", ["bias_values", "mask_values"])
@pytest.mark.parametrize(
    "shape",
    [*itertools.product((1, 2), (1, 2), (1, 9), (1, 70)), (2, 9, 70), (9, 70), (9, 1), (70,), ()],
    ids=str,
)
def test_every_broadcast(target, name, shape):
    draw = Draw(0, target.device)
    request = draw.qkv(target.dtypes[0], batch=2, kv_heads=1, sq=9, sk=70)
    values = draw.normal(*shape)
    request[name] = values if name == "bias_values" else values < 0.5
    assert_accurate(target, request | {"return_lse": True})


@each_target
@pytest.mark.parametrize("bias_dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_bias_ranks_and_dtypes(target, bias_dtype, rank):
    draw = Draw(rank, target.device)
    request = draw.qkv(F16, batch=2, sq=9, sk=33)
    values = draw.normal(2 if rank == 2 else 1, 2 if rank else 1, 9, 33, dtype=bias_dtype)
    assert_accurate(target, request | {"bias": f"e:{rank}", "bias_values": values, "return_lse": True})


@each_target
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize(("bias", "shape"), [("a", (3,)), ("a:0", (1, 3)), ("a:1", (2, 3))])
def test_slope_ranks_and_dtypes(target, dtype, bias, shape):
    draw = Draw(0, target.device)
    request = draw.qkv(target.dtypes[0], batch=2, heads=3, kv_heads=1, sq=9, sk=33)
    request |= {
        "alibi_slopes": draw.normal(*shape, dtype=dtype) / 4,
        "sink_logits": draw.normal(3, dtype=dtype),
    }
    assert_accurate(target, request | {"bias": bias, "kv_lens": [33, 5], "return_lse": True})


@each_target
def test_a_mask_with_empty_full_and_mixed_tiles(target):
    length = 200 if target.interpreted else 900
    document = torch.bucketize(torch.arange(length), torch.tensor([3, 140, 141, 650]))
    request = Draw(0, target.device).qkv(target.dtypes[0], heads=1, sq=length, sk=length)
    request |= {"mask": "causal", "mask_values": document[:, None] == document}
    results = assert_accurate(target, request | {"return_lse": True, "return_probs": target.probs})
    if target.probs:
        assert torch.equal(results["probs"][0, 0].cpu() > 0, request["mask_values"].tril())


@each_target
def test_padding_rows_ignore_the_sink_logit(target):
    request = Draw(0, target.device).qkv(target.dtypes[0], batch=3, sq=6, sk=9)
    request |= {"q_lens": [2, 0, 6], "kv_lens": [9, 9, 0], "sink_logits": torch.tensor([1.5, -1.0])}
    results = assert_accurate(target, request | {"return_lse": True, "return_probs": target.probs})
    for name, tensor in results.items():
        for padding in (tensor[0, :, 2:], tensor[1]):
            assert (padding == (-math.inf if name == "lse" else 0)).all(), name
    assert not results["out"][2].any()
