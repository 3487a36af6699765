"""Sparse masks, `token_positions` and `v_from_k` by every way into the server, and what they cost there."""

import json

import pytest
import torch

from attnd import InvalidRequest
from attnd_kernels import reference
from tests.service import client_kit, triton_client
from tests.service.caches import Step, encode
from tests.service.commands import attnd, write
from tests.service.harness import assert_error, assert_near, random_qkv, tensors_of

client, connect = client_kit.client, client_kit.connect

QKV = random_qkv(6, 10, batch=2, dim=16)
MASKS = {
    "key_ranges": torch.tensor([[[[0, 3], [5, 99]]], [[[2, 9], [0, 0]]]]),
    "block_mask": torch.tensor([[True, False, True], [True, True, True]]),
    "key_indices": torch.arange(60).view(1, 1, 6, 10) * 7 % 13 - 1,
    "token_positions": torch.tensor([[4, 5, 5, 6, 6, 7], [4, 4, 5, 5, 5, 6]]),
}
OPTIONS = {"block_size": [3, 4], "mask": "b:5,0", "bias": "alibi", "v_from_k": 8, "scale": 0.2}
TENSORS = {"q": QKV["q"], "k": QKV["k"]} | MASKS
WANTED = reference.attention(**TENSORS, **OPTIONS)


def test_each_of_the_masks_matters():
    for name in MASKS:
        without = reference.attention(**TENSORS | {name: None}, **OPTIONS)
        assert (without - WANTED).abs().max() > 0.1, name


def test_nested_lists(server):
    answer = server.post({name: tensor.tolist() for name, tensor in TENSORS.items()} | OPTIONS)
    assert_near(torch.tensor(answer.json()["out"]), WANTED)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_safetensors(server, dtype):
    masks = {name: tensor.to(dtype) for name, tensor in MASKS.items()}
    assert_near(tensors_of(server.post(encode(**TENSORS | masks, **OPTIONS)))["out"], WANTED)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_the_largest_unsigned_stop_reaches_past_the_keys(client, dtype):
    ranges = torch.tensor([[[4, torch.iinfo(dtype).max]]], dtype=dtype)
    wanted = reference.attention(QKV["q"], QKV["k"][:, :, 4:], QKV["v"][:, :, 4:])
    assert_near(client.attention(**QKV, key_ranges=ranges), wanted)


def test_the_clients_take_tensors_lists_and_residents(client):
    residents = {name: client.upload(tensor) for name, tensor in MASKS.items()}
    for masks in MASKS, {name: tensor.tolist() for name, tensor in MASKS.items()}, residents:
        assert_near(client.attention(**TENSORS | masks, **OPTIONS), WANTED)
    for resident in residents.values():
        client.drop(resident)


def test_nested_lists_are_uploaded_as_integers_and_may_come_beside_their_refs(server):
    lists = {name: tensor.tolist() for name, tensor in TENSORS.items()}
    masks = {name: lists.pop(name) for name in MASKS}
    refs = server.http.post("/v1/tensors", json=masks).json()["refs"]
    for beside in {}, masks:
        assert_near(
            torch.tensor(server.post(lists | beside | OPTIONS | {"refs": refs}).json()["out"]), WANTED
        )
    for ref in refs.values():
        server.http.delete(f"/v1/tensors/{ref}").raise_for_status()


@pytest.mark.parametrize("as_json", [(), tuple(MASKS)], ids=["binary", "json"])
def test_the_open_inference_protocol(server, as_json):
    parameters = OPTIONS | {"block_size": json.dumps(OPTIONS["block_size"])}
    with triton_client.connect(server) as triton:
        inputs = triton_client.inputs_of(TENSORS, as_json)
        result = triton.infer(triton_client.MODEL, inputs, parameters=parameters)
    assert_near(triton_client.as_tensor(result.as_numpy("out")), WANTED)


def test_run_and_check(server, tmp_path):
    flags = "--block-size", "3,4", "--v-from-k", "8"
    path = write(tmp_path / "in", TENSORS | OPTIONS | {"block_size": 1, "v_from_k": 1})
    for where in (), ("--url", str(server.http.base_url)):
        assert attnd("run", path, "-o", tmp_path / "out.safetensors", *flags, *where).status == 0
        assert attnd("check", tmp_path / "out.safetensors").status == 0


@pytest.mark.parametrize(("layout", "dtype"), [("thd", "float16"), ("bhsd", "float64")])
@pytest.mark.parametrize("name", MASKS)
def test_over_caches(pool, name, layout, dtype):
    caches = [pool.create(tokens, dtype=dtype) for tokens in (300, 7)]
    options = {
        "key_ranges": {"key_ranges": torch.tensor([[[2, 5], [140, 302]]])},
        "block_mask": {"block_mask": torch.tensor([[1, 0, 1], [0, 1, 1]]), "block_size": [2, 128]},
        "key_indices": {"key_indices": torch.tensor([[0, 8, 301], [299, 299, -1], [302, 303, 6]])},
        "token_positions": {"token_positions": torch.tensor([[300, 301, 301], [7, 7, 0]]), "mask": "b:1,0"},
    }[name]
    tree = {"mask_values": torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool(), "mask_span": "new"}
    Step(caches, [3, 2], layout=layout, **options | tree).run()


def test_a_refused_step_appends_nothing(pool):
    cache = pool.create(5)
    for options, fragment in [
        ({"token_positions": torch.tensor([5, -1])}, "token_positions holds"),
        ({"token_positions": torch.arange(8)}, "2 to 7"),
        ({"block_mask": torch.ones(1, 1, dtype=torch.bool), "block_size": 4}, "[1, 2]"),
    ]:
        assert_error(Step([cache], [2], **options).send(), 422, "invalid_request", fragment)
    assert cache.try_get().json()["lengths"][0] == 5


def test_a_repeated_step_still_checks_its_block_mask(pool):
    cache = pool.create(5)
    step = Step([cache], block_mask=torch.ones(1, 1, dtype=torch.bool), block_size=8)
    step.run()
    body = step.body()[:-1] + b"\x02"  # the narrowest tensor comes last
    assert_error(pool.server.post(body), 422, "invalid_request", "block_mask")


def test_empty_lists_show_no_key(client):
    assert not client.attention(**QKV, key_indices=[[]] * 6).any()


def test_only_the_cache_knows_whether_v_and_scale_must_come(client):
    q, k, v = (tensor[:1] for tensor in QKV.values())
    sizes = {"kv_heads": 2, "head_dim": 16, "dtype": "float32"}
    with client.create_cache(**sizes) as plain, client.create_cache(**sizes, v_from_k=8) as latent:
        for cache, tensors, options, words in [
            (plain, (q, k), {}, "v is missing"),
            (plain, (q,), {"v_from_k": 16}, "a v of its own"),
            (latent, (q, k), {}, "scale is missing"),
            (latent, (q,), {}, "scale is missing"),
            (latent, (q, k, v[..., :8]), {"scale": 1}, "drop v"),
            (latent, (q, k), {"scale": 1, "v_from_k": 4}, "has v_from_k 8"),
        ]:
            with pytest.raises(InvalidRequest, match=words):
                cache.attention(*tensors, **options)
        latent.append(k)
        assert_near(latent.attention(q, scale=1, v_from_k=8), reference.attention(q, k, k[..., :8], scale=1))


def test_flops_count_the_pairs_shown(server):
    before = server.metric("attnd_flops_total")
    tensors_of(server.post(encode(**QKV, key_ranges=torch.tensor([[[1, 3], [2, 4]]]))))
    assert server.metric("attnd_flops_total") - before == 2 * 2 * 6 * 3 * 2 * (16 + 16)


def test_max_flops_counts_the_tiles_visited(cramped):
    """The same number of pairs is shown either way, and dense attention would be past the limit."""
    tensors, rows = random_qkv(4096, heads=1, dim=8), torch.arange(4096)[:, None, None]
    assert_error(cramped.post(encode(**tensors)), 413, "too_large", "--max-flops")
    near, scattered = (first + torch.tensor([0, 1]) for first in (rows, rows * 128 % 4096))
    assert_near(tensors_of(cramped.post(encode(**tensors, key_ranges=near)))["out"], tensors["v"].double())
    assert_error(cramped.post(encode(**tensors, key_ranges=scattered)), 413, "too_large", "--max-flops")
    listed = tensors_of(cramped.post(encode(**tensors, key_indices=scattered[:, 0, :1])))["out"]
    assert_near(listed, tensors["v"][:, :, scattered[:, 0, 0]].double())


def test_large_lists_of_int64_sent_or_resident(client):
    tensors = random_qkv(512, heads=1, dim=8)
    lists = torch.full((512, 2048), 2**40)
    lists[:, -1] = torch.arange(512).flip(0)
    resident = client.upload(lists)
    for given in lists, resident:
        assert_near(client.attention(**tensors, key_indices=given), tensors["v"].flip(2).double())
    client.drop(resident)


def test_a_long_job_under_a_block_mask(server):
    """A byte for each pair would take 1 GiB."""
    tensors = random_qkv(2**15, heads=1, dim=8)
    blocks = torch.eye(2**8, dtype=torch.bool)
    out = tensors_of(server.post(encode(**tensors, block_mask=blocks, block_size=128)))["out"]
    each_alone = {name: tensor.view(2**8, 1, 128, 8) for name, tensor in tensors.items()}
    assert_near(out, reference.attention(**each_alone).view(out.shape))
