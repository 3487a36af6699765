"""Attention over pages on every back end, the decode kernel among them, and long jobs in slices."""

import math

import pytest
import torch

from attnd_kernels import attention
from attnd_kernels.backends.cpu import backend as cpu_backend
from attnd_kernels.backends.decode import tuning
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.eager import dispatcher_for
from attnd_kernels.pages import PAGE_TOKENS, Gap
from attnd_kernels.spec.errors import InvalidRequest
from tests.kernels import jobs, paging
from tests.kernels.draws import MASKS, Draw
from tests.kernels.paging import DECODE, OverPages, paged_job
from tests.kernels.targets import PORTABLE, TARGETS, assert_accurate, each_target, each_target_and_seed, param

each_paged_target = pytest.mark.parametrize("target", [param(t) for t in (*TARGETS, DECODE)])
on_decode = pytest.mark.parametrize("target", [param(DECODE)])
HALF = DECODE.dtypes[-1]


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    """So that a few hundred keys are split."""
    usual = tuning.configure
    if DECODE.interpreted:
        monkeypatch.setattr(tuning, "configure", lambda *request: usual(*request)._replace(split_keys=256))


def long(keys):
    return keys if DECODE.interpreted else 20 * keys


def step(draw, lengths, rows=1, heads=4, kv_heads=2, dim=64, dtype=HALF):
    tensors = draw.qkv(
        dtype, batch=len(lengths), heads=heads, kv_heads=kv_heads, sq=rows, sk=max(lengths), dim=dim
    )
    return tensors | {"kv_lens": lengths, "return_lse": True}


@each_target_and_seed(40, interpreted=6)
def test_any_request(target, seed):
    request = Draw(seed, target.device).request(target, longest=150 if target.interpreted else None)
    assert_accurate(OverPages(target), request)


@on_decode
@pytest.mark.parametrize("seed", range(16 if DECODE.interpreted else 120))
def test_any_step(target, seed):
    draw = Draw(seed, target.device)
    while True:
        variant = draw.variant(target)._replace(split_kv=not target.interpreted and seed % 2)
        request = draw.request(target, variant=variant)
        problem = jobs.checked(request)[0]
        if problem.rows * problem.heads <= tuning.MOST_ROWS * problem.kv_heads:
            break
    assert_accurate(OverPages(target), request)


@on_decode
@pytest.mark.parametrize("mask", MASKS)
def test_split_keys_under_each_mask(target, mask):
    draw = Draw(1, target.device)
    request = step(draw, [long(420), 0, 129], rows=3, heads=2, kv_heads=1) | {"mask": MASKS[mask]}
    request |= {"bias": "alibi", "sink_logits": draw.normal(2), "q_lens": [3, 1, 2]}
    assert_accurate(OverPages(target), request)
    if mask == "none":
        assert paged_job(target, request).records[0][0].splits > 1


@each_paged_target
@pytest.mark.parametrize("hidden_by", ["mask", "mask_values"])
def test_a_table_leaves_out_the_pages_that_a_window_has_freed(target, hidden_by):
    draw, lengths = Draw(5, target.device), [520, 100, 390]
    request = step(draw, lengths, rows=2, heads=2, kv_heads=1, dtype=target.dtypes[-1]) | {"bias": "alibi"}
    if hidden_by == "mask":
        request["mask"] = {"type": "window", "left": 3, "right": 0, "sink_tokens": 4, "align": "bottom_right"}
        gaps = [Gap(1, 3), Gap(), Gap(1, 2)]
    else:
        last = torch.arange(520) >= torch.tensor(lengths)[:, None] - 5
        request["mask_values"] = last[:, None, None].to(target.device)
        gaps = [Gap(0, 4), Gap(), Gap(1, 1)]
    assert_accurate(OverPages(target, gaps=gaps), request)


@pytest.mark.parametrize(("target", "rows"), [param(PORTABLE, 45), param(DECODE, 20)])
def test_the_tiles_of_a_gpu_with_tensor_memory(target, rows, monkeypatch):
    """Any GPU can run them, and so can the interpreter."""
    draw = Draw(3, target.device)
    dispatcher = Dispatcher(torch.device(target.device))  # of its own, since it keeps its kernels
    monkeypatch.setattr(paging, "dispatcher_for", lambda device: dispatcher)
    monkeypatch.setattr("attnd_kernels.backends.portable.tuning.has_tensor_memory", lambda capability: True)
    request = step(draw, [300, 70], rows, heads=2, kv_heads=1, dim=128, dtype=torch.float32)
    request |= {"mask": "b", "mask_values": draw.normal(rows, 300) > -1}
    assert paged_job(target, target.moved(request)).variant.settings[:2] == (32, 32)
    assert_accurate(OverPages(target), request)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("dim", "rows"), [(8, 1), (100, 1), (128, 30), (256, 1), (200, 9), (512, 1)])
def test_decode_at_each_size(dtype, dim, rows):
    request = step(Draw(2, "cuda"), [40000, 1, 5000], rows, heads=8, dim=dim, dtype=dtype)
    assert_accurate(OverPages(DECODE), request | {"mask": "b", "softcap": 30.0})


@on_decode
def test_one_row_of_many_heads(target):
    assert_accurate(OverPages(target), step(Draw(3, target.device), [long(330)], heads=142, kv_heads=1))


@each_paged_target
def test_a_mask_over_the_new_keys(target):
    draw, lengths, masked_from = Draw(4, target.device), [300, 131, 6], [294, 126, 0]
    visible = torch.ones(3, 1, 6, 300, dtype=torch.bool, device=target.device)
    for index, first in enumerate(masked_from):
        visible[index, ..., first : first + 6] = draw.normal(6, 6) > 0
    request = step(draw, lengths, rows=6, dtype=target.dtypes[-1]) | {"mask_values": visible}
    assert_accurate(OverPages(target, masked_from), request)


@each_paged_target
def test_a_window_reads_only_its_pages(target):
    request = step(Draw(5, target.device), [10 * PAGE_TOKENS + 7], dtype=target.dtypes[-1]) | {
        "mask": "b:200,0,4"
    }
    whole, holed = paged_job(target, request), paged_job(target, request)
    for unit in holed.paged.tables[0][1:8]:
        holed.paged.pages.k[unit] = holed.paged.pages.v[unit] = math.nan
    jobs.run([whole])
    jobs.run([holed])
    jobs.assert_same_bits(whole, holed)


@on_decode
def test_a_step_is_the_same_alone_and_among_others(target):
    draw = Draw(6, target.device)
    requests = [
        step(draw, [long(340), 3], heads=2, kv_heads=1),
        step(draw, [260], heads=6, kv_heads=3) | {"mask": "b:100,0", "scale": 0.3},
        step(draw, [long(320)], rows=2, heads=1, kv_heads=1) | {"mask": "b"},
    ]
    alone, together = ([paged_job(target, request) for request in requests] for _ in range(2))
    assert len({job.batch_key for job in together}) == 1
    jobs.run(together)
    for job, other in zip(alone, together, strict=True):
        jobs.run([job])
        jobs.assert_same_bits(job, other)


@each_paged_target
def test_slices(target, monkeypatch):
    monkeypatch.setattr(cpu_backend, "BUDGET", 1 << 12)
    rows, lengths = (1, [330, 200, 9, 9, 9, 9]) if target is DECODE else (130, [130, 70])
    if target.device == "cuda":  # enough tiles for several rounds
        lengths = lengths * 60 + [9000] * (target is DECODE)
    request = step(Draw(7, target.device), lengths, rows, dtype=target.dtypes[-1]) | {"mask": "b"}
    assert_accurate(OverPages(target, slices=3), request)

    whole, sliced = paged_job(target, request), paged_job(target, request)
    assert len(list(dispatcher_for(request["q"].device).run_in_slices(sliced, 3))) >= 1
    if target.name != "cpu":
        jobs.run([whole])
        jobs.assert_same_bits(whole, sliced)


@each_target_and_seed(12, interpreted=2)
def test_any_request_in_slices(target, seed, monkeypatch):
    monkeypatch.setattr(cpu_backend, "BUDGET", 1 << 12)

    class InSlices(OverPages):
        def attention(self, **request):
            job = jobs.prepare(target, request)
            list(dispatcher_for(request["q"].device).run_in_slices(job, 5))
            return tuple(job.outputs.values())

    assert_accurate(InSlices(target), Draw(100 + seed, target.device).request(target))


@each_target
def test_a_sliding_window_in_slices(target, monkeypatch):
    monkeypatch.setattr(cpu_backend, "BUDGET", 1 << 14)
    request = step(Draw(8, target.device), [500], 500, heads=1, kv_heads=1, dtype=target.dtypes[-1])
    assert_accurate(OverPages(target, slices=4), request | {"mask": "b:20,0"})


def test_decode_takes_only_pages():
    with pytest.raises(InvalidRequest, match="only keys that lie in pages, or"):
        attention(**Draw(9, DECODE.device).qkv(HALF), backend="decode")
