"""Sparse masks and `token_positions` on every back end, against the reference."""

import itertools
import math

import pytest
import torch

from attnd_kernels import reference
from attnd_kernels.backends.cpu import sparse as cpu_sparse
from attnd_kernels.backends.decode import tuning
from attnd_kernels.eager import dispatcher_for
from attnd_kernels.spec.sparse import SPARSE_NAMES
from tests.kernels import jobs
from tests.kernels.draws import MIXES, Draw
from tests.kernels.paging import DECODE, OverPages
from tests.kernels.targets import CPU, F32, TARGETS, assert_accurate, each_target, param

each_paged_target = pytest.mark.parametrize("target", [param(t) for t in (*TARGETS, DECODE)])


def each_mix_and_seed(targets, count, interpreted):
    cases = [
        param(target, names, 100 * index + seed, label=f"{'+'.join(names)}-{seed}")
        for target in targets
        for index, names in enumerate(MIXES)
        for seed in range(interpreted if target.interpreted else count)
    ]
    return pytest.mark.parametrize(("target", "names", "seed"), cases)


def over(target):
    """The decode kernel takes only pages."""
    return OverPages(target) if target is DECODE else target


@each_mix_and_seed(TARGETS, 20, interpreted=4)
@pytest.mark.sampled(2)
def test_random_request(target, names, seed):
    target.skip_unless_it_takes(names)
    draw = Draw(seed, target.device)
    assert_accurate(target, draw.sparse_request(target, names, variant=draw.sparse_variant(target)))


@each_mix_and_seed((*TARGETS, DECODE), 8, interpreted=3)
@pytest.mark.sampled(2)
def test_random_request_over_pages(target, names, seed):
    target.skip_unless_it_takes(names)
    draw = Draw(seed + 50, target.device)
    while True:
        variant = draw.sparse_variant(target)
        if target is DECODE:
            variant = variant._replace(split_kv=not target.interpreted and seed % 2)
        request = draw.sparse_request(target, names, variant=variant)
        problem = jobs.checked(request)[0]
        if target is not DECODE or problem.rows * problem.heads <= tuning.MOST_ROWS * problem.kv_heads:
            break
    assert_accurate(OverPages(target), request)


@each_mix_and_seed([CPU], 4, interpreted=0)
def test_the_cpu_in_small_parts(target, names, seed, monkeypatch):
    for name, value in {"BUDGET": 2**13, "MOST_HEADS": 2, "FEW_PAIRS": 0, "MOST_RUNS": 7}.items():
        monkeypatch.setattr(cpu_sparse, name, value)
    assert_accurate(target, Draw(seed + 70).sparse_request(target, names, longest=100))


@each_mix_and_seed(TARGETS, 2, interpreted=1)
@pytest.mark.sampled(2)
def test_the_same_bits_alone_in_a_batch_and_in_slices(target, names, seed):
    target.skip_unless_it_takes(names)
    draw = Draw(seed + 80, target.device)
    variant = draw.sparse_variant(target)
    requests = [draw.sparse_request(target, names, variant=variant) for _ in range(3)]
    jobs.assert_batch_invariant(target, [*requests, draw.request(target, variant=variant)], draw)
    whole, sliced = (jobs.prepare(target, requests[0]) for _ in range(2))
    jobs.run([whole])
    list(dispatcher_for(requests[0]["q"].device).run_in_slices(sliced, 3))
    jobs.assert_same_bits(whole, sliced)


@each_paged_target
@pytest.mark.parametrize("name", SPARSE_NAMES)
@pytest.mark.parametrize("is_step", [False, True], ids=["square", "few rows on many keys"])
def test_each_row_sees_exactly_its_keys(target, name, is_step):
    """With equal scores `lse` counts the keys, so that one key too many or too few shows in any dtype."""
    target.skip_unless_it_takes([name])
    sq, sk = (3, 1100) if is_step or target is DECODE else (140, 150) if target.interpreted else (390, 400)
    draw = Draw(sq, target.device)
    request = draw.qkv(target.dtypes[0], heads=2, kv_heads=1, sq=sq, sk=sk)
    request["q"].zero_()
    request |= {"mask": "b:200,0,3", "return_lse": True}
    request |= draw.sparse(jobs.checked(request)[0], [name])
    counts = reference.attention(**request)[1].exp().round()
    assert torch.equal(assert_accurate(over(target), request)["lse"].exp().round().double(), counts)


@each_paged_target
@pytest.mark.parametrize("name", ["key_ranges", "block_mask", "key_indices"])
def test_keys_in_hidden_tiles_are_not_read(target, name):
    target.skip_unless_it_takes([name])
    request = Draw(0, target.device).qkv(target.dtypes[0], kv_heads=1, sq=2, sk=1024)
    request |= {
        "key_ranges": {"key_ranges": torch.tensor([[[0, 256], [768, 1024]]])},
        "block_mask": {"block_mask": torch.tensor([[1, 0, 0, 1]]), "block_size": 256},
        "key_indices": {"key_indices": torch.tensor([[3, 800, -1], [1024, 1023, 0]])},
    }[name]
    clean = over(target).attention(**target.moved(request))
    request["k"][:, :, 256:768] = request["v"][:, :, 256:768] = math.nan
    poisoned = over(target).attention(**target.moved(request))
    assert torch.equal(*(out[0] for out in (clean, poisoned)))


PARENTS = [-1, 0, 0, 1, 1, 2, 4, 4, 7]  # of each node of a draft tree, level by level
LEVELS = [0, 1, 3, 6, 8, 9]
TREE_OPTIONS = {
    "window": {"mask": "b:3,0"},
    "sinks and alibi": {"mask": "b:4,0,2", "bias": "alibi"},
    "chunked": {"mask": {"type": "chunked", "size": 6, "align": "bottom_right"}},
    "relative": {"mask": "b", "bias": {"type": "relative", "bidirectional": False}},
}


@each_paged_target
@pytest.mark.parametrize("options", TREE_OPTIONS.values(), ids=TREE_OPTIONS)
@pytest.mark.parametrize("edges", [[0, len(PARENTS)], LEVELS], ids=["whole", "level by level"])
@pytest.mark.sampled(2)
def test_a_draft_tree_equals_decoding_each_path_alone(target, options, edges):
    target.skip_unless_it_takes(["token_positions"])
    draw, prompt, nodes = Draw(0, target.device), 10, len(PARENTS)
    q, k, v = draw.qkv(target.dtypes[0], kv_heads=1, sq=nodes, sk=prompt + nodes).values()
    if "relative" in str(options):
        options = options | {"bias_values": draw.normal(32, 2)}
    paths = []
    for node, parent in enumerate(PARENTS):
        paths.append([*(paths[parent] if parent >= 0 else range(prompt)), prompt + node])
    visible = torch.tensor([[key in path for key in range(prompt + nodes)] for path in paths])
    positions = torch.tensor([len(path) - 1 for path in paths])

    for first, stop in itertools.pairwise(edges):
        request = {"q": q[:, :, first:stop], "k": k[:, :, : prompt + stop], "v": v[:, :, : prompt + stop]}
        request |= {"mask_values": visible[first:stop, : prompt + stop], "token_positions": positions[:stop]}
        out = assert_accurate(over(target), request | options)["out"]
        for node, path in list(enumerate(paths))[first:stop]:
            alone = reference.attention(q[:, :, [node]], k[:, :, path], v[:, :, path], **options)
            tolerance = 1e-5 if out.dtype == F32 else 5e-3
            torch.testing.assert_close(out[:, :, [node - first]].double(), alone, atol=tolerance, rtol=0)


@each_paged_target
@pytest.mark.parametrize("bias", [None, "alibi", {"type": "relative"}], ids=["none", "alibi", "relative"])
def test_the_largest_positions(target, bias):
    target.skip_unless_it_takes(["token_positions"])
    draw = Draw(0, target.device)
    request = draw.qkv(target.dtypes[0], sq=4, sk=9) | {"mask": "b:2,1,1", "bias": bias, "return_lse": True}
    request["token_positions"] = 2**30 - torch.tensor([9, 3, 1, 2, 2**30, 4])
    if isinstance(bias, dict):
        request["bias_values"] = draw.normal(32, 2)
    assert_accurate(over(target), request)


@each_target
@pytest.mark.parametrize(("dim", "v_from_k"), [(16, 16), (24, 16), (64, 40), (576, 512)])
@pytest.mark.parametrize("layout", ["bhsd", "bshd", "bhds"])
def test_values_that_are_a_part_of_the_keys(target, dim, v_from_k, layout):
    target.skip_unless_it_takes(head_dim=dim)
    tensors = Draw(0, target.device).qkv(target.dtypes[0], batch=2, kv_heads=1, sq=5, sk=40, dim=dim)
    q, k = (tensors[name].permute(["bhsd".index(axis) for axis in layout]).contiguous() for name in "qk")
    request = {"q": q, "k": k, "layout": layout, "mask": "b", "scale": 0.07}
    out = assert_accurate(target, request | {"v_from_k": v_from_k})["out"]
    v = k.narrow(layout.index("d"), 0, v_from_k)
    torch.testing.assert_close(out.double(), reference.attention(**request, v=v), atol=5e-3, rtol=0)
