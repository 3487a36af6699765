"""POST /v1/merge."""

import math
from itertools import pairwise

import pytest
import torch

from attnd_kernels import reference
from tests.service.caches import DTYPES, LSE_TOLERANCE, Step, encode
from tests.service.harness import assert_answer, assert_error, assert_near, pack, random_qkv, tensors_of

KEYS = 300


def merge(server, body, **keywords):
    return server.http.post(
        "/v1/merge", **{"json" if isinstance(body, dict) else "content": body}, **keywords
    )


def merged(server, parts):
    stacked = {name: torch.stack([part[name] for part in parts]) for name in ("out", "lse")}
    return tensors_of(merge(server, pack(stacked)))


def assert_whole(answer, dtype, out, lse):
    assert answer.keys() == {"out", "lse"}
    assert (answer["out"].dtype, answer["lse"].dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    assert_near(answer["out"], out)
    tolerance = LSE_TOLERANCE[dtype]
    torch.testing.assert_close(answer["lse"].double(), lse, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cuts", [(100, 101), (0, 170), (KEYS, KEYS)], ids=str)
@pytest.mark.parametrize("sinks", [False, True])
def test_keys_split_in_three_give_the_unsplit_answer(server, dtype, cuts, sinks):
    dtype = getattr(torch, dtype)
    q, k, v = random_qkv(40, KEYS, heads=3, dtype=dtype, batch=2).values()
    v = v[..., :37]
    # Row 0 sees nothing, and the next ones see nothing of the later parts.
    visible = torch.arange(KEYS) < 8 * torch.arange(40)[:, None]
    sink = {"sink_logits": torch.tensor([-1.0, 2.0, 5.0])} if sinks else {}
    parts = []
    for start, end in pairwise([0, *cuts, KEYS]):
        keys = {"k": k[:, :, start:end], "v": v[:, :, start:end], "mask_values": visible[:, start:end]}
        part = server.attend({"q": q} | keys | (sink if len(parts) == 1 else {}), return_lse=True)
        part["out"][part["lse"] == -math.inf] = math.nan
        parts.append(part)
    wanted = reference.attention(q, k, v, mask_values=visible, return_lse=True, **sink)
    assert_whole(merged(server, parts), dtype, *wanted)


def test_a_sequence_spread_over_the_caches_of_two_replicas(pool, small_pool):
    caches = [pool.create(200), small_pool.create(130), pool.create()]
    (q,) = Step(caches[:1], rows=[2]).q
    bodies = [encode(q=q, layout="shd", caches=[cache.id], return_lse=True) for cache in caches]
    parts = [tensors_of(cache.pool.server.post(body)) for cache, body in zip(caches, bodies, strict=True)]
    k, v = torch.cat([cache.k[0] for cache in caches]), torch.cat([cache.v[0] for cache in caches])
    wanted = reference.attention(q, k, v, layout="shd", return_lse=True)
    assert_whole(merged(pool.server, parts), q.dtype, *wanted)


def test_json(server):
    request = {
        "out": [[[1, 2], [5, 6], ["NaN", 1]], [[3, 4], ["inf", "NaN"], [2, 2]]],
        "lse": [[0, 7, "-inf"], [math.log(3), "-Infinity", "-inf"]],
    }
    wanted = {"out": [[2.5, 3.5], [5, 6], [0, 0]], "lse": [math.log(4), 7, -math.inf]}
    assert_answer(merge(server, request), **wanted)
    answer = tensors_of(merge(server, request, headers={"accept": "application/x-safetensors"}))
    torch.testing.assert_close(answer, {name: torch.tensor(values) for name, values in wanted.items()})


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_lse_far_from_zero(server, offset):
    request = {"out": [[[1]], [[2]], [[9]]], "lse": [[offset], [offset], [offset - 500]]}
    assert_answer(merge(server, request), out=[[1.5]], lse=[offset + math.log(2)])


@pytest.mark.parametrize(("lse", "out", "total"), [(0, 1.5, math.log(2)), ("-inf", 0, -math.inf)])
def test_one_row_has_a_bare_number_for_lse(server, lse, out, total):
    assert_answer(merge(server, {"out": [[1], [2]], "lse": [lse, lse]}), out=[out], lse=total)


def test_the_weights_are_as_precise_as_lse(server):
    out = torch.tensor([[1000.0], [-1000.0]])
    for dtype, lse in [
        (torch.bfloat16, torch.tensor([300.0, 300.01])),
        (torch.float32, torch.tensor([1e9, 1e9 + 0.01], dtype=torch.float64)),
    ]:
        answer = tensors_of(merge(server, pack({"out": out.to(dtype), "lse": lse})))
        assert (answer["out"].dtype, answer["lse"].dtype) == (dtype, lse.dtype)
        assert_near(answer["out"], lse.double().softmax(0) @ out.double())


@pytest.mark.parametrize("shape", [(1, 5, 3), (0, 5, 3), (2, 0, 3), (200, 1), (2, 2, 1, 3, 2, 512)], ids=str)
def test_any_count_of_parts_and_rows(server, shape):
    generator = torch.Generator().manual_seed(0)
    out, lse = torch.randn(shape, generator=generator), torch.randn(shape[:-1], generator=generator)
    answer = tensors_of(merge(server, pack({"out": out, "lse": lse})))
    weights = lse.double().softmax(0)[..., None]
    assert_whole(answer, torch.float32, (weights * out).sum(0), lse.double().logsumexp(0))


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        ({"out": torch.zeros(2, 3, 4)}, "lse"),
        ({"lse": torch.zeros(2, 3)}, "out"),
        ({"out": torch.zeros(2, 3, 4), "lse": torch.zeros(3, 2)}, "lse"),
        ({"out": torch.zeros(2, 3, 4), "lse": torch.zeros(2, 3, 1)}, "lse"),
        ({"out": torch.zeros(2, 3, 4), "lse": torch.zeros(2, 1)}, "lse"),
        ({"out": torch.zeros(4), "lse": torch.zeros(())}, "out"),
        ({"out": torch.zeros(2, 4).int(), "lse": torch.zeros(2)}, "out"),
        ({"out": torch.zeros(2, 4), "lse": torch.zeros(2).bool()}, "lse"),
        ({"out": torch.zeros(2, 4), "lse": torch.zeros(2), "probs": torch.zeros(2)}, "probs"),
    ],
)
def test_bad_parts(server, tensors, name):
    assert_error(merge(server, pack(tensors)), 422, "invalid_request", name)
