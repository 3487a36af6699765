"""What a cache stores for a token, and that every way to append stores the same bytes."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from attnd_kernels.append_kernel import Appender
from attnd_kernels.appends import Append, NewTokens, append_with_torch
from attnd_kernels.backends.gpu import fp8
from attnd_kernels.pages import Pages, as_bits
from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.kv_layout import FP8, UNIT, KVLayout
from tests.kernels.jobs import checked
from tests.kernels.targets import CPU, PORTABLE, param

each_appender = pytest.mark.parametrize("target", [param(CPU), param(PORTABLE)])
# Every e4m3 value from 0 up, by its byte.
E4M3 = np.array([(n & 7) / 512 if n < 8 else (8 + (n & 7)) * 2.0 ** ((n >> 3) - 10) for n in range(127)])


def by_definition(vector):
    """One vector's bytes and scale, by searching for the nearest value."""
    if not np.isfinite(vector).all():
        return [0x7F] * len(vector), 1.0
    scale = max(np.abs(vector).max() / np.float32(448), np.float32(2.0**-126))
    distances = np.abs(np.abs(vector / scale)[:, None].astype(np.float64) - E4M3)
    nearest = distances == distances.min(1, keepdims=True)
    chosen = (nearest * (2 - np.arange(127) % 2)).argmax(1)  # of two, the even one
    return (chosen + 128 * np.signbit(vector)).tolist(), scale


def appended(target, shape, k, v, start=0):
    """Appends `[tokens, heads, head size]` to two pages, out of order, of a pool that is otherwise NaN."""
    units, k, v = KVLayout.of(shape).page_units, k.to(target.device), v.to(target.device)
    pages = Pages(torch.full(((2 * units + 1) * UNIT,), 255, dtype=torch.uint8, device=target.device), shape)
    problem, _ = checked({"q": k, "k": k, "v": v, "layout": "shd"})
    append = Append(NewTokens(pages, problem, k, v), 0, np.array([units + 1, 0], np.int32), start, len(k))
    pieces = [append.part(0, 1), append.part(1, len(k) - 1)]
    (append_with_torch if target is CPU else Appender(k.device))(pieces)
    return append


@pytest.mark.parametrize(
    ("shape", "parts", "token_bytes"),
    [
        (CacheShape(8, 128, 128, "bfloat16"), {"k": 128, "v": 128}, 4096),
        (CacheShape(2, 3, 9, "float32"), {"k": 3, "v": 9}, 192),
        (CacheShape(1, 576, 512, "bfloat16", 512), {"k": 576}, 1152),
        (CacheShape(8, 128, 8, "float16", None, FP8), {"k": 128, "v": 8, "k_scale": 1, "v_scale": 1}, 1216),
        (CacheShape(1, 576, 512, "bfloat16", 512, FP8), {"k": 512, "k_rotary": 64, "k_scale": 1}, 644),
        (CacheShape(1, 64, 64, "float32", 64, FP8), {"k": 64, "k_scale": 1}, 68),
    ],
)
def test_the_parts_of_each_kind_of_cache(shape, parts, token_bytes):
    layout = KVLayout.of(shape)
    assert [(name, part.width) for name, part in layout.parts.items()] == list(parts.items())
    assert (layout.token_bytes, layout.page_units) == (token_bytes, math.ceil(128 * token_bytes / UNIT))


@each_appender
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_fp8_is_stored_as_defined(target, dtype):
    generator, info = torch.Generator().manual_seed(0), torch.finfo(getattr(torch, dtype))
    k = torch.randn(14, 2, 253, generator=generator) * torch.rand(14, 2, 253, generator=generator) ** 8
    steps = torch.from_numpy(np.concatenate([E4M3, (E4M3[1:] + E4M3[:-1]) / 2])).float()  # values, and ties
    k[0], k[1], k[2] = torch.stack([steps, -steps]), steps * 3, 0.0
    k[3], k[4], k[5] = steps / 448 * info.max, k[4] * info.tiny, k[5] * info.tiny * 500
    k[6, 0, 200], k[7, 1, 0], k[8, 0, 7] = math.nan, math.inf, -math.inf
    k = k.to(getattr(torch, dtype))
    v = k[..., 100:120].flip(0)
    append = appended(target, CacheShape(2, 253, 20, dtype, None, FP8), k, v, start=120)

    for name, values in ("k", k), ("v", v):
        stored, scales = (
            append.tokens.pages.read(part, append.table, np.arange(120, 134)).flatten(0, 1)
            for part in (name, f"{name}_scale")
        )
        found = list(zip(as_bits(stored).tolist(), scales.flatten().tolist(), strict=True))
        assert found == [by_definition(vector) for vector in values.flatten(0, 1).float().numpy()]
    assert append.is_in_place()


@each_appender
@pytest.mark.parametrize("storage", [None, FP8])
@pytest.mark.parametrize(("head_dim", "v_from_k"), [(40, 32), (21, 13), (24, 24)])
def test_a_latent_cache_gives_back_its_keys(target, storage, head_dim, v_from_k):
    k = torch.randn(9, 2, head_dim, generator=torch.Generator().manual_seed(0)).half()
    append = appended(
        target, CacheShape(2, head_dim, v_from_k, "float16", v_from_k, storage), k, k, start=125
    )
    pages = append.tokens.pages
    keys, values = (x.cpu() for x in pages.gather(append.table, np.arange(125, 134), torch.float32))
    assert torch.equal(values, keys[..., :v_from_k])
    assert torch.equal(keys[..., v_from_k:], k[..., v_from_k:].float())
    torch.testing.assert_close(keys, k.float(), rtol=2**-4 if storage else 0, atol=1e-5 if storage else 0)
    spans = pages.copy_spans(append.table, slice(1, 2), [slice(125, 126), slice(127, 134)], torch.float32)
    assert torch.equal(spans[0][0].cpu(), keys[[0, *range(2, 9)], 1])


def test_a_retry_is_in_place_if_it_quantises_alike():
    k = torch.tensor([448.0, 17.0, 1.0]).expand(2, 1, 3)
    append = appended(CPU, CacheShape(1, 3, 3, "float32", None, FP8), k, k)
    problem, _ = checked({"q": k, "k": k, "v": k, "layout": "shd"})

    def is_retry(v):
        return append._replace(tokens=NewTokens(append.tokens.pages, problem, k, v)).is_in_place()

    assert is_retry(k - torch.tensor([0, 0.5, 0]))
    assert not is_retry(k + torch.tensor([0, 0.5, 0]))
    assert not is_retry(2 * k), "the bytes are the same, but not the scales"


@triton.jit
def widen_every_way(pairs, out, HARDWARE: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    loaded = tl.load(pairs + index).to(tl.uint16, bitcast=True)
    low, high = fp8.widen_pairs(loaded, HARDWARE)
    tl.store(out + 3 * index, low)
    tl.store(out + 3 * index + 1, high)
    tl.store(out + 3 * index + 2, fp8.widen(loaded.to(tl.uint8), HARDWARE))


@pytest.mark.parametrize("target", [param(PORTABLE)])
@pytest.mark.parametrize("hardware", [False, True], ids=["software", "hardware"])
def test_kernels_widen_every_pair_of_bytes(target, hardware):
    hardware = hardware and target.compiled and torch.cuda.get_device_capability() >= (8, 9)
    pairs = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0)).to(target.device, torch.int16)
    out = pairs.new_zeros((1 << 16, 3), dtype=torch.float16)
    widen_every_way[(64,)](pairs, out, hardware)
    wanted = pairs.view(torch.float8_e4m3fn).view(-1, 2).half()[:, [0, 1, 0]]
    torch.testing.assert_close(out, wanted, rtol=0, atol=0, equal_nan=True)
