"""`mask_values`, whose tiles the Triton back ends sort into empty, full and mixed."""

import itertools
import math

import pytest
import torch

from attnd_kernels import reference
from tests.kernels.draws import MASKS, Draw, laid_out
from tests.kernels.targets import assert_accurate, each_target, each_target_and_mix, each_triton_target


def documents(draw, rows, keys):
    ends = torch.tensor(sorted(draw.sample(range(keys), 3)))
    document = torch.bucketize(torch.arange(keys), ends)
    return (document[-rows:, None] == document).tril(keys - rows)


def tree(draw, rows, keys):
    """Draft tokens see the context and their own ancestors."""
    ancestors = torch.eye(rows, dtype=torch.bool)
    for node in range(1, rows):
        ancestors[node] |= ancestors[draw.randrange(node)]
    return torch.cat([torch.ones(rows, keys - rows, dtype=torch.bool), ancestors], 1)


def blocks(draw, *shape):
    """Runs of 128 rows and keys that are each hidden, shown or speckled."""
    kinds = draw.normal(*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128)).cpu()
    kinds = kinds.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]
    return (kinds > 0.4) | ((kinds > -0.4) & (draw.normal(*shape).cpu() > 0))


def but_one(draw, rows, keys):
    visible = torch.ones(rows, keys, dtype=torch.bool)
    visible[0, 0] = visible[-1, -1] = visible[draw.randrange(rows), draw.randrange(keys)] = False
    return visible


PATTERNS = {
    "documents": documents,
    "tree": tree,
    "left padding": lambda draw, rows, keys: torch.arange(keys) >= keys * 2 // 3,
    "all false": lambda draw, rows, keys: torch.zeros(rows, keys, dtype=torch.bool),
    "all true": lambda draw, rows, keys: torch.ones(rows, keys, dtype=torch.bool),
    "random": lambda draw, rows, keys: draw.normal(rows, keys).cpu() > 0,
    "blocks": blocks,
    "all but a few": but_one,
    "only a few": lambda draw, rows, keys: ~but_one(draw, rows, keys),
}


def assert_sees_exactly(target, request):
    """Checks the numbers; then, with equal scores, that `lse` counts each row's keys to the last one."""
    request = request | {"return_lse": True}
    assert_accurate(target, request)
    request = target.moved(request | {"q": torch.zeros_like(request["q"])})
    counts = reference.attention(**request)[1].exp().round()
    assert torch.equal(target.attention(**request)[1].double().exp().round(), counts)


@each_target
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("size", ["aligned", "unaligned", "split_kv"])
def test_patterns(target, pattern, size):
    small = {"aligned": (128, 128), "unaligned": (67, 149), "split_kv": (5, 1031)}
    large = {"aligned": (768, 1024), "unaligned": (901, 1237), "split_kv": (37, 3001)}
    sq, sk = (small if target.interpreted else large)[size]
    draw = Draw(0, target.device)
    request = draw.qkv(target.dtypes[0], heads=1 if target.interpreted else 3, kv_heads=1, sq=sq, sk=sk)
    assert_sees_exactly(target, request | {"mask_values": PATTERNS[pattern](draw, sq, sk)})


@each_target_and_mix(full=list(itertools.product((0, 1), repeat=4)), split_kv=[False, True])
def test_every_broadcast_over_many_tiles(target, split_kv, full):
    """Packed GQA applies only where the heads share the mask."""
    small, large = ((2, 1030), (70, 2100)) if split_kv else ((66, 135), (400, 700))
    sq, sk = small if target.interpreted else large
    draw = Draw(int("".join(map(str, full)), 2), target.device)
    request = draw.qkv(target.dtypes[0], batch=2, kv_heads=1, sq=sq, sk=sk)
    shape = [size if kept else 1 for size, kept in zip((2, 2, sq, sk), full, strict=True)]
    request |= {"mask_values": blocks(draw, *shape), "return_lse": True}
    assert_accurate(target, request | {"mask": "b:150,0" if target.interpreted and split_kv else None})


@each_target
@pytest.mark.parametrize("mask", [*MASKS.values(), "b:40,0,200"], ids=[*MASKS, "tiles of sink tokens"])
@pytest.mark.parametrize("split_kv", [False, True], ids=["long", "split_kv"])
def test_with_structured_masks(target, mask, split_kv):
    small, large = ((3, 1030), (50, 2500)) if split_kv else ((66, 390), (700, 1300))
    sq, sk = small if target.interpreted else large
    draw = Draw(1, target.device)
    request = draw.qkv(target.dtypes[0], heads=1 if target.interpreted else 2, kv_heads=1, sq=sq, sk=sk)
    assert_sees_exactly(target, request | {"mask": mask, "mask_values": blocks(draw, sq, sk)})


@each_target
@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_sequences_shorter_than_the_mask(target, layout):
    sqs, sks = ([70, 0, 3], [130, 9, 65]) if target.interpreted else ([500, 0, 3, 257], [700, 9, 385, 128])
    draw = Draw(0, target.device)
    tensors = draw.qkv(target.dtypes[0], batch=len(sqs), heads=1, sq=sqs[0], sk=sks[0])
    request = {name: laid_out(t, layout, sqs if name == "q" else sks) for name, t in tensors.items()}
    request |= {"layout": layout, "q_lens": sqs, "kv_lens": sks}
    for visible in (blocks(draw, len(sqs), 1, sqs[0], sks[0]), torch.ones(sks[0], dtype=torch.bool)):
        assert_sees_exactly(target, request | {"mask_values": visible})


@each_target_and_mix(tiles=[257, 255, 520, 256])
def test_lists_of_more_tiles_than_are_counted_at_once(target, tiles):
    keys = tiles * (64 if target.interpreted else 128)
    sq = 1 if target.interpreted else [130, 4][tiles % 2]
    visible = torch.zeros(keys, dtype=torch.bool)
    visible[[5, keys // 2, -129, -1]] = visible[-400:-200] = True
    request = Draw(0, target.device).qkv(target.dtypes[0], heads=1, sq=sq, sk=keys)
    assert_accurate(target, request | {"mask_values": visible, "return_lse": True})


@each_triton_target
@pytest.mark.parametrize(("sq", "mask"), [(130, None), (3, None), (130, "b:600,0,300")])
def test_hidden_tiles_are_not_read(target, sq, mask):
    """A weight of 0 times NaN is NaN, so a tile that was only masked would show."""
    visible = torch.tensor([False, True, False, False, True, False]).repeat_interleave(256)[:-37]
    request = Draw(0, target.device).qkv(target.dtypes[0], heads=1, sq=sq, sk=len(visible))
    request |= {"mask": mask, "mask_values": visible & (torch.arange(len(visible)) % 300 != 7)}
    clean = assert_accurate(target, request)["out"]
    for name in "kv":
        request[name][:, :, ~visible] = math.nan
    assert torch.equal(target.attention(**request), clean)


@each_triton_target
def test_a_document_does_not_read_another(target):
    length = 128 if target.interpreted else 768  # whole tiles of rows and of keys
    document = torch.arange(3 * length) // length
    request = Draw(0, target.device).qkv(target.dtypes[0], heads=1, sq=3 * length, sk=3 * length)
    request["mask_values"] = document[:, None] == document
    clean = assert_accurate(target, request)["out"]
    for name in "kv":
        request[name][:, :, document == 1] = math.nan
    out = target.attention(**request)
    assert torch.equal(out[:, :, document != 1], clean[:, :, document != 1])
    assert out[:, :, document == 1].isnan().all()
