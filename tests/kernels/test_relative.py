"""The relative bias: its buckets against Transformers', and each back end's use of them."""

import math

import pytest
import torch

from attnd_kernels import reference
from attnd_kernels.backends.buckets import bucket_table, horizon
from attnd_kernels.backends.gpu import operands
from attnd_kernels.spec.relative import Relative
from tests.kernels.draws import MASKS, Draw
from tests.kernels.jobs import assert_batch_invariant
from tests.kernels.targets import HOPPER, PORTABLE, assert_accurate, each_target, each_triton_target, param

T5 = {"type": "relative"}


def transformers_buckets(distance, buckets, max_distance, bidirectional):
    from transformers.models.t5.modeling_t5 import T5Attention

    return T5Attention._relative_position_bucket(distance, bidirectional, buckets, max_distance)


def settings(bidirectional):
    for buckets in [*range(4 if bidirectional else 2, 41), 64, 127, 320, 1024, 9001]:
        exact = buckets // (4 if bidirectional else 2)
        # Where the ratio is a power, edges fall on whole distances, and rounding decides their side.
        powers = [exact * ratio for ratio in (2, 8, 9, 16, 27, 64, 81, 125, 256, 1000)]
        for max_distance in (exact + 1, exact + 128, *powers, 2**31, 2**63 - 1):
            yield buckets, max_distance


@pytest.mark.parametrize("bidirectional", [False, True])
def test_buckets_are_those_of_transformers(bidirectional):
    for buckets, max_distance in settings(bidirectional):
        relative = Relative(max_distance, bidirectional)
        for longest in (1, 511, 512, 5000):
            distance = torch.arange(-longest, longest + 1)
            wanted = transformers_buckets(distance, buckets, *relative)
            table = bucket_table(relative, buckets, horizon(relative, longest))
            reach = len(table) // 2
            assert torch.equal(table[distance.clamp(-reach, reach) + reach], wanted), (buckets, relative)
        assert torch.equal(reference.t5_buckets(distance, buckets, *relative), wanted), (buckets, relative)


def test_the_table_ends_where_the_last_bucket_begins():
    """Tiles past it take a fast path."""
    table = bucket_table(Relative(), 32, horizon(Relative(), 10**6))
    assert table[:2].tolist() == [15, 14]
    assert table[-2:].tolist() == [30, 31]


@each_target
@pytest.mark.parametrize(
    ("buckets", "max_distance", "bidirectional"),
    [(32, 128, True), (32, 128, False), (2, 2, False), (5, 2, True), (9, 256, False), (320, 2**40, True)],
)
def test_each_distance_reads_its_own_bucket(target, buckets, max_distance, bidirectional):
    """With one key and a score of 0, `lse` is the bias."""
    rows = 300 if target.interpreted else 2100
    q, k = (torch.zeros(length, 8, dtype=target.dtypes[0]) for length in (rows, 1))
    bias = T5 | {"max_distance": max_distance, "bidirectional": bidirectional}
    request = {"q": q, "k": k, "v": k, "bias": bias, "bias_values": torch.arange(float(buckets))[:, None]}
    for mask, distance in (("t:-1,-1", -torch.arange(rows)), (None, torch.arange(rows).flip(0))):
        _, lse = target.attention(**request, mask=mask, return_lse=True)
        wanted = reference.t5_buckets(distance, buckets, max_distance, bidirectional)
        assert torch.equal(lse.round().long().cpu(), wanted)


@each_target
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.sampled(2)
def test_with_every_mask_and_each_sequence_s_own_positions(target, mask):
    sqs, sks = ([70, 9], [140, 4]) if target.interpreted else ([700, 9, 300, 1], [1100, 900, 200, 1])
    draw = Draw(list(MASKS.values()).index(mask), target.device)
    request = draw.qkv(target.dtypes[0], batch=len(sqs), kv_heads=1, sq=sqs[0], sk=sks[0])
    request |= draw.relative(heads=2) | {"q_lens": sqs, "kv_lens": sks, "mask": mask}
    assert_accurate(target, request | {"return_lse": True, "return_probs": target.probs})


@each_target
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_only_minus_infinity_in_the_table_hides_a_key(target, dtype):
    length = 100 if target.interpreted else 600
    table = torch.full((32, 3), -math.inf, dtype=dtype)
    table[0, 0] = 0  # a row sees itself alone
    table[:, 1] = torch.finfo(dtype).min  # it sees every key
    v = Draw(0).normal(3, length, 8, dtype=target.dtypes[0])
    q = torch.zeros_like(v)
    out, lse = target.attention(q=q, k=q, v=v, layout="hsd", bias=T5, bias_values=table, return_lse=True)
    wanted = torch.stack([v[0], v[1].float().mean(0).to(v.dtype).expand(length, -1), q[2]])
    torch.testing.assert_close(out.cpu(), wanted, atol=1e-3, rtol=0)
    assert lse[:2].isfinite().all()
    assert (lse[2] == -math.inf).all()


@each_target
@pytest.mark.parametrize("shape", [{"batch": 0}, {"sq": 0}, {"sk": 0}, {"sq": 0, "sk": 0}], ids=str)
def test_empty_tensors(target, shape):
    draw = Draw(0, target.device)
    assert_accurate(target, draw.qkv(target.dtypes[0], **shape) | draw.relative(2) | {"return_lse": True})


@each_target
def test_requests_with_other_tables_share_a_launch(target):
    draw = Draw(0, target.device)
    requests = [
        draw.qkv(target.dtypes[0], heads=heads, sq=20 * heads, sk=90 // heads) | draw.relative(heads)
        for heads in (1, 2, 3)
    ]
    assert assert_batch_invariant(target, requests, draw) == 3


@each_triton_target
def test_new_lengths_seldom_upload_new_buckets(target):
    draw = Draw(0, target.device)
    bias = {"bias": T5 | {"max_distance": 10**6}, "bias_values": draw.normal(32, 1)}
    before = operands._device_buckets.cache_info()
    for sk in range(3, 200, 20):
        assert_accurate(target, draw.qkv(target.dtypes[0], heads=1, sq=1, sk=sk) | bias)
    after = operands._device_buckets.cache_info()
    assert after.misses - before.misses <= 1
    assert after.hits - before.hits >= 9


@pytest.mark.parametrize("target", [param(t) for t in (PORTABLE, HOPPER) if t.compiled])
def test_a_cuda_graph_reads_the_current_table_and_outlives_the_cache(target):
    draw = Draw(0, target.device)
    request = draw.qkv(target.dtypes[0], sq=300, sk=400)
    request |= {"bias": T5, "bias_values": draw.normal(32, 2, dtype=torch.bfloat16)}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    operands._device_buckets.cache_clear()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        target.attention(**request)
    with torch.cuda.graph(graph, stream=stream):
        out = target.attention(**request)

    operands._device_buckets.cache_clear()
    with torch.cuda.stream(stream):  # these would take the buckets' memory, were it free
        zeros = [torch.zeros(1200, dtype=torch.int64, device=target.device) for _ in range(500)]
    torch.cuda.synchronize()
    request["bias_values"].copy_(draw.normal(32, 2))
    graph.replay()
    assert torch.equal(out, target.attention(**request))
    del zeros
