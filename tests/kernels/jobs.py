"""Requests taken through the dispatcher step by step, as the engine takes them."""

import torch

from attnd_kernels.eager import dispatcher_for
from attnd_kernels.mask_tensors import normalise
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo


def checked(request):
    """The problem and its tensors."""
    inputs = {name: x for name, x in request.items() if torch.is_tensor(x)}
    infos = {
        name: TensorInfo(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for name, x in inputs.items()
    }
    problem = check(infos, **{name: x for name, x in request.items() if name not in inputs})
    normalise(problem, inputs)
    return problem, inputs


def prepare(target, request):
    """A compiled job."""
    job = dispatcher_for(request["q"].device).prepare(*checked(request), target.name)
    if target.name == "cpu":  # it promises to write every element, whatever the memory held
        for output in job.outputs.values():
            output.fill_(torch.nan)
    return job


def run(jobs):
    dispatcher_for(jobs[0].inputs["q"].device).run(jobs)


def assert_same_bits(job, other):
    for name, tensor in job.outputs.items():
        assert torch.equal(tensor, other.outputs[name]), name


def assert_batch_invariant(target, requests, draw):
    """Runs the requests alone, then shuffled and sharing launches. Returns the size of the largest batch."""
    alone = [prepare(target, request) for request in requests]
    for job in alone:
        run([job])

    batched = [prepare(target, request) for request in requests]
    batches = {}
    for job in draw.sample(batched, len(batched)):
        batches.setdefault(job.batch_key, []).append(job)
    for jobs in batches.values():
        run(jobs)

    for job, other in zip(alone, batched, strict=True):
        assert_same_bits(job, other)
    return max(map(len, batches.values()))
