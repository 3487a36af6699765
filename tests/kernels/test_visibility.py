"""What a server asks about a request's masks, against the reference's `probs`."""

import pytest
import torch

from attnd_kernels import reference, visibility
from attnd_kernels.views import like_scores
from tests.kernels.draws import MIXES, Draw
from tests.kernels.jobs import checked
from tests.kernels.targets import CPU, F32

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(params=[2**11, 2**18], ids=["small pieces", "large pieces"], autouse=True)
def pieces(request, monkeypatch):
    monkeypatch.setattr(visibility, "PIECE", {"cpu": request.param, "cuda": request.param})


def drawn(draw, names, masked):
    """A request whose scores are all 0, and how often each row sees each key: `[b, h, rows, keys]`."""
    variant = draw.variant(CPU, F32)._replace(bias=0, softcap=False, masked=masked, split_kv=False)
    request = draw.sparse_request(CPU, names, variant=variant, dims=(1, 1), longest=300)
    request |= {"q": torch.zeros_like(request["q"]), "sink_logits": None, "return_lse": False}
    probs = reference.attention(**request | {"return_probs": True})[1]
    problem, inputs = checked({name: x for name, x in request.items() if x is not None})
    return problem, inputs, like_scores(probs, problem) > 0


def counted(problem, inputs):
    return list(visibility.count_pairs(problem, inputs))[-1]


@on_each_device
@pytest.mark.parametrize("names", [(), *MIXES], ids="+".join)
def test_whether_a_row_sees_a_key_in_a_span(device, names):
    answers = set()
    for seed in range(12 if names else 40):
        draw = Draw(seed, device)
        problem, inputs, seen = drawn(draw, names, masked=seed % 3 == 0)
        seen = seen.any(2).any(1).cpu()
        for _ in range(4):
            first = [draw.randint(0, sk) for sk in problem.ranges.sk.tolist()]
            stop = [begin + draw.choice([0, 1, 2, 30, 300]) for begin in first]
            seeing = [b for b, span in enumerate(map(slice, first, stop)) if seen[b, span].any()]
            found = [b for b in visibility.sees_between(problem, inputs, first, stop) if b is not None]
            assert len(found) == bool(seeing) and set(found) <= set(seeing), seed
            answers.add(bool(found))
    assert answers == {False, True}


def test_mask_values_over_the_new_keys_show_all_earlier_ones():
    problem, inputs = checked(Draw(0).qkv(F32, sq=2, sk=9) | {"mask": "b:4,0"})
    inputs["mask_values"] = torch.tensor([[False, False], [False, True]])
    found = [list(visibility.sees_between(problem, inputs, [j], [j + 1], [7])) == [0] for j in range(9)]
    assert found == [j in (3, 4, 5, 6, 8) for j in range(9)]


@on_each_device
@pytest.mark.parametrize("names", MIXES, ids="+".join)
def test_the_pairs_shown(device, names):
    for seed in range(12):
        problem, inputs, seen = drawn(Draw(seed, device), names, masked=False)
        shown, visited = counted(problem, inputs)
        exact = int(seen.sum())
        if {"key_indices", "token_positions"} & set(names):  # a key may count twice, or a hidden one count
            assert exact <= shown <= visited, seed
        else:
            assert exact == shown <= visited <= problem.area * problem.heads, seed


def test_scattered_keys_are_visited_a_tile_at_a_time():
    request = Draw(0).qkv(F32, heads=2, sq=128, sk=128 * 64, dim=1)
    scattered = torch.arange(128)[:, None] % 32 * 256 + torch.tensor([5, 6])
    blocks = torch.zeros(8, 512, dtype=torch.bool)
    blocks[3, [0, 7, 8]] = True
    for masks, pairs in [
        ({"key_ranges": scattered[:, None]}, (128, 128 * 128 * 32)),
        ({"key_ranges": torch.tensor([[[5, 6]]])}, (128, 128 * 128)),
        ({"block_mask": blocks, "block_size": 16}, (3 * 16 * 16, 2 * 128 * 128)),
        ({"key_indices": torch.tensor([[4, 4, -1]]).expand(128, 3)}, (2 * 128, 3 * 128)),
    ]:
        assert counted(*checked(request | masks)) == tuple(2 * count for count in pairs)
