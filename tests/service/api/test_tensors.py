"""Resident tensors."""

import base64

import pytest
import torch

from attnd_kernels import reference
from tests.service.caches import PAGE, Step, assert_intact, encode
from tests.service.harness import (
    EXAMPLE,
    EXAMPLE_OUT,
    assert_answer,
    assert_error,
    assert_near,
    pack,
    random_qkv,
    tensors_of,
)

ROWS = 75  # of a bias that takes 300 kB: the small pool holds three
QKV = random_qkv(ROWS, 1000, heads=1, dtype=torch.float16)


def upload_biases(pool, count):
    return [pool.upload(bias_values=pool.random(ROWS, 1000))["bias_values"] for _ in range(count)]


def use(pool, ref, **tensors):
    return pool.server.post(encode(**QKV, **tensors, refs={"bias_values": ref}))


def resident(pool, refs):
    """Which of them are. Asking is a use."""
    return [{200: True, 404: False}[use(pool, ref).status_code] for ref in refs]


def test_the_id_is_the_same_on_every_replica_and_in_every_encoding(pool, small_pool):
    tensor = torch.tensor([[1.0, 2.5], [-3.0, 0.0]])
    refs = pool.upload(bias_values=tensor)
    assert small_pool.upload(bias_values=tensor) == refs
    assert pool.upload(q=tensor)["q"] == refs["bias_values"]
    used, described = pool.used(), {"dtype": "float32", "shape": [2, 2]}
    for form in (
        tensor.tolist(),
        described | {"data": tensor.flatten().tolist()},
        described | {"data": base64.b64encode(tensor.numpy().tobytes()).decode()},
    ):
        assert pool.server.http.post("/v1/tensors", json={"bias_values": form}).json() == {"refs": refs}
    assert pool.used() == used


def test_the_id_covers_dtype_shape_and_bytes(pool):
    zeros = torch.zeros(2, 3, dtype=torch.float16)
    tensors = [zeros, zeros.bfloat16(), zeros.view(3, 2), zeros[None], -zeros, zeros[:0], zeros[:, :0]]
    assert len({pool.upload(bias_values=tensor)["bias_values"] for tensor in tensors}) == len(tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("bias", ["bias_values", "alibi_slopes"])
def test_any_tensor_may_come_by_ref(pool, dtype, bias):
    tensors = random_qkv(30, 200, dtype=dtype) | {
        bias: pool.random(2, 30, 200) if bias == "bias_values" else torch.tensor([0.1, 0.01]),
        "mask_values": pool.random(30, 200) > -1,
        "sink_logits": pool.random(2),
    }
    refs, sent = pool.upload(**tensors), pool.server.post(pack(tensors))
    assert_near(tensors_of(sent)["out"], reference.attention(**tensors))
    for names in [*([name] for name in tensors), ["k", "v"], list(tensors)]:
        rest = {name: tensor for name, tensor in tensors.items() if name not in names}
        response = pool.server.post(encode(**rest, refs={name: refs[name] for name in names}))
        assert torch.equal(tensors_of(response)["out"], tensors_of(sent)["out"]), names


def test_refs_in_json(pool):
    refs = pool.upload(**{name: torch.tensor(EXAMPLE[name]).float() for name in "kv"})
    assert_answer(pool.server.post({"q": EXAMPLE["q"], "mask": "causal", "refs": refs}), out=EXAMPLE_OUT)


def test_a_step_may_take_its_tensors_by_ref(pool):
    cache = pool.create(127)
    step = Step([cache], [3], bias_values=pool.random(3, 130))
    tensors = {name: value for name, value in step.fields().items() if torch.is_tensor(value)}
    by_ref = dict.fromkeys(tensors) | {"refs": pool.upload(**tensors), "positions": [127]}
    step.run(**by_ref)
    step.check(step.send(**by_ref))
    step.check(step.send(positions=[127]))
    assert_intact(cache)


def test_a_missing_tensor_is_sent_beside_its_ref_and_kept(pool, small_pool):
    bias = pool.random(ROWS, 1000)
    refs = pool.upload(bias_values=bias)
    small_pool.adopt(refs)
    ref, wanted = refs["bias_values"], reference.attention(**QKV, bias_values=bias)
    assert_error(use(small_pool, ref), 404, "ref_not_found", ids=[ref])
    for response in (use(small_pool, ref, bias_values=bias), use(small_pool, ref)):
        assert_near(tensors_of(response)["out"], wanted)
    assert bias.nbytes <= small_pool.used() < 1.1 * bias.nbytes


def test_a_tensor_too_large_to_keep_still_serves_its_request(pool, small_pool):
    tensors = random_qkv(300, 1000, heads=1, dtype=torch.float16) | {"bias_values": pool.random(300, 1000)}
    refs, kept = pool.upload(bias_values=tensors["bias_values"]), upload_biases(small_pool, 1)
    response = small_pool.server.post(encode(**tensors, refs=refs))
    assert_near(tensors_of(response)["out"], reference.attention(**tensors))
    response = small_pool.server.http.post("/v1/tensors", content=pack({"q": tensors["bias_values"]}))
    assert_error(response, 507, "cache_full")
    response = small_pool.server.post(encode(**tensors | {"bias_values": None}, refs=refs))
    assert_error(response, 404, "ref_not_found")
    assert resident(small_pool, kept) == [True]


def test_a_tensor_beside_the_ref_of_another_is_refused(pool, small_pool):
    bias = pool.random(ROWS, 1000)
    ref = pool.upload(bias_values=bias)["bias_values"]
    for each in (pool, small_pool):
        assert_error(use(each, ref, bias_values=bias + 1), 422, "invalid_request", "bias_values")
    assert small_pool.used() == 0
    assert_near(tensors_of(use(pool, ref))["out"], reference.attention(**QKV, bias_values=bias))


def test_a_ref_is_checked_as_its_tensor_would_be(pool):
    ref = pool.upload(bias_values=torch.zeros(ROWS, 999))["bias_values"]
    assert_error(use(pool, ref), 422, "invalid_request", "bias_values")
    for refs in ({"bias_value": ref}, {"bias_values": 7}, [ref]):
        assert_error(pool.server.post(EXAMPLE | {"refs": refs}), 422, "invalid_request")


def test_delete(pool):
    refs = pool.upload(**QKV)
    http = pool.server.http
    for name in "kv":
        assert http.delete(f"/v1/tensors/{refs[name]}").status_code == 204
    assert QKV["q"].nbytes <= pool.used() < QKV["k"].nbytes
    response = pool.server.post(encode(refs=refs))
    assert_error(response, 404, "ref_not_found")
    assert sorted(response.json()["ids"]) == sorted([refs["k"], refs["v"]])
    assert_error(http.delete(f"/v1/tensors/{refs['k']}"), 404, "ref_not_found", ids=[refs["k"]])


def test_a_missing_ref_appends_nothing(pool):
    cache, refs = pool.create(3), pool.upload(sink_logits=torch.zeros(4))
    pool.server.http.delete(f"/v1/tensors/{refs['sink_logits']}")
    assert_error(Step([cache], [1]).send(refs=refs), 404, "ref_not_found", ids=list(refs.values()))
    assert_intact(cache)


def test_the_least_recently_used_goes_first(small_pool):
    refs = upload_biases(small_pool, 3)
    assert use(small_pool, refs[0]).status_code == 200
    refs += upload_biases(small_pool, 1)
    assert resident(small_pool, refs) == [True, False, True, True]
    refs += upload_biases(small_pool, 1)
    assert resident(small_pool, refs) == [False, False, True, True, True]


def test_tensors_make_way_for_an_append_that_then_fits(small_pool):
    cache, refs = small_pool.create(), upload_biases(small_pool, 3)
    last = use(small_pool, refs[2])
    assert_error(Step([cache], [17 * PAGE], [0]).send(), 507, "cache_full")
    assert resident(small_pool, refs) == [True] * 3
    cache.append(5 * PAGE)
    assert resident(small_pool, refs) == [False, True, True]
    assert use(small_pool, refs[2]).content == last.content  # wherever it lies now
    cache.append(10 * PAGE)
    assert resident(small_pool, refs) == [False] * 3
    assert_intact(cache)


def test_no_cache_makes_way_for_a_tensor(small_pool):
    cache = small_pool.create(10 * PAGE)
    kept = upload_biases(small_pool, 1)
    both = {name: small_pool.random(ROWS, 1000) for name in "kv"}  # either would fit
    assert_error(small_pool.server.http.post("/v1/tensors", content=pack(both)), 507, "cache_full")
    assert resident(small_pool, kept) == [True]
    assert_intact(cache)


def test_a_step_does_not_evict_its_own_tensor(small_pool):
    cache = small_pool.create(PAGE)
    step = Step(
        [cache], [12 * PAGE], [20], bias_values=small_pool.random(4, 20, 13 * PAGE)
    )  # each alone fits
    refs = small_pool.upload(bias_values=step.options["bias_values"])
    assert_error(step.send(bias_values=None, refs=refs), 507, "cache_full")
    assert_intact(cache)
    step.run()


def test_a_waiting_request_gets_its_tensor_before_a_later_delete(pool):
    bias = pool.random(ROWS, 1000)
    ref, server = pool.upload(bias_values=bias)["bias_values"], pool.server
    with server.paused():
        using, deleting, replacing = server.line_up(
            lambda: use(pool, ref),
            lambda: server.http.delete(f"/v1/tensors/{ref}"),
            lambda: pool.upload(bias_values=-bias),
        )
    assert_near(tensors_of(using.result())["out"], reference.attention(**QKV, bias_values=bias))
    assert deleting.result().status_code == 204
    assert resident(pool, [ref, *replacing.result().values()]) == [False, True]
