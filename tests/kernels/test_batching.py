"""A request gets the same bits alone and in any batch."""

import torch

from tests.kernels.draws import Draw
from tests.kernels.jobs import assert_batch_invariant, assert_same_bits, prepare, run
from tests.kernels.targets import each_target, each_target_and_seed


@each_target_and_seed(6, interpreted=1)
def test_alone_and_in_a_batch(target, seed):
    draw = Draw(seed, target.device)
    dtype, dim = target.dtypes[seed % len(target.dtypes)], 64 if seed < 4 else 128
    requests = [draw.request(target, dtype, (dim, dim)) for _ in range(8 if target.interpreted else 24)]
    for sq, sk in [(1, 1030)] if target.interpreted else [(1, 5000), (3, 1100), (40, 2100)]:
        request = draw.qkv(dtype, heads=draw.choice([2, 6]), kv_heads=2, sq=sq, sk=sk, dim=dim)
        requests.append(request | {"mask": "b", "return_lse": True})
    if target.compiled:  # for `hopper`'s large tiles, with and without paired heads
        for heads, length in (2, 600), (4, 700), (6, 1100):
            request = draw.qkv(dtype, heads=heads, kv_heads=2, sq=length, sk=length, dim=dim)
            requests.append(request | {"return_lse": True})

    largest = assert_batch_invariant(target, requests, draw)
    assert largest >= 3, "requests that differ in masks and lengths must share a launch"


@each_target
def test_a_request_of_nan_does_not_touch_its_neighbours(target):
    request = Draw(0, target.device).qkv(target.dtypes[0], sq=21, sk=35)
    spoilt = {name: torch.full_like(tensor, torch.nan) for name, tensor in request.items()}
    alone, *batch = (prepare(target, r | {"return_lse": True}) for r in (request, spoilt, request, spoilt))
    run([alone])
    run(batch)
    assert_same_bits(alone, batch[1])


@each_target
def test_the_address_of_a_tensor_does_not_show(target):
    """In a server, that depends on what else was in the buffer."""
    draw = Draw(0, target.device)
    for options in ({}, {"softcap": 5.0}):
        request = draw.qkv(target.dtypes[0], sq=1, sk=300, dim=64)
        moved = {name: draw.stored(tensor, "misaligned") for name, tensor in request.items()}
        assert torch.equal(target.attention(**request, **options), target.attention(**moved, **options))
