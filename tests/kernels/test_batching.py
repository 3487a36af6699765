"""A request gets the same bits alone and in any batch."""

from collections import defaultdict

import torch

from attnd_kernels.functional import dispatcher_for
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo
from tests.kernels.draws import Draw
from tests.kernels.targets import each_target, each_target_and_seed


def prepare(target, request):
    """A compiled job."""
    inputs = {name: x for name, x in request.items() if torch.is_tensor(x)}
    infos = {
        name: TensorInfo(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for name, x in inputs.items()
    }
    problem = check(infos, **{name: x for name, x in request.items() if name not in inputs})
    if "mask_values" in inputs:
        inputs["mask_values"] = inputs["mask_values"].bool()
    dispatcher = dispatcher_for(request["q"].device)
    job = dispatcher.prepare(problem, inputs, target.name)
    if target.name == "cpu":  # it promises to write every element, whatever the memory held
        for output in job.outputs.values():
            output.fill_(torch.nan)
    return job if dispatcher.is_compiled(job) else dispatcher.compile(job)


def run(jobs):
    dispatcher_for(jobs[0].inputs["q"].device).run(jobs)


def assert_same_bits(job, other):
    for name, tensor in job.outputs.items():
        assert torch.equal(tensor, other.outputs[name]), name


@each_target_and_seed(6, interpreted=1)
def test_alone_and_in_a_batch(target, seed):
    draw = Draw(seed, target.device)
    dtype, dim = target.dtypes[seed % len(target.dtypes)], 64 if seed < 4 else 128
    requests = [draw.request(target, dtype, (dim, dim)) for _ in range(8 if target.interpreted else 24)]
    for sq, sk in [(1, 1030)] if target.interpreted else [(1, 5000), (3, 1100), (40, 2100)]:
        request = draw.qkv(dtype, heads=draw.choice([2, 6]), kv_heads=2, sq=sq, sk=sk, dim=dim)
        requests.append(request | {"mask": "b", "return_lse": True})

    alone = [prepare(target, request) for request in requests]
    for job in alone:
        run([job])

    batched = [prepare(target, request) for request in requests]
    batches = defaultdict(list)
    for job in draw.sample(batched, len(batched)):
        batches[job.batch_key].append(job)
    assert max(map(len, batches.values())) >= 3, (
        "requests that differ in masks and lengths must share a launch"
    )
    for jobs in batches.values():
        run(jobs)

    for job, other in zip(alone, batched, strict=True):
        assert_same_bits(job, other)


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
