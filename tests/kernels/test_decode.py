"""What only the decode kernel does: spread launches, shared prefixes, listed keys, and its own append."""

import numpy as np
import pytest
import torch

from attnd_kernels.appends import Append, NewTokens
from attnd_kernels.backends.decode import records, tuning
from attnd_kernels.backends.decode.backend import DecodeBackend
from attnd_kernels.backends.gpu import staging
from attnd_kernels.decode_steps import step_kind
from attnd_kernels.dispatch import Dispatcher, gpu_backends
from attnd_kernels.eager import describe, dispatcher_for
from attnd_kernels.pages import PAGE_TOKENS, as_bits
from attnd_kernels.spec.cached import check_cached
from attnd_kernels.spec.kv_layout import FP8
from tests.kernels import jobs
from tests.kernels.draws import MIXES, Draw
from tests.kernels.paging import DECODE, OverPages, paged_job
from tests.kernels.targets import assert_accurate, param

pytestmark = pytest.mark.parametrize("target", [param(DECODE)])
each_storage = pytest.mark.parametrize("storage", [None, FP8])
HALF = DECODE.dtypes[-1]
SPLIT = 256 if DECODE.interpreted else tuning.Settings._field_defaults["split_keys"]


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    usual = tuning.configure
    if DECODE.interpreted:
        monkeypatch.setattr(tuning, "configure", lambda *request: usual(*request)._replace(split_keys=SPLIT))


def launched(batch):
    """Runs the jobs together, and returns their launch."""
    backend = dispatcher_for(batch[0].inputs["q"].device)._backends["decode"]
    backend.launch(launch := backend.upload(batch))
    return launch


def planned(lengths, fp8=False):
    """The plan for steps of 32/8 heads on 132 SMs: a job for each, with pages of its own."""
    settings = tuning.configure("bfloat16", 128, 4, 90, fp8)._replace(split_keys=2048, prefix_rows=0)
    recorder = records.Recorder(32, 4, settings, 132, 4)
    steps = [[(recorder.outline((1, n, n - 1, -1, n, 1, 0, 0)), bytes(92))] for n in lengths]
    return records.make_plan(steps, settings, 132)


@each_storage
@pytest.mark.parametrize(
    ("splits", "options"),
    [(0.7, {}), (4.3, {"bias": "alibi"}), (2.5, {"mask": "b:400,0,3", "softcap": 9.0})],
    ids=["whole", "split", "window"],
)
@pytest.mark.parametrize("tiles", [1, 3])
@pytest.mark.sampled(3)
def test_a_spread_launch_has_the_bits_of_whole_splits(target, storage, splits, options, tiles, monkeypatch):
    draw, lengths = Draw(0, target.device), [int(splits * SPLIT), 0, 5]
    request = draw.qkv(HALF, batch=3, heads=2, kv_heads=1, sq=2, sk=lengths[0], dim=128) | options
    request |= {"kv_lens": lengths, "return_lse": True, "sink_logits": draw.normal(2)}
    assert_spreading_keeps_the_bits(target, request, tiles, monkeypatch, storage)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
@pytest.mark.parametrize("softcap", [0.0, 9.0], ids=["plain", "rich"])
def test_spreading_keeps_the_bits_at_every_width(target, dtype, dim, softcap, monkeypatch):
    request = Draw(0, "cuda").qkv(dtype, heads=8, kv_heads=2, sq=1, sk=5 * SPLIT + 70, dim=dim)
    request |= {"softcap": softcap, "return_lse": True}
    assert_spreading_keeps_the_bits(target, request, 3, monkeypatch)


@pytest.mark.parametrize("case", ["sparse", "two tiles of rows"])
def test_a_spread_launch_accounts_for_the_key_tiles_that_it_skips(target, case, monkeypatch):
    draw, keys = Draw(0, target.device), 2 * SPLIT + 70
    if case == "sparse":
        request = draw.qkv(HALF, heads=2, kv_heads=1, sq=1, sk=keys, dim=128)
        request["key_ranges"] = torch.tensor([[[70, 130], [SPLIT + 200, keys - 80]]], device=target.device)
    else:  # the earlier rows see fewer
        request = draw.qkv(HALF, heads=1, kv_heads=1, sq=60, sk=keys, dim=256) | {"mask": "b"}
    assert_spreading_keeps_the_bits(target, request, 3, monkeypatch)


def poisoned(backend, floats):
    return torch.full((floats,), torch.nan, device=backend._device)


def assert_spreading_keeps_the_bits(target, request, tiles, monkeypatch, storage=None):
    monkeypatch.setattr(DecodeBackend, "_scratch_for_one_launch", poisoned)
    whole, spread = (paged_job(target, request, storage=storage) for _ in range(2))
    for job, each in (whole, 0), (spread, tiles):
        monkeypatch.setattr(records, "_spread", lambda *_, each=each: each)
        assert launched([job]).spread == each
    jobs.assert_same_bits(whole, spread)


@pytest.mark.parametrize(("batch", "spread"), [(1, 1), (4, 4), (8, 8), (16, 0), (200, 0)])
def test_only_a_small_launch_is_spread(target, batch, spread):
    assert planned([2048] * batch).spread == spread


def test_one_long_sequence_among_short_ones_is_spread(target):
    """No span fits them all in one wave."""
    assert planned([2048] + [128] * 59).spread == 5


@pytest.mark.parametrize(
    ("lengths", "fp8", "per_sm"),
    [
        ([131072], True, 2),
        ([8192] * 9, False, 3),
        ([8192] * 13, False, 2),
        ([8192] * 26, True, 3),
        ([512] * 256, False, 3),
    ],
    ids=["one wave", "288 programs", "416 programs", "fp8", "short programs"],
)
def test_the_programs_on_an_sm_suit_the_last_wave(target, lengths, fp8, per_sm):
    assert planned(lengths, fp8).per_sm == per_sm


def test_every_split_is_planned_once_and_the_short_ones_last(target):
    lengths = [4500, 700, 2048, 6000] * 9
    work = np.frombuffer(planned(lengths).work, np.int32).reshape(-1, records.ENTRY_FIELDS)
    found = [(job, index - first) for index, (job, _, first, _) in enumerate(work.tolist())]
    assert sorted(found) == [
        (job, n) for job, keys in enumerate(lengths) for n in range(8 * -(-keys // 2048))
    ]
    keys = [min(lengths[job] - program // 8 * 2048, 2048) for job, program in found]
    assert keys == sorted(keys, reverse=True)


def test_the_fetch_kernel_copies_whole_vectors_and_no_more(target):
    backend = dispatcher_for(torch.device(target.device))._backends["decode"]
    backend._fetch_kernel.load(torch.device(target.device, 0))
    source = torch.arange(1, 1025, dtype=torch.int32)
    source, copy = (
        source.pin_memory() if target.compiled else source,
        source.new_zeros(1024, device=target.device),
    )
    backend.fetch(copy.data_ptr(), source.data_ptr(), 4 * 601, 0)
    assert copy.tolist() == [*range(1, 605), *[0] * 420]


@pytest.mark.gpu
def test_launches_in_a_row_keep_their_own_tables(target, monkeypatch):
    """They go round a small ring, but not while the device has yet to fetch from it."""
    monkeypatch.setattr(staging, "SEGMENT_BYTES", 1 << 14)
    monkeypatch.setattr(staging, "_rings", {})
    requests = [
        Draw(n, "cuda").qkv(HALF, heads=4, kv_heads=1, sq=1, sk=900 + 150 * n, dim=128) for n in range(8)
    ]
    wanted = [assert_accurate(OverPages(target), request)["out"] for request in requests]
    steps, outs = [paged_job(target, request) for request in requests], []
    torch.cuda._sleep(20_000_000)  # cycles: the queue fills before it starts
    for step in steps * 12:
        step.outputs["out"].zero_()
        jobs.run([step])
        outs.append(step.outputs["out"].clone())
    assert all(torch.equal(*pair) for pair in zip(outs, wanted * 12, strict=True))


@each_storage
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.sampled(2)
def test_forks_read_shared_pages_together_and_keep_their_bits(target, storage, dim, monkeypatch):
    """Six forks of one split, three of which share one more; a window that hides them; and a stranger."""
    monkeypatch.setattr(records, "_spread", lambda *_: 0)
    monkeypatch.setattr(records, "LEAST_SPARED_WAVES", 0)
    draw, shared = Draw(1, target.device), [2, 2, 2, 1, 1, 1, 1, 0]
    lengths = [max(splits, 1) * SPLIT + draw.randint(2, 60) for splits in shared]
    heads, kv_heads = (3, 1) if target.interpreted else (6, 2)
    request = draw.qkv(HALF, batch=8, heads=heads, kv_heads=kv_heads, sq=2, sk=max(lengths), dim=dim)
    for index, splits in enumerate(shared):
        for name in "kv":
            request[name][index, :, : splits * SPLIT] = request[name][0, :, : splits * SPLIT]
    paged = paged_job(target, request | {"kv_lens": lengths}, storage=storage).paged
    forked = [table.copy() for table in paged.tables]
    for table, splits in zip(forked, shared, strict=True):
        table[: splits * SPLIT // PAGE_TOKENS] = paged.tables[0][: splits * SPLIT // PAGE_TOKENS]

    def steps(tables):
        for index, length in enumerate(lengths):
            inputs = {"q": request["q"][index, None]}
            options = {
                "mask": "b:100,0" if index == 6 else "b",
                "scale": 0.1 + index / 100,
                "return_lse": True,
            }
            cached = check_cached(describe(inputs), 1, bias="alibi" if index % 2 else None, **options)
            problem, its_pages = (
                cached.over(paged.pages.shape, [length]),
                paged._replace(tables=[tables[index]]),
            )
            yield dispatcher_for(request["q"].device).prepare(problem, inputs, "decode", its_pages)

    copies, forks = list(steps(paged.tables)), list(steps(forked))
    unshared, sharing = launched(copies), launched(forks)
    assert unshared.prefix_count == 0
    tile = forks[0].variant.settings.prefix_rows
    assert sharing.prefix_count == kv_heads * (-(-36 // tile) + 1), "36 rows on one split, and 18 on another"
    assert unshared.work_count - sharing.work_count == kv_heads * sum(shared[:6])
    for copy, fork in zip(copies, forks, strict=True):
        if target.interpreted:  # NumPy's products round a row differently in another place or tile
            torch.testing.assert_close(copy.outputs, fork.outputs, rtol=1e-3, atol=1e-4)
        else:
            jobs.assert_same_bits(copy, fork)


@pytest.mark.gpu
@each_storage
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_forks_have_the_bits_of_each_alone(target, storage, dtype):
    """Alone, a fork's launch is spread. Together, they take the prefix kernel, whole splits and the merge."""
    draw, shared = Draw(3, "cuda"), 2 * SPLIT
    request = draw.qkv(dtype, heads=8, kv_heads=2, sq=70, sk=shared + 70, dim=128)
    paged = paged_job(target, request | {"q": request["q"][:, :, :1]}, storage=storage).paged

    def fork(n):
        inputs = {"q": 3 * request["q"][:, :, n, None]}
        problem = check_cached(describe(inputs), 1, return_lse=True).over(paged.pages.shape, [shared + n + 1])
        return dispatcher_for(inputs["q"].device).prepare(problem, inputs, "decode", paged)

    alone, together = ([fork(n) for n in range(70)] for _ in range(2))
    assert all(launched([job]).spread for job in alone)
    assert launched(together).prefix_count
    for job, other in zip(alone, together, strict=True):
        jobs.assert_same_bits(job, other)


@pytest.mark.gpu
@pytest.mark.parametrize("repeats", [1, 1000], ids=["the forks end last", "the stranger ends last"])
def test_the_merge_waits_for_both_kernels_of_a_launch_with_forks(target, repeats, monkeypatch):
    """They overlap. The stranger's table repeats the forks' pages backwards, and its splits grow with it."""
    monkeypatch.setattr(DecodeBackend, "_scratch_for_one_launch", poisoned)
    request = Draw(4, "cuda").qkv(HALF, heads=8, kv_heads=2, sq=100, sk=SPLIT + PAGE_TOKENS, dim=128)
    paged = paged_job(target, request | {"q": request["q"][:, :, :1]}).paged
    tables = paged.tables * 99 + [np.tile(paged.tables[0][::-1], repeats)]
    inputs = {"q": request["q"].transpose(0, 2).contiguous()}
    lengths = [len(table) * PAGE_TOKENS for table in tables]
    problem = check_cached(describe(inputs), 100).over(paged.pages.shape, lengths)
    dispatcher, batch = dispatcher_for(inputs["q"].device), paged._replace(tables=tables)
    shared, unshared = (dispatcher.prepare(problem, inputs, "decode", batch) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(records, "_worth_sharing", lambda *_: [])
        launched([unshared])
    for _ in range(20):
        assert launched([shared]).prefix_count
        jobs.assert_same_bits(shared, unshared)


@pytest.mark.parametrize(
    ("names", "seed"),
    [(names, seed) for names in MIXES if "key_indices" in names for seed in range(4)],
    ids=lambda value: str(len(value)) if isinstance(value, tuple) else None,
)
@pytest.mark.sampled(2)
def test_listed_keys_with_no_cache(target, names, seed):
    with_probs = target._replace(probs=True)
    request = Draw(seed, target.device).sparse_request(
        with_probs, names, longest=20 if target.interpreted else 90
    )
    assert_accurate(target, request | {"return_probs": bool(seed % 2)})


@pytest.mark.parametrize("heads", [1, 2, 40], ids=["one list", "for each key head", "for each head"])
def test_long_lists_of_many_heads(target, heads):
    draw = Draw(0, target.device)
    request = draw.qkv(HALF, heads=40, kv_heads=2, sq=1 if heads == 40 else 2, sk=900, dim=16)
    request["key_indices"] = draw.integers(
        -9, 909, 1, heads, request["q"].shape[2], 70 if heads == 40 else 600
    )
    assert_accurate(target, request | {"mask": "b", "return_lse": True})


@pytest.mark.gpu
def test_listed_keys_in_a_cuda_graph(target):
    draw = Draw(0, "cuda")
    request = draw.qkv(HALF, sq=3, sk=900) | {"key_indices": draw.integers(0, 900, 1, 1, 3, 600)}
    target.attention(**request)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = target.attention(**request)
    request["key_indices"].copy_(draw.integers(0, 900, 1, 1, 3, 600))
    wanted = target.attention(**request)
    graph.replay()
    assert torch.equal(out, wanted)


@each_storage
@pytest.mark.parametrize(
    ("dim", "v_from_k", "heads"),
    [(128, None, 4), (24, None, 4), (576, 512, 4), (576, 512, 16), (512, None, 16)],
)
@pytest.mark.parametrize("mask", ["b", "t"])
@pytest.mark.sampled(2)
def test_a_step_appends_what_an_append_would(target, storage, dim, v_from_k, heads, mask):
    """Under "t", the rows see none of the new tokens. On Hopper, `wide` takes most of the widest heads."""
    device, length, new = torch.device(target.device), SPLIT + 2, 3
    request = Draw(2, target.device).qkv(HALF, heads=heads, kv_heads=2, sq=new, sk=length, dim=dim)
    request["k"][0, 0, -1, 1] = torch.inf
    options = {"mask": mask, "scale": 0.1} | ({"v_from_k": v_from_k} if v_from_k else {})
    request = {name: x for name, x in request.items() if name != "v" or not v_from_k}
    fastest = target._replace(name=None) if target.compiled else target
    general = paged_job(fastest, request | options, storage=storage)
    jobs.run([dispatcher_for(request["q"].device).compile(general)])
    pages, (table,), where = *general.paged[:2], np.arange(length - new, length)
    for part in pages.parts:
        pages.write(part, table, where, torch.zeros_like(as_bits(pages.read(part, table, where))))

    step = {name: x[:, :, -new:].contiguous() for name, x in request.items()}
    tensors = step | {"out": torch.zeros_like(general.outputs["out"])}
    memory = torch.cat([x.view(torch.uint8).flatten() for x in tensors.values()])
    offsets = dict(zip(tensors, np.cumsum([0, *(x.nbytes for x in tensors.values())]).tolist(), strict=False))
    dispatcher = dispatcher_for(device) if target.compiled else Dispatcher(device, gpu_backends(device, 0))
    kind = step_kind(dispatcher, check_cached(describe(step), 1, **options), pages, describe(step), memory)
    places = records.PLACES.pack(*(offsets.get(name, 0) for name in ("q", "k", "v", "out", "lse")))
    kind.job.records.append((kind.over(length)[0], places + general.paged.kernel_table(0, length)))
    dispatcher.run([dispatcher.compile(kind.job)])

    tokens = NewTokens(pages, jobs.checked(step | options)[0], step["k"], step.get("v"))
    assert Append(tokens, 0, table, length - new, new).is_in_place()
    assert torch.equal(memory[offsets["out"] :], general.outputs["out"].view(torch.uint8).flatten())
