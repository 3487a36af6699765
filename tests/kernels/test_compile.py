"""What can be known of the GPU kernels with no GPU: that they compile, fit, and use the right units."""

import itertools
import multiprocessing
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import attnd_kernels
from attnd_kernels.backends.decode import tuning as decode_tuning
from attnd_kernels.backends.decode.backend import DecodeBackend, DecodeVariant
from attnd_kernels.backends.gpu import compiler as gpu_compiler
from attnd_kernels.backends.gpu import table
from attnd_kernels.backends.hopper import tuning
from attnd_kernels.backends.hopper.backend import HopperBackend
from attnd_kernels.backends.hopper.shared_code import share_consumer_code
from attnd_kernels.backends.portable.backend import PortableBackend, PortableVariant
from attnd_kernels.backends.wide import backend as wide
from tests.kernels import builds

# For one program. sm_80 itself has 163 KB, but is held to the 99 KB of the other Amperes.
SHARED_BYTES = {80: 99 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
TENSOR_COLUMNS = {100: 512}  # the others have no tensor memory
SM_BYTES, RESERVED_BYTES = 228 << 10, 1 << 10  # of an sm_90 SM, and what CUDA takes for each program
BARRIER_BYTES = 3 << 10  # all that hopper keeps in shared memory besides tiles
DENSE_BYTES = {table.DENSE_FLOAT32: 4, table.DENSE_FLOAT16: 2, table.DENSE_BFLOAT16: 2}


def hopper(dtype, head_dim, v_head_dim=None, bias=table.NO_BIAS, **flags):
    flags = dict.fromkeys(("softcap", "masked", "split_kv"), False) | flags
    return tuning.configure(dtype, head_dim, v_head_dim or head_dim, bias, **flags)


HOPPER_VARIANTS = {
    "plain 64": hopper("float16", 64),
    "plain 128": hopper("bfloat16", 128),
    "alibi, softcap, 80": hopper("float16", 80, bias=table.ALIBI, softcap=True),
    "relative, 96": hopper("bfloat16", 96, bias=table.RELATIVE),
    "bfloat16 bias, masked": hopper("bfloat16", 128, bias=table.DENSE_BFLOAT16, masked=True),
    "float32 bias, 256": hopper("float16", 256, bias=table.DENSE_FLOAT32),
    "split-KV, 192 by 128": hopper("bfloat16", 192, 128, split_kv=True),
    "split-KV, float16 bias, masked": hopper(
        "float16", 64, bias=table.DENSE_FLOAT16, masked=True, split_kv=True
    ),
    "positions, alibi": hopper("bfloat16", 128, bias=table.ALIBI, positions=True),
    "small tiles, 32": hopper("bfloat16", 32, small_tiles=True),
    "small tiles, split-KV": hopper("bfloat16", 128, split_kv=True, small_tiles=True),
    "small tiles, 64": hopper("float16", 64, small_tiles=True),
    "small tiles, 128, masked": hopper("bfloat16", 128, masked=True, small_tiles=True),
}
PORTABLE_VARIANTS = [
    (90, "bfloat16", 128, True),
    (90, "float16", 512, False),
    (90, "float32", 64, True),
    (90, "float32", 256, False),
    (80, "float16", 64, False),
    (80, "bfloat16", 128, False),
    (80, "bfloat16", 256, False),
    (80, "float16", 512, True),
    (80, "float32", 128, True),
    (80, "float32", 512, True),
]


@pytest.fixture(scope="module")
def compiler():
    """A process of its own, since Triton chooses between compiling and interpreting on import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()  # starts the process
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def slow_but(quick, cases):
    """`quick` holds indexes."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*case, marks=[] if n in quick else [pytest.mark.slow]) for n, case in enumerate(cases)
    ]


def tile_bytes(config):
    qk, v = sum(config.qk_widths), sum(config.v_widths)
    by_row = config.rows * (config.q_stages * qk + (v // config.store_passes if config.tma_store else 0))
    by_key = config.keys * (config.k_stages * qk + config.v_stages * v)
    bias = config.bias_stages * config.rows * config.keys * DENSE_BYTES.get(config.bias, 0)
    return 2 * (by_row + by_key) + bias


def matrix_instructions(ptx):
    return set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\S*", ptx))


def mbarrier_offsets(ptx):
    """In shared memory. PTX has each as a register plus a constant, or at offset 0 as that register alone."""
    added = dict(re.findall(r"add\.s32\s+(%r\d+), %r\d+, (\d+);", ptx))
    return [int(added.get(register, 0)) for register in re.findall(r"mbarrier\.init\S+ \[(%r\d+)\]", ptx)]


@pytest.mark.parametrize("name", slow_but((1, 10), HOPPER_VARIANTS))
def test_hopper(compiler, name):
    config = HOPPER_VARIANTS[name]
    kernel, *others = compiler(builds.build, HopperBackend, config, 90)
    assert len(others) == 2 * len(config.tile.heights) * config.masked + config.split_kv
    assert max(build.shared_bytes for build in (kernel, *others)) <= SHARED_BYTES[90]
    # This makes the arithmetic of the next test true of the kernels that are not compiled here.
    assert 0 <= kernel.shared_bytes - tile_bytes(config) <= BARRIER_BYTES
    assert min(mbarrier_offsets(kernel.ptx)) >= tile_bytes(config), "an mbarrier lies inside a tile"

    assert {found.split(".")[0] for found in matrix_instructions(kernel.ptx)} == {"wgmma"}
    copies = set(re.findall(r"cp\.async\.bulk\.tensor\.\dd\.(shared|global)", kernel.ptx))
    assert copies == ({"shared", "global"} if config.tma_store else {"shared"})

    # Where ptxas cannot prove that a wgmma's registers are left alone, it waits after each one.
    # The results stay right, and only its remarks show that the overlap is lost.
    log = compiler(builds.assembler_log, kernel.ptx)
    assert "Used" in log
    assert "serialized" not in log
    assert "wait is injected" not in log
    assert "setmaxnreg" not in log  # it remarks only on one that it ignores

    # However many consumers there are, there is one copy of each of the three loops, with its two waits.
    # One more wait is for the program's last PV.
    assert kernel.ptx.count("wgmma.wait_group") == 7
    if config.consumers == 2:  # and nothing in that copy is tied to the first warpgroup
        assert not re.search(r"\b(bar|barrier)\.\S+\s+0\b", kernel.ptx)
        assert kernel.ptx.count("%tid.x") == kernel.ptx.count("~128") + kernel.ptx.count(
            "own_barrier, %tid.x"
        )


def test_ptx_that_cannot_be_shared_is_an_error():
    with pytest.raises(RuntimeError, match="this Triton's PTX has nothing like"):
        share_consumer_code(HOPPER_VARIANTS["plain 64"], "mov.u32 %r1, %tid.x; barrier.sync 0, 128;")


@pytest.mark.slow
def test_every_hopper_configuration_fits():
    sizes = range(8, 257, 8)
    kinds = table.NO_BIAS, table.ALIBI, table.RELATIVE, *DENSE_BYTES
    flags = [(False, True)] * 5
    for request in itertools.product(["float16"], sizes, sizes, kinds, *flags):
        config = tuning.configure.__wrapped__(*request)
        assert sum(config.qk_widths) >= request[1] and sum(config.v_widths) >= request[2], request
        program_bytes = tile_bytes(config) + BARRIER_BYTES + RESERVED_BYTES
        assert config.programs_per_sm * program_bytes <= SM_BYTES, request


@pytest.mark.parametrize(("capability", "dtype", "width", "rich"), slow_but((2, 5), PORTABLE_VARIANTS))
def test_portable(compiler, capability, dtype, width, rich):
    variant = PortableVariant(dtype, width, rich, capability)
    kernel, *others = compiler(builds.build, PortableBackend, variant, capability)
    assert f".target sm_{capability}" in kernel.ptx
    assert max(build.shared_bytes for build in (kernel, *others)) <= SHARED_BYTES[capability]

    used = matrix_instructions(kernel.ptx)
    if dtype == "float32":
        assert "tf32" not in kernel.ptx
        assert bool(used) == (variant.settings.precision == "bf16x6")
    else:
        assert used
    operands = ".f16.f16" if dtype == "float16" else ".bf16.bf16"
    assert all(f".f32{operands}" in found for found in used), "sums must be taken in float32"


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "rich", "rows"),
    slow_but(
        (1,),
        [
            (80, "float16", 64, True, 4),
            (90, "bfloat16", 128, False, 4),
            (80, "bfloat16", 128, True, 4),
            (80, "bfloat16", 256, True, 4),
            (80, "float32", 128, False, 1),
        ],
    ),
)
def test_decode(compiler, capability, dtype, width, rich, rows):
    variant = DecodeVariant(dtype, width, rich, decode_tuning.UNSET)
    variant = DecodeBackend(torch.device("cpu"), capability)._configured(variant, rows)
    kernel, *others = compiler(builds.build, DecodeBackend, variant, capability)
    assert max(build.shared_bytes for build in (kernel, *others)) <= SHARED_BYTES[capability]
    assert matrix_instructions(kernel.ptx) and "tf32" not in kernel.ptx
    assert ("cp.async.cg" in kernel.ptx) == (dtype != "float32"), "keys must load ahead of their use"
    if variant.settings.prefix_rows:  # the merge would otherwise have no promise that `kernel` has ended
        assert ("griddepcontrol.wait" in others[-2].ptx) == (capability >= 90)


@pytest.mark.parametrize(
    ("capability", "width", "rows", "features"),
    slow_but(
        (0,),
        [
            (80, 128, 4, {"fp8": True, "full_width": True}),
            (89, 256, 4, {"fp8": True, "rich": True}),
            *(
                (100, width, 64, {"fp8": True, "rich": True, "sparse": True, "dtype": dtype})
                for width in (64, 128)
                for dtype in ("bfloat16", "float32")
            ),
            (86, 128, 4, {"sparse": True, "positions": True, "rich": True}),
            (120, 128, 4, {"listed": True, "probs": True}),
            *(
                (gpu, 512, 16, {"latent": True, "tail": 64, "fp8": fp8, "full_width": fp8})
                for gpu in (80, 90)
                for fp8 in (False, True)
            ),
            (80, 512, 128, {"latent": True, "tail": 64, "fp8": True, "listed": True}),
            (80, 512, 4, {"fp8": True}),
        ],
    ),
    ids=lambda value: "+".join(name for name in value if value[name]) if isinstance(value, dict) else None,
)
def test_decode_over_each_stored_form(compiler, capability, width, rows, features):
    variant = DecodeVariant("bfloat16", width, False, decode_tuning.UNSET)._replace(**features)
    variant = DecodeBackend(torch.device("cpu"), capability)._configured(variant, rows)
    kernels = compiler(builds.build, DecodeBackend, variant, capability)
    assert max(build.shared_bytes for build in kernels) <= SHARED_BYTES[capability]
    assert max(build.tensor_columns for build in kernels) <= TENSOR_COLUMNS.get(capability, 0)
    assert ("e4m3" in kernels[0].ptx) == (variant.fp8 and capability >= 89)
    assert not any("e4m3" in found for found in matrix_instructions(kernels[0].ptx)), "fp8 sums lose bits"


@pytest.mark.parametrize(
    "features",
    slow_but(
        (0,),
        [
            {"latent": True, "tail": 64},
            {"latent": True, "tail": 64, "fp8": True, "listed": True, "rich": True, "positions": True},
            {},
        ],
    ),
    ids="+".join,
)
def test_wide(compiler, features):
    variant = DecodeVariant("bfloat16", 512, False, wide.configure(128))._replace(**features)
    kernel, *_ = compiler(builds.build, wide.WideBackend, variant, 90)
    assert kernel.shared_bytes <= SHARED_BYTES[90]
    assert min(mbarrier_offsets(kernel.ptx)) > 0, "an mbarrier lies inside a tile"
    assert "cp.async.cg" in kernel.ptx and "cp.async.ca" not in kernel.ptx, "each copy must take 16 bytes"
    log = compiler(builds.assembler_log, kernel.ptx)
    assert "Used" in log and "serialized" not in log and "wait is injected" not in log


# The common variants that need the most memory, as (back end, dtype, width, rows for each key head). All are
# rich. float16 needs what bfloat16 does.
LARGEST = [
    ("decode", "float32", 128, 128),
    ("decode", "bfloat16", 128, 1),
    ("portable", "float32", 128, None),
    ("portable", "float32", 64, None),
    ("portable", "bfloat16", 128, None),
    ("portable", "bfloat16", 64, None),
]
# How much tensor memory Triton takes is harder to foresee, so sm_100 gets every tile shape.
OTHER_TILES = [
    ("decode", "float32", 64, 128),
    ("decode", "float32", 128, 1),
    ("decode", "float32", 64, 1),
    ("decode", "bfloat16", 128, 128),
    ("decode", "bfloat16", 64, 128),
    ("decode", "bfloat16", 64, 1),
]


@pytest.mark.parametrize(
    ("capability", "name", "dtype", "width", "rows"),
    slow_but(
        (0,),
        [(100, *case) for case in LARGEST + OTHER_TILES]
        + [(capability, *case) for capability in (120, 86, 89, 80, 90) for case in LARGEST],
    ),
)
def test_the_common_variants_fit_each_gpu(compiler, capability, name, dtype, width, rows):
    if name == "portable":
        backend, variant = PortableBackend, PortableVariant(dtype, width, True, capability)
    else:
        backend, variant = DecodeBackend, DecodeVariant(dtype, width, True, decode_tuning.UNSET)
        variant = backend(torch.device("cpu"), capability)._configured(variant, rows)
    assert variant in backend(torch.device("cpu"), capability).common_variants()

    kernels = compiler(builds.build, backend, variant, capability)
    for build in kernels:
        assert f".target sm_{capability}" in build.ptx
        assert build.shared_bytes <= SHARED_BYTES[capability]
        assert build.tensor_columns <= TENSOR_COLUMNS.get(capability, 0)


def test_a_kernel_has_the_same_name_on_disk_in_every_process(compiler):
    keys = compiler(builds.cache_keys, HopperBackend)
    assert keys == builds.cache_keys(HopperBackend)
    assert len(set(keys)) == len(keys)


def test_that_name_changes_with_any_module_of_the_package(tmp_path, monkeypatch):
    """Otherwise an upgrade could load the binaries of older source."""
    package = Path(attnd_kernels.__file__).parent
    copy = shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    digest = gpu_compiler.source_digest.__wrapped__
    digests = [gpu_compiler.source_digest()]
    assert digest(copy) == digests[0]
    (copy / "backends" / "another").mkdir()
    for file in [*copy.rglob("*.py"), copy / "backends" / "another" / "kernel.py"]:
        with file.open("a") as source:
            source.write("#")
        digests.append(digest(copy))
    assert len(set(digests)) == len(digests) > 50

    keys = builds.cache_keys(HopperBackend)
    monkeypatch.setattr(gpu_compiler, "source_digest", lambda: digests[-1])
    assert not set(keys) & set(builds.cache_keys(HopperBackend))
