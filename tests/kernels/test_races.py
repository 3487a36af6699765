"""The warp-specialised kernels give the same bits however their warps are delayed.

A missing wait, or memory that two things share, can hide for good behind a GPU's usual timing.
"""

import re
from functools import partial

import pytest
import torch

from attnd_kernels.backends.hopper import backend as hopper
from attnd_kernels.backends.wide.backend import WideBackend
from tests.kernels import jobs
from tests.kernels.draws import Draw
from tests.kernels.targets import BF16, HOPPER, WIDE, param
from tests.kernels.variants import HOPPER_VARIANTS, crowded_request

LAUNCHES = 30
HAND_OVER = r"bar\.arrive|bar\.sync|cp\.async\.bulk\.tensor|mbarrier\.arrive|wgmma\.fence|fence\.proxy"
# Sleeps for about 4 us, one time in 32, by five bits of the clock.
DELAY = """{ .reg .b32 now; .reg .pred sleeps; mov.u32 now, %clock; and.b32 now, now, 0x1f0;
setp.eq.b32 sleeps, now, 0; @sleeps nanosleep.u32 4000; }
"""


def with_delays(edit_ptx, ptx):
    delayed, count = re.subn(rf"(?m)^(?=[^\n/]*({HAND_OVER}))", DELAY, edit_ptx(ptx))
    assert count > 10
    return delayed


def assert_delays_change_no_bit(target, backend_class, request):
    usual, backend = jobs.prepare(target, request), backend_class(request["q"].device, 90)
    jobs.run([usual])
    kernel = backend.kernels(usual.variant)[0]
    kernel._edit_ptx = partial(with_delays, kernel._edit_ptx or str)
    kernel.cache_key = partial(str, f"{kernel.cache_key()}-delayed")
    backend.compile(usual.variant)
    for _ in range(LAUNCHES):
        delayed = backend.prepare(*jobs.checked(request))
        backend.run([delayed])
        jobs.assert_same_bits(delayed, usual)


@pytest.mark.parametrize("small_tiles", [False, True], ids=["large", "small"])
@pytest.mark.parametrize(
    ("target", "variant"), [param(HOPPER, variant, label=variant.label) for variant in HOPPER_VARIANTS]
)
def test_hopper(target, variant, small_tiles, monkeypatch):
    monkeypatch.setattr(hopper, "_wants_small_tiles", lambda _: small_tiles)
    shape = (80, 32, 3, 1200) if variant.split_kv else (10, 16, 530, 650)
    request = target.moved(crowded_request(variant, shape, Draw(0, target.device)))
    assert_delays_change_no_bit(target, hopper.HopperBackend, request)


@pytest.mark.parametrize("target", [param(WIDE)])
@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("listed", [False, True])
def test_wide(target, latent, listed):
    draw = Draw(0, target.device)
    request = draw.qkv(BF16, batch=40, heads=64, kv_heads=1, sq=2, sk=2500, dim=576 if latent else 512)
    request |= {"mask": "b", "kv_lens": [draw.randint(2, 2500) for _ in range(40)], "return_lse": True}
    if latent:
        request = {name: x for name, x in request.items() if name != "v"} | {"v_from_k": 512, "scale": 0.07}
    if listed:
        lists = [[[draw.randint(0, length - 1) for _ in range(300)]] * 2 for length in request["kv_lens"]]
        request["key_indices"] = torch.tensor(lists, dtype=torch.int32)[:, None]
    assert_delays_change_no_bit(target, WideBackend, target.moved(request))
