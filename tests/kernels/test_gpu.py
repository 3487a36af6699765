"""What shows only on a real GPU: sizes past CUDA's limits, stray reads, streams and graphs."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

from attnd_kernels import reference
from attnd_kernels.backends.gpu import staging
from attnd_kernels.backends.gpu.launch import CACHED_PLANS
from tests.kernels.draws import Draw
from tests.kernels.fences import fenced
from tests.kernels.jobs import prepare, run
from tests.kernels.targets import BF16, F32, F64, HOPPER, PORTABLE, assert_accurate, param

pytestmark = pytest.mark.gpu
each_gpu_target = pytest.mark.parametrize("target", [param(PORTABLE), param(HOPPER)])

DEVICE = "cuda"
DIM = 128  # in bfloat16, like the other tests, so that these need no kernels of their own


@pytest.fixture(autouse=True)
def memory_returned():
    """Other processes share the GPU."""
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def normal(*shape):
    return torch.randn(shape, dtype=BF16, device=DEVICE)


def integers(stop, *shape):
    return torch.randint(stop, shape, dtype=torch.int32, device=DEVICE)


def qkv(batch, heads, kv_heads, sq, sk):
    return {"q": normal(batch, heads, sq, DIM)} | {name: normal(batch, kv_heads, sk, DIM) for name in "kv"}


def requests():
    """One for each way that a kernel reads or writes. No length is whole tiles, and no tensor is copied."""
    found = {
        "one row, one key": qkv(1, 1, 1, 1, 1),
        "split keys": qkv(2, 8, 2, 3, 5003) | {"mask": "b"},
        "split keys, many rows": qkv(2, 8, 2, 27, 5003) | {"mask": "b"},
    }
    for tiles, sizes in ("small", (301, 336, (40, 21))), ("large", (1101, 1136, (140, 75))):
        found |= {f"{name}, in hopper's {tiles} tiles": its for name, its in of_size(*sizes).items()}
    return {name: request | {"return_lse": True} for name, request in found.items()}


def of_size(sq, sk, block_size):
    return {
        "causal": qkv(2, 4, 2, sq, sk) | {"mask": "b"},
        "rows that see nothing": qkv(2, 4, 2, sq, 45) | {"mask": "b:20,0"},
        "padding": qkv(3, 4, 2, sq, sk) | {"mask": "b", "q_lens": [sq, 17, sq], "kv_lens": [0, 100, sk]},
        "alibi": qkv(2, 4, 2, sq, sk) | {"alibi_slopes": torch.rand(2, 4, device=DEVICE) / 8},
        "dense bias": qkv(2, 4, 2, sq, sk) | {"bias_values": normal(2, 4, sq, sk)},
        "mask values": qkv(2, 4, 2, sq, sk) | {"mask_values": normal(2, 1, sq, sk) > 0},
        "key ranges": qkv(2, 4, 2, sq, sk) | {"key_ranges": integers(sk, 2, 2, sq, 2, 2)},
        "block mask": qkv(2, 4, 2, sq, sk) | {"block_mask": normal(4, 8, 16) > 0, "block_size": block_size},
        "positions": qkv(2, 4, 2, sq, sk) | {"mask": "b:90,0", "token_positions": integers(sk, 2, sq + 3)},
    }


def assert_right(out, **request):
    exact, plain = reference.attention(**request), reference.attention(**request, plain=True)
    error, bound = float((out - exact).abs().max()), reference.error_bound(exact, plain, BF16)
    assert error <= bound, f"off by {error:.2e}, past {bound:.2e}"


def assert_same_bits(results, wanted, name):
    assert all(torch.equal(*pair) for pair in zip(results, wanted, strict=True)), f"{name}: the bits differ"


def isolated(function, *arguments):
    """In a new process: a CUDA fault here would otherwise fail every later test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


@each_gpu_target
def test_a_batch_of_65536(target):
    """One more than a grid's second and third axes hold."""
    tensors = qkv(65536, 2, 1, 3, 5)
    out = target.attention(**tensors, mask="b")
    # The reference loops over sequences, so it gets them as heads.
    assert_right(out.flatten(0, 1)[None], **{n: x.flatten(0, 1)[None] for n, x in tensors.items()}, mask="b")


@each_gpu_target
def test_offsets_past_2_to_the_31(target):
    """Each axis in turn is the outermost, so that its index times its stride is what would overflow."""
    many, few, length = 1100, 64, 256
    memory = {name: normal(many * few * length * DIM) for name in "qkv"}
    assert (length - 8) * many * few * DIM > 2**31
    for order, shape, options in [
        ("bhsd", (many, few, length), {}),
        ("hbsd", (many, few, length), {}),
        ("sbhd", (length, many, few), {}),
        ("bshd", (many, length, few), {"layout": "thd", "q_lens": [length] * many}),
    ]:
        tensors = {name: x.view(*shape, DIM) for name, x in memory.items()}
        sent = {name: x.flatten(0, 1) if options else x for name, x in tensors.items()}
        tensors["out"] = target.attention(**sent, **{"layout": order, "mask": "t"} | options).view(
            *shape, DIM
        )
        for end in slice(2), slice(-2, None):
            corner = {n: x.permute(*map(order.index, "bhsd"))[end, end].clone() for n, x in tensors.items()}
            assert_right(**corner, mask="t")
        del tensors


@each_gpu_target
def test_bias_offsets_past_2_to_the_31(target):
    memory = normal(34 * 8192 * 8192)
    for batch, heads, length in (34, 1, 8192), (1, 34, 8192), (1, 1, 47616):
        bias = memory[: batch * heads * length**2].view(batch, heads, length, length)
        q, k, v = qkv(batch, heads, heads, length, length).values()
        out = target.attention(q=q, k=k, v=v, bias_values=bias)
        assert bias[-1, -1, -200:].storage_offset() > 2**31
        for plane, rows in ((0, 0), slice(200)), ((-1, -1), slice(-200, None)):
            part = {"q": q[plane][rows], "k": k[plane], "v": v[plane], "bias_values": bias[plane][rows]}
            assert_right(out[plane][rows], **part)


def run_between_fences(target):
    for name, request in requests().items():
        wanted = target.attention(**request)
        for at_end in True, False:
            print(name, "at the end" if at_end else "at the start", flush=True)  # a fault names nothing
            moved = {n: fenced(x, at_end) if torch.is_tensor(x) else x for n, x in request.items()}
            assert_same_bits(target.attention(**moved), wanted, name)


@each_gpu_target
def test_nothing_outside_a_tensor_is_read(target):
    isolated(run_between_fences, target)


@each_gpu_target
def test_outputs_are_written_whole(target):
    for name, request in requests().items():
        wanted = assert_accurate(target, request).values()
        torch.use_deterministic_algorithms(True, warn_only=True)  # all new memory then holds NaN
        try:
            assert request["q"].new_empty(8).isnan().all()
            results = target.attention(**request)
        finally:
            torch.use_deterministic_algorithms(False)
        assert_same_bits(results, wanted, name)


@each_gpu_target
def test_every_launch_gives_the_same_bits(target):
    """With many more tiles than SMs, which one takes which differs from launch to launch."""
    crowded = qkv(4, 16, 4, 1500, 1500) | {"mask": "t", "return_lse": True}
    for name, request in (requests() | {"crowded": crowded}).items():
        wanted = assert_accurate(target, request).values()
        for results in [target.attention(**request) for _ in range(20)]:
            assert_same_bits(results, wanted, name)


@each_gpu_target
@pytest.mark.parametrize("shape", [(2, 16, 4, 1500, 1500), (2, 8, 2, 3, 5003)], ids=["long", "split keys"])
def test_two_streams_at_once(target, shape):
    """The requests are alike, so the streams would share a plan and its counter if anything could."""
    pair = [qkv(*shape) | {"mask": "b", "return_lse": True} for _ in range(2)]
    wanted = [assert_accurate(target, request).values() for request in pair]
    streams, results = [torch.cuda.Stream() for _ in pair], []
    for _ in range(2):  # the first round allocates, which can make one stream wait for the other
        results.clear()
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)  # cycles: both queues fill before either starts
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for _ in range(20):
            for n, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    results.append((n, target.attention(**pair[n])))
        torch.cuda.synchronize()
        for n, result in results:
            assert_same_bits(result, wanted[n], f"stream {n}")


@each_gpu_target
@pytest.mark.parametrize("behind", [False, True], ids=["idle device", "busy device"])
def test_batches_in_a_row_keep_their_own_tables(target, behind, monkeypatch):
    """They go round a small ring, but not while the device has yet to copy from it."""
    monkeypatch.setattr(staging, "SEGMENT_BYTES", 2048)
    monkeypatch.setattr(staging, "_rings", {})
    batches = [[qkv(1, 4, 2, 100 + n, sk) | {"mask": "b"} for sk in (50 + n, 300)] for n in range(12)]
    wanted = [[target.attention(**request) for request in batch] for batch in batches]
    jobs = [[prepare(target, request) for request in batch] for batch in batches]
    if behind:
        torch.cuda._sleep(200_000_000)
    for batch in jobs:
        run(batch)
        if not behind:
            torch.cuda.synchronize()
    for n, batch in enumerate(jobs):
        assert_same_bits([job.outputs["out"] for job in batch], wanted[n], f"batch {n}")


def call_from_new_threads(target):
    """Each has no CUDA context, and may get the id of the last."""
    for sq in range(100, 104):
        request = qkv(1, 4, 2, sq, 300) | {"mask": "b"}
        with ThreadPoolExecutor(1) as pool:
            assert_right(pool.submit(target.attention, **request).result(), **request)


@each_gpu_target
def test_new_threads(target):
    isolated(call_from_new_threads, target)


def capture_and_replay(target, planned):
    captured, stream = [], torch.cuda.Stream()
    for name, request in requests().items():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream if planned else torch.cuda.current_stream()):
            target.attention(**request)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            captured.append((name, request, graph, target.attention(**request)))

    for _ in range(2):
        # Pushes the graphs' plans out of the cache, and reuses any memory that they let go of.
        for sq in range(1, CACHED_PLANS + 10):
            target.attention(**qkv(2, 4, 2, 3 * sq, 50))
        for on in stream, torch.cuda.current_stream():
            with torch.cuda.stream(on):
                for _ in range(staging.SEGMENTS + 1):
                    staging.ring_for(request["q"].device, on.cuda_stream).send(bytes(staging.SEGMENT_BYTES))
        torch.cuda.synchronize()
        for name, request, graph, results in captured:
            for tensor in "qkv":
                request[tensor].normal_()
            for tensor in request.keys() & {"key_ranges", "block_mask"}:  # their tile lists are built anew
                request[tensor].copy_(request[tensor].roll(1, 1))
            graph.replay()
            assert_same_bits(results, assert_accurate(target, request).values(), name)


@each_gpu_target
@pytest.mark.parametrize("planned", [True, False], ids=["warmed on its stream", "warmed on another"])
def test_a_graph_replays_with_new_inputs(target, planned):
    isolated(capture_and_replay, target, planned)


@pytest.mark.parametrize("target", [param(HOPPER)])
def test_graphs_that_share_a_plan_replay_at_once(target):
    pair = [qkv(2, 16, 4, 1500, 1500) | {"mask": "b"} for _ in range(2)]
    streams, graphs = [torch.cuda.Stream() for _ in pair], [torch.cuda.CUDAGraph() for _ in pair]
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        wanted = [target.attention(**request) for request in pair]
    results = []
    for graph, request in zip(graphs, pair, strict=True):
        with torch.cuda.graph(graph, stream=streams[0]):
            results.append([target.attention(**request) for _ in range(10)])
    for _ in range(3):
        for out in results[0] + results[1]:
            out.zero_()
        torch.cuda._sleep(50_000_000)
        for graph, stream in zip(graphs, streams, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for n in range(2):
            assert_same_bits(results[n], [wanted[n]] * 10, f"graph {n}")


@each_gpu_target
def test_a_mask_of_rows_takes_no_memory_for_each_key(target):
    tensors, visible = qkv(1, 1, 1, 65536, 65536), normal(65536, 1) > 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = target.attention(**tensors, mask_values=visible)
    assert torch.cuda.max_memory_allocated() - before < 100 << 20  # a bit for each pair would be 512 MB
    assert_right(out[:, :, -200:], **tensors | {"q": tensors["q"][:, :, -200:]}, mask_values=visible[-200:])


@each_gpu_target
@pytest.mark.parametrize("name", ["key_ranges", "block_mask"])
def test_a_sparse_mask_on_115200_tokens_takes_no_memory_for_each_pair(target, name):
    tokens, size = 115200, 128
    tensors, stop = qkv(1, 1, 1, tokens, tokens), torch.arange(1, tokens + 1, device=DEVICE)
    if name == "key_ranges":
        mask, options = torch.stack([stop - 3000, stop], 1)[:, None], {}
    else:
        mask, options = normal(tokens // size, tokens // size) > 1.3, {"block_size": size}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = target.attention(**tensors, **{name: mask}, **options)
    assert torch.cuda.max_memory_allocated() - before < 100 << 20  # a bit for each pair would be 1.6 GB
    last = {"q": tensors["q"][:, :, -size:], name: mask[-1 if options else -size :]}
    assert_right(out[:, :, -size:], **tensors | last, **options)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("rows", "keys"), [(1, 30000), (35, 8000), (257, 8000), (257, 30000)])
def test_float32_roundings_do_not_add_up_over_many_keys(rows, keys, dim):
    request = Draw(0, DEVICE).qkv(F32, batch=1, heads=2, kv_heads=2, sq=rows, sk=keys, dim=dim)
    assert_accurate(PORTABLE, request | {"v": request["v"] + 3}, strict=True)


def test_float64_comes_back_to_the_gpu():
    draw = Draw(0, DEVICE)
    request = draw.qkv(F64, batch=2, heads=4, kv_heads=2, sq=70, sk=90, dim=64)
    request |= {"bias_values": draw.normal(4, 70, 90, dtype=F64), "mask_values": draw.normal(70, 90) > -1}
    request |= {"mask": "b", "return_lse": True, "return_probs": True}
    results = assert_accurate(PORTABLE._replace(name=None), request)
    assert [(x.device.type, x.dtype) for x in results.values()] == [(DEVICE, F64)] * 3
