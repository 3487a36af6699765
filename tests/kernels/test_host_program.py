"""What the calling program may have done first: started threads, or changed torch's defaults."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attnd_kernels.backends.hopper import tma
from attnd_kernels.backends.portable.backend import PortableBackend
from attnd_kernels.dispatch import CPU
from tests.kernels.draws import Draw
from tests.kernels.targets import each_target


def slowed(function):
    def call(*arguments, **keywords):
        time.sleep(0.05)
        return function(*arguments, **keywords)

    return call


def at_once(function):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: function(), range(4)))


def test_threads_agree_on_the_anchor(monkeypatch):
    """A descriptor made on another anchor than the launch's would read the wrong memory."""
    monkeypatch.setattr(tma, "_anchors", {})
    monkeypatch.setattr(tma, "lasting_copy", slowed(tma.lasting_copy))
    assert all(found is tma.anchor(CPU) for found in at_once(lambda: tma.anchor(CPU)))


def test_threads_load_the_kernels_that_will_be_launched(monkeypatch):
    for maker in "_make_kernel", "_make_merger":
        monkeypatch.setattr(PortableBackend, maker, slowed(getattr(PortableBackend, maker)))
    backend = PortableBackend(CPU)
    variant = backend.common_variants()[0]
    assert at_once(lambda: backend.kernels(variant)) == [backend.kernels(variant)] * 4


@each_target
@pytest.mark.parametrize("bias", ["none", "alibi", "relative", "elementwise"])
def test_the_default_device_and_dtype_do_not_matter(target, bias):
    draw = Draw(0, target.device)
    # Sizes of its own, so that no cache has the answer.
    request = draw.qkv(target.dtypes[0], heads=7, sq=13, sk=29 + len(bias)) | {"return_lse": True}
    request |= {"mask": "b:9,0", "bias": bias, "q_lens": [11], "sink_logits": draw.normal(7)}
    if bias == "relative":
        request |= {"bias": {"type": "relative", "max_distance": 77}, "bias_values": draw.normal(32, 7)}
    elif bias == "elementwise":
        request["bias_values"] = draw.normal(13, 1)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            results = target.attention(**request)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, results, target.attention(**request)))
