"""The tile lists that the device builds from `mask_values`, `key_ranges` and `block_mask`."""

import pytest
import torch

from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.hopper.backend import HopperBackend
from attnd_kernels.eager import dispatcher_for
from tests.kernels import jobs
from tests.kernels.draws import Draw
from tests.kernels.targets import assert_accurate, each_triton_target


def listed(target, request):
    """For each head and row of tiles, its tiles with their flags; and the size of a tile."""
    job = jobs.prepare(target, request)
    dispatcher_for(request["q"].device)._backends[target.name]._classify([job])
    lists = [
        [
            {entry >> table.FLAG_BITS: entry % (1 << table.FLAG_BITS) for entry in row[1::2][: row[-2]]}
            for row in head
        ]
        for head in job.mask.lists[0].tolist()
    ]
    return lists, job.mask.tile


def assert_lists_are_exact(target, request, visible, flag):
    """No tile is visited in vain, and none is masked in vain. `visible` is `[heads, rows, keys]`."""
    lists, (tile_rows, tile_keys) = listed(target, request)
    assert lists == [
        [
            {n: 0 if one.all() else flag for n, one in enumerate(rows.split(tile_keys, 1)) if one.any()}
            for rows in head.split(tile_rows)
        ]
        for head in visible.cpu()
    ]


@each_triton_target
@pytest.mark.parametrize("size", [(128, 128), (64, 64), (50, 200), (300, 17), (3, 1000)], ids=str)
def test_the_lists_of_a_block_mask(target, size):
    draw, (sq, sk) = Draw(0, target.device), (333, 17000)  # more key tiles than are listed at once
    blocks = draw.normal(2, -(-sq // size[0]), -(-sk // size[1])) > 0.8
    blocks[1, :, 2:] = True
    visible = blocks.repeat_interleave(size[0], 1).repeat_interleave(size[1], 2)[:, :sq, :sk]
    request = draw.qkv(target.dtypes[0], heads=4, kv_heads=2, sq=sq, sk=sk)
    assert_lists_are_exact(
        target, request | {"block_mask": blocks, "block_size": size}, visible, table.PARTIAL_BLOCKS
    )


@each_triton_target
def test_the_lists_of_key_ranges(target):
    """A window for each head, and scattered single keys, of which some are past the end."""
    draw, (sq, sk) = Draw(0, target.device), (200, 17000)
    stop = (torch.arange(sq) + 16300).expand(3, sq)
    windows = torch.stack([stop - torch.tensor([[0], [500], [20000]]), stop], 2)
    single = draw.integers(0, 8 * sk, 3, sq, 1).cpu() + torch.tensor([0, 1])
    ranges, key = torch.stack([windows, single], 2), torch.arange(sk)
    visible = ((key >= ranges[..., :1]) & (key < ranges[..., 1:])).any(2)
    request = draw.qkv(target.dtypes[0], heads=3, kv_heads=3, sq=sq, sk=sk)
    assert_lists_are_exact(
        target, request | {"key_ranges": ranges.to(target.device)}, visible, table.PARTIAL_RANGES
    )


@pytest.mark.parametrize(("mask_heads", "pack"), [(1, 2), (2, 2), (8, 1)])
def test_two_heads_share_a_work_tile_only_if_they_share_its_list(mask_heads, pack):
    request = Draw(0).qkv(torch.float16, heads=8, kv_heads=2, sq=700, sk=700, dim=128)
    request["key_ranges"] = Draw(0).integers(0, 700, mask_heads, 700, 1, 2)
    job = HopperBackend(torch.device("cpu")).prepare(*jobs.checked(request))
    assert (job.pack, job.mask.tile) == (pack, (128 // pack, 128))


@each_triton_target
def test_a_new_mask_needs_no_compile(target):
    draw = Draw(0, target.device)
    request, counts = draw.qkv(target.dtypes[0], heads=2, kv_heads=1, sq=70, sk=140), set()
    for ranges, size in (1, 128), (4, 100), (2, [200, 70]):
        sides = [size] * 2 if isinstance(size, int) else size
        blocks = draw.normal(2, -(-70 // sides[0]), -(-140 // sides[1])) > -1
        masks = {"key_ranges": draw.integers(0, 140, 70, ranges, 2), "block_mask": blocks, "block_size": size}
        assert_accurate(target, request | masks)
        counts.add(dispatcher_for(request["q"].device).compiles)
    assert len(counts) == 1
