"""Attention over fp8 pages and over latent ones, on every back end."""

import math

import pytest
import torch

from attnd_kernels.dispatch import Dispatcher, gpu_backends
from attnd_kernels.pages import Gap
from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.kv_layout import FP8, KVLayout
from tests.kernels import jobs
from tests.kernels.draws import MIXES, Draw
from tests.kernels.paging import DECODE, OverPages, assert_accurate_in_fp8, paged_job
from tests.kernels.targets import BF16, CPU, F32, F64, HOPPER, PORTABLE, TARGETS, WIDE, assert_accurate, param

PAGED = *TARGETS, DECODE
each_paged_target = pytest.mark.parametrize("target", [param(t) for t in PAGED])


def half(target):
    return next(dtype for dtype in reversed(target.dtypes) if dtype != F64)


def assert_accurate_over_pages(target, request, storage):
    if storage:
        assert_accurate_in_fp8(target, request)
    else:
        assert_accurate(OverPages(target), request)


def latent(target, dtype, dim, v_from_k, heads=4, rows=1, lengths=(150, 9)):
    tensors = Draw(dim, target.device).qkv(
        dtype, batch=len(lengths), heads=heads, kv_heads=1, sq=rows, sk=max(lengths), dim=dim
    )
    del tensors["v"]
    return tensors | {
        "v_from_k": v_from_k,
        "scale": 0.07,
        "mask": "b",
        "kv_lens": lengths,
        "return_lse": True,
    }


@pytest.mark.parametrize(
    ("target", "seed"),
    [param(t, seed, label=str(seed)) for t in PAGED for seed in range(6 if t.interpreted else 16)],
)
@pytest.mark.sampled(2)
def test_any_request_in_fp8(target, seed):
    draw = Draw(seed + 200, target.device)
    dtype = draw.choice([dtype for dtype in target.dtypes if dtype != F64])
    assert_accurate_in_fp8(target, draw.request(target, dtype, longest=150 if target.interpreted else None))


@pytest.mark.parametrize(
    ("target", "names"), [param(t, names, label="+".join(names)) for t in (CPU, DECODE) for names in MIXES]
)
@pytest.mark.sampled(2)
def test_sparse_masks_in_fp8(target, names):
    draw = Draw(MIXES.index(names), target.device)
    request = draw.qkv(half(target), batch=2, heads=4, kv_heads=2, sq=2, sk=300, dim=128) | {"mask": "b"}
    assert_accurate_in_fp8(target, request | draw.sparse(jobs.checked(request)[0], names))


@each_paged_target
@pytest.mark.parametrize("size", [-1, 1], ids=["tiny", "huge"])
def test_fp8_values_of_any_size(target, size):
    """Neither a tiny scale, nor the huge one of a hidden key, may cost a weight its bits."""
    dtype = BF16 if BF16 in target.dtypes else F32
    request = Draw(0, target.device).qkv(dtype, heads=4, kv_heads=1, sq=2, sk=200, dim=128)
    request["q"] *= 1e20**-size
    request["k"] *= 1e20**size
    request["v"] *= 1e12**size
    request["v"][:, :, -1] *= 1e10
    out = assert_accurate_in_fp8(target, request | {"mask": "b"})["out"]
    earlier = {name: x[:, :, :-1] for name, x in request.items()}
    alone = assert_accurate_in_fp8(target, earlier | {"mask": "b"})["out"]
    torch.testing.assert_close(out[:, :, :1], alone, rtol=0.02, atol=1e12**size / 300)


@each_paged_target
def test_a_non_finite_fp8_key_spoils_only_its_own_sequence(target):
    request = Draw(0, target.device).qkv(half(target), batch=3, heads=4, kv_heads=1, sq=1, sk=70, dim=128)
    request["k"][0, 0, 5, 3] = request["v"][1, 0, 69, 0] = math.inf
    jobs.run([job := paged_job(target, request | {"return_lse": True}, storage=FP8)])
    assert job.outputs["out"][:2].isnan().all() and job.outputs["out"][2].isfinite().all()
    assert job.outputs["lse"][0].isnan().all()


@pytest.mark.parametrize("target", [param(PORTABLE), param(HOPPER)])
def test_only_the_pages_that_are_seen_are_widened(target):
    request = Draw(0, target.device).qkv(half(target), heads=1, sq=3, sk=1290, dim=64) | {"mask": "b:130,0,4"}
    assert_accurate_in_fp8(target, request)
    (widening,) = (job := paged_job(target, request, storage=FP8)).widen.args
    assert sorted(widening.units.tolist()) == sorted(job.paged.tables[0][[0, 9, 10]])


@each_paged_target
@pytest.mark.parametrize("hidden_by", ["mask", "key_ranges"])
def test_an_fp8_window_with_freed_pages(target, hidden_by):
    target.skip_unless_it_takes([hidden_by])
    draw, lengths = Draw(5, target.device), [520, 100, 390]
    request = draw.qkv(half(target), batch=3, heads=2, kv_heads=1, sq=2, sk=520, dim=128) | {
        "kv_lens": lengths
    }
    if hidden_by == "mask":
        request["mask"] = "b:3,0,4"
    else:
        request["key_ranges"] = torch.tensor([[[[[0, 4], [length - 5, length]]]] for length in lengths])
    assert_accurate_in_fp8(target, request, [Gap(1, 3), Gap(), Gap(1, 2)])


@each_paged_target
@pytest.mark.parametrize("storage", [None, FP8])
@pytest.mark.parametrize(("dim", "v_from_k"), [(576, 512), (192, 128), (64, 64), (21, 13), (200, 8)])
@pytest.mark.sampled(2)
def test_a_latent_cache(target, storage, dim, v_from_k):
    target.skip_unless_it_takes(head_dim=dim)
    request = latent(target, half(target), dim, v_from_k, rows=2)
    assert_accurate_over_pages(target, request, storage)


@pytest.mark.parametrize("target", [param(WIDE)])
@pytest.mark.parametrize("storage", [None, FP8])
@pytest.mark.parametrize(("dim", "v_from_k"), [(512, 512), (400, 336), (570, 510), (576, 8)])
def test_wide_latents_of_other_sizes(target, storage, dim, v_from_k):
    request = latent(target, BF16, dim, v_from_k, rows=20)
    assert_accurate_over_pages(target, request, storage)


@pytest.mark.parametrize("target", [param(DECODE), param(WIDE)])
@pytest.mark.parametrize("storage", [None, FP8])
@pytest.mark.parametrize(
    ("heads", "rows", "names"), [(16, 1, ()), (128, 1, ()), (40, 3, ()), (72, 2, ["key_indices"])]
)
@pytest.mark.sampled(2)
def test_deepseek_s_shapes(target, storage, heads, rows, names):
    request = latent(
        target, half(target), 576, 512, heads, rows, (70, 3) if target.interpreted else (2300, 70)
    )
    if names:
        keys = request["k"].shape[2]
        request["key_indices"] = Draw(0, target.device).integers(-9, keys + 9, 2, 1, rows, keys - 9)
    assert_accurate_over_pages(target, request, storage)


@pytest.mark.parametrize("target", [param(t) for t in (CPU, PORTABLE, DECODE)])
@pytest.mark.parametrize("storage", [None, FP8])
@pytest.mark.sampled(2)
def test_the_widest_keys_in_float32(target, storage):
    request = latent(target, F32, 570, 510, lengths=(40, 3))
    assert_accurate_over_pages(target, request, storage)


def on_an_h100(request, layout=None):
    """The back end that would take the request."""
    cpu = torch.device("cpu")
    problem, inputs = jobs.checked(request)
    if layout:
        inputs = {name: x for name, x in inputs.items() if name not in ("k", "v")}
    return Dispatcher(cpu, gpu_backends(cpu, 90, True)).backend_for(problem, inputs, bool(layout), layout)


def shaped(*shape, dtype=torch.float16):
    return torch.empty((), dtype=dtype).expand(shape)


@pytest.mark.parametrize(
    ("rows", "keys", "dim", "storage", "backend"),
    [
        (64, 100, 64, None, "decode"),
        (65, 100, 64, None, "hopper"),
        (256, 100, 64, FP8, "decode"),
        (257, 100, 64, FP8, "hopper"),
        (257, 9_000_000, 64, FP8, "decode"),
        (1, 100, 512, None, "wide"),
        (8, 100, 576, FP8, "decode"),
        (9, 100, 512, FP8, "decode"),
        (257, 100, 512, FP8, "wide"),
        (9, 100, 576, FP8, "wide"),
    ],
)
def test_which_back_end_takes_a_cache(rows, keys, dim, storage, backend):
    k, v_from_k = shaped(1, 1, keys, dim), 512 if dim == 576 else None
    request = {"q": shaped(1, 2, rows, dim), "k": k, "scale": 1} | (
        {"v_from_k": 512} if v_from_k else {"v": k}
    )
    layout = KVLayout.of(CacheShape(1, dim, v_from_k or dim, "float16", v_from_k, storage))
    assert on_an_h100(request, layout) == backend


@pytest.mark.parametrize(
    ("batch", "rows", "limit"), [(65537, 1, "65536 sequences"), (2, 2**24 + 1, "33554432 lists")]
)
def test_a_gpu_refuses_more_lists_than_its_host_can_plan(batch, rows, limit):
    request = {name: shaped(batch, 1, rows, 8) for name in "qkv"}
    request["key_indices"] = shaped(batch, 1, rows, 1, dtype=torch.int32)
    with pytest.raises(InvalidRequest, match=f"decode takes (key_indices for )?at most {limit}"):
        on_an_h100(request)
