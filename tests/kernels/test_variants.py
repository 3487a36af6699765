"""Each listed build of `hopper`, and that the list is worth its compiles."""

import numpy as np
import pytest
import torch

from attnd_kernels.backends.gpu.table import AXES, BIAS, OUT, PRESENT, SEQUENCE_BYTES, STRIDES, K, Q, V
from attnd_kernels.backends.hopper import tuning
from attnd_kernels.backends.hopper.backend import HopperBackend
from tests.kernels.draws import Draw
from tests.kernels.jobs import checked
from tests.kernels.targets import HOPPER, assert_accurate, param
from tests.kernels.variants import BIAS_NAMES, HEAD_SIZES, HOPPER_VARIANTS, crowded_request


def test_the_list_is_short_and_covers_every_setting():
    configs = {tuning.configure(*variant) for variant in HOPPER_VARIANTS}
    assert len(configs) == len(HOPPER_VARIANTS) <= 62
    configs |= {tuning.configure(*variant, small_tiles=True) for variant in HOPPER_VARIANTS}
    assert configs >= set(HopperBackend(torch.device("cpu")).common_variants())
    assert set(HEAD_SIZES) == {sum(widths) for widths in tuning.WIDTHS}
    for flag in ("softcap", "masked", "split_kv"):
        pairs = {(variant.bias, getattr(variant, flag)) for variant in HOPPER_VARIANTS}
        assert {bias for bias, on in pairs if not on} == set(BIAS_NAMES)
        assert len({bias for bias, on in pairs if on}) >= 4
    for field in ("head_dim", "v_head_dim"):
        assert {getattr(variant, field) for variant in HOPPER_VARIANTS} == set(HEAD_SIZES)


@pytest.mark.parametrize(
    ("dim", "length", "options", "rows"),
    [
        (64, tuning.FEW_KEYS, {}, 64),
        (64, tuning.FEW_KEYS + 1, {}, 128),
        (64, 2 * tuning.FEW_KEYS - 1, {"mask": "b"}, 64),
        (64, 2 * tuning.FEW_KEYS, {"mask": "b"}, 128),
        (128, tuning.FEWER_KEYS, {}, 64),
        (128, tuning.FEWER_KEYS + 1, {}, 128),
        (128, 9000, {"mask": "b:127,0"}, 128),
        (192, 100, {}, 128),
        (64, 900, {"mask": "b:127,0,4"}, 64),
        (64, 900, {"mask": "b:127,0", "kv_lens": [900, 700]}, 64),
        (64, 900, {"q_lens": [900, 100], "kv_lens": [900, 100]}, 128),
        (64, 900, {"mask": {"type": "chunked", "size": 256}}, 64),
        (64, 900, {"mask": {"type": "prefix", "length": 800}}, 128),
        (128, 900, {"block_mask": torch.ones(15, 15, dtype=torch.bool), "block_size": 64}, 64),
        (128, 900, {"block_mask": torch.ones(8, 8, dtype=torch.bool), "block_size": 128}, 128),
    ],
)
def test_small_tiles_are_for_small_blocks_and_for_few_keys(dim, length, options, rows):
    request = Draw(0).qkv(torch.float16, batch=2, sq=length, sk=length, dim=dim) | options
    assert HopperBackend(torch.device("cpu")).prepare(*checked(request)).variant.rows == rows


@pytest.mark.parametrize(("sq", "rows", "splits"), [(16, 64, 132), (17, 128, 66)])
def test_split_kv_takes_small_tiles_if_they_hold_a_key_heads_rows(sq, rows, splits):
    """Two programs then share an SM, so there are twice as many splits."""
    request = Draw(0).qkv(torch.float16, heads=8, kv_heads=2, sq=sq, sk=40000, dim=64)
    backend = HopperBackend(torch.device("cpu"))
    backend._num_sms = 132
    job = backend.prepare(*checked(request))
    assert (job.variant.rows, len(job.sequences) // SEQUENCE_BYTES) == (rows, splits)


@pytest.mark.parametrize("variant", HOPPER_VARIANTS, ids=lambda variant: variant.label)
def test_tma_gets_aligned_rows(variant):
    """TMA refuses any others, and no GPU is needed to see that."""
    draw, backend = Draw(HOPPER_VARIANTS.index(variant)), HopperBackend(torch.device("cpu"))
    for longest in 1, 1, 1, 2, 5, 20:
        request = draw.request(HOPPER, variant=variant._replace(split_kv=False), longest=longest)
        job = backend.prepare(*checked(request))
        row = np.frombuffer(job.row, np.int64)
        strides = row[STRIDES:PRESENT].reshape(-1, AXES)
        for name in Q, K, V, OUT, *[BIAS] * job.variant.dense:
            assert row[PRESENT] >> name & 1 and not any(n % 16 for n in (row[name], *strides[name])), name


@pytest.mark.parametrize(
    ("target", "variant"), [param(HOPPER, variant, label=variant.label) for variant in HOPPER_VARIANTS]
)
def test_random_requests(target, variant):
    draw = Draw(HOPPER_VARIANTS.index(variant), target.device)
    assert_accurate(target, draw.request(target, dims=variant[1:3], variant=variant))
    for _ in range(3):
        assert_accurate(target, draw.request(target, variant=variant))


@pytest.mark.parametrize(
    ("target", "variant", "shape"),
    [
        param(HOPPER, variant, shape, label=f"{variant.label}-{shape[3]}")
        for variant in HOPPER_VARIANTS
        for shape in ([(10, 32, 70, 1100), (80, 32, 3, 1200)] if variant.split_kv else [(10, 16, 530, 650)])
    ],
)
def test_more_tiles_than_the_gpu_runs_at_once(target, variant, shape):
    """The kernel is persistent, so only then do its buffers pass from one tile of work to the next."""
    assert_accurate(target, crowded_request(variant, shape, Draw(0, target.device)))
