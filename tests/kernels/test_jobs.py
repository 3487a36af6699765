"""A job that writes to memory of its caller's, and runs again."""

import pytest
import torch

from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo
from tests.kernels.targets import each_triton_target


def prepared(target, dim=64, extras=None, **options):
    inputs = {name: torch.randn(2, 2, 40, dim).half() for name in "qkv"} | (extras or {})
    inputs = target.moved(inputs)
    infos = {
        name: TensorInfo(tuple(t.shape), str(t.dtype).removeprefix("torch.")) for name, t in inputs.items()
    }
    dispatcher = Dispatcher(torch.device(target.device))
    return dispatcher, dispatcher.prepare(check(infos, return_lse=True, **options), inputs, target.name)


@each_triton_target
@pytest.mark.parametrize("copies", [1, 2])  # a lone job's addresses travel apart from its row
def test_it_writes_where_it_is_told_and_reads_afresh(target, copies):
    options = {"mask": "b:7,0", "bias": "alibi"}
    dispatcher, job = prepared(target, **options)
    rooms = {name: torch.full_like(tensor, torch.nan) for name, tensor in job.outputs.items()}
    assert all(job.write_to(name, room) for name, room in rooms.items()) and job.is_repeatable()
    for _ in range(2):
        job.inputs["k"].normal_()
        dispatcher.run([job] * copies)
        out, lse = target.attention(**job.inputs, return_lse=True, **options)
        assert torch.equal(rooms["out"], out) and torch.equal(rooms["lse"], lse)


@each_triton_target
def test_what_it_declines(target):
    for job in prepared(target, dim=60)[1], prepared(target, q_lens=[40, 9])[1]:
        assert not job.write_to("out", torch.empty_like(job.inputs["q"]))
    job = prepared(target)[1]
    shifted = job.inputs["q"].new_empty(job.inputs["q"].numel() + 1)[1:].view_as(job.inputs["q"])
    assert not job.write_to("out", shifted)

    assert not prepared(target, dim=60)[1].is_repeatable()
    for extras in {"mask_values": torch.rand(40, 40) < 0.5}, {"alibi_slopes": torch.rand(2).half()}:
        assert not prepared(target, extras=extras)[1].is_repeatable()
