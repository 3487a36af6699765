"""Hopper's kernel for heads wider than 256. `test_stored_forms.py` and `test_decode.py` have more cases."""

import math

import pytest
import torch

from attnd_kernels.eager import dispatcher_for
from attnd_kernels.pages import Gap
from tests.kernels import jobs
from tests.kernels.draws import Draw
from tests.kernels.paging import OverPages, paged_job
from tests.kernels.targets import BF16, F16, WIDE, assert_accurate, param

pytestmark = pytest.mark.parametrize("target", [param(WIDE)])


def latent(draw, lengths, rows=1, heads=128, dtype=BF16):
    tensors = draw.qkv(dtype, batch=len(lengths), heads=heads, kv_heads=1, sq=rows, sk=max(lengths), dim=576)
    options = {"v_from_k": 512, "scale": 0.07, "mask": "b", "kv_lens": lengths, "return_lse": True}
    return {"q": tensors["q"], "k": tensors["k"], **options}


@pytest.mark.parametrize("seed", range(24))
def test_any_request(target, seed):
    draw = Draw(seed, target.device)
    dims = draw.choice([(512, 512), (512, 512), (300, 257), (64, 400), (504, 8)])
    request = draw.request(target, BF16, dims)
    assert_accurate(OverPages(target) if seed % 2 or "mask_values" in request else target, request)


@pytest.mark.parametrize(
    "names", [["key_indices"], ["token_positions"], ["key_indices", "token_positions"]], ids="+".join
)
@pytest.mark.parametrize("seed", range(4))
def test_listed_keys_and_positions(target, names, seed):
    draw = Draw(seed, target.device)
    request = draw.sparse_request(target, names, dtype=BF16, dims=(512, 512), longest=150)
    assert_accurate(OverPages(target) if seed % 2 or "key_indices" not in names else target, request)


def test_a_draft_tree_over_latents(target):
    draw, lengths = Draw(0, target.device), [5000, 131, 6]
    visible = torch.ones(3, 1, 6, 5000, dtype=torch.bool, device=target.device)
    for index, length in enumerate(lengths):
        visible[index, ..., length - 6 : length] = draw.normal(6, 6) > 0
    request = latent(draw, lengths, rows=6, heads=16) | {
        "mask_values": visible,
        "sink_logits": draw.normal(16),
    }
    assert_accurate(OverPages(target, [length - 6 for length in lengths]), request)


def test_a_window_with_freed_pages(target):
    request = latent(Draw(1, target.device), [520, 100, 390], rows=2) | {"mask": "b:3,0,4", "bias": "alibi"}
    assert_accurate(OverPages(target, gaps=[Gap(1, 3), Gap(), Gap(1, 2)]), request)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("rise", [-30, 3, 30, 3000])
def test_logits_that_rise_or_fall(target, dtype, rise):
    """The row maximum is stale until a score passes it by some slack."""
    request = latent(Draw(2, target.device), [1000], dtype=dtype)
    request["q"][..., -1] = 10
    request["k"][..., -1] = torch.linspace(0, rise, 1000)
    assert_accurate(target, request, strict=True)


def test_a_non_finite_key_spoils_only_its_own_sequence(target):
    request = latent(Draw(3, target.device), [200, 200])
    request["k"][0, 0, 70, 575] = math.nan
    out, lse = target.attention(**request)
    assert out[0].isnan().all() and lse[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("is_latent", [False, True], ids=["prefill", "latent steps"])
def test_the_same_bits_in_every_launch_in_a_batch_and_in_slices(target, is_latent):
    """With more work tiles than SMs, a missing barrier would show."""
    draw = Draw(4, target.device)
    if is_latent:
        requests = [latent(draw, [2300, 700, 0] * 2, rows=40), latent(draw, [2100], rows=3, heads=40)]
    else:
        sizes = {"heads": 8, "kv_heads": 2, "dim": 512}
        requests = [draw.qkv(BF16, sq=sq, sk=1500, **sizes) | {"mask": "b"} for sq in (1500, 9)]
    wanted = assert_accurate(OverPages(target), requests[0])["out"]
    together, sliced = [paged_job(target, request) for request in requests], paged_job(target, requests[0])
    for _ in range(10):
        together[0].outputs["out"].zero_()
        jobs.run(together)
        assert torch.equal(together[0].outputs["out"], wanted)
    assert len(list(dispatcher_for(wanted.device).run_in_slices(sliced, 3))) >= 1
    assert torch.equal(sliced.outputs["out"], wanted)


def test_a_graph_replays_with_new_inputs(target):
    request = Draw(5, target.device).qkv(BF16, heads=4, kv_heads=1, sq=20, sk=5000, dim=512)
    target.attention(**request)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = target.attention(**request)
    request["k"].normal_()
    wanted = assert_accurate(target, request)["out"]
    graph.replay()
    assert torch.equal(out, wanted)
