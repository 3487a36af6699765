"""`attention` and `merge` as PyTorch operators: checked, compiled, exported, and on `meta` tensors."""

import io

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import attnd_kernels
from attnd_kernels import InvalidRequest, attention, merge
from tests.kernels.targets import HAS_GPU
from tests.kernels.test_gpu import isolated

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def normal(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.float16 if device == "cuda" else torch.float32)


def qkv(device, sq=9, sk=12, batch=2):
    return {"q": normal(device, batch, 4, sq, 64)} | {n: normal(device, batch, 2, sk, 64) for n in "kv"}


def packed(device, tokens=12):
    return {name: normal(device, tokens, 2, 64) for name in "qkv"} | {"layout": "thd"}


REQUESTS = {
    "plain": qkv,
    "window, lse": lambda d: qkv(d) | {"mask": "b:3,0", "return_lse": True, "scale": 0.2},
    "mask object": lambda d: qkv(d) | {"mask": {"type": "prefix", "length": [3, 7], "align": "top_left"}},
    "alibi, sinks": lambda d: qkv(d) | {"mask": 2, "bias": "alibi", "sink_logits": normal(d, 4)},
    "relative, probs": lambda d: (
        qkv(d)
        | {"bias": {"type": "relative", "max_distance": 20, "bidirectional": False}, "return_probs": True}
        | {"bias_values": normal(d, 8, 4), "softcap": 5.0}
    ),
    "integer mask": lambda d: qkv(d) | {"mask_values": (normal(d, 9, 12) > -1).int()},
    "odd layout": lambda d: (
        {"q": normal(d, 20, 5, 2), "k": normal(d, 20, 7, 2), "v": normal(d, 2, 7, 3)}
        | {"layout": "dsh", "v_layout": "hsd", "return_lse": True}
    ),
    "packed, probs": lambda d: packed(d) | {"q_lens": [5, 7], "kv_lens": [9, 3], "return_probs": True},
    "lengths in a tensor": lambda d: packed(d) | {"q_lens": torch.tensor([5, 7], device=d), "mask": "causal"},
    "ranges, blocks": lambda d: (
        qkv(d)
        | {"key_ranges": torch.tensor([[[1, 4], [6, 11]]], device=d)}
        | {"block_mask": normal(d, 2, 3, 2) > -1, "block_size": [4, 8]}
    ),
    "positions": lambda d: qkv(d) | {"mask": "b:3,0", "token_positions": torch.arange(9, device=d) // 2 + 3},
    "latent, listed keys": lambda d: (
        qkv(d)
        | {"v": None, "v_from_k": 32, "scale": 0.1}
        | {"key_indices": torch.randint(-1, 12, (2, 1, 9, 4), device=d)}
    ),
    "no rows": lambda d: qkv(d, sq=0),
}
each_request = pytest.mark.parametrize("name", REQUESTS)


class Calls(TorchDispatchMode):
    """Records the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "attnd":
            self.seen.append((operator, args))
        return operator(*args, **kwargs or {})


def assert_same(came, wanted):
    torch.testing.assert_close(came, wanted, atol=0, rtol=0, check_stride=False)


def call(request):
    return attention(**request)


@each_device
@each_request
def test_opcheck(device, name):
    request = REQUESTS[name](device)
    with Calls() as calls:
        came = attention(**request)
    assert_same(came, attention(**request))
    ((operator, arguments),) = calls.seen
    assert (torch.Tag.cudagraph_unsafe in operator.tags) == (name in ("integer mask", "lengths in a tensor"))
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@each_device
@pytest.mark.parametrize("parts", [3, 0])
def test_opcheck_of_merge(device, parts):
    arguments = normal(device, parts, 5, 8), normal(device, parts, 5).float()
    merge(*arguments)
    assert set(torch.library.opcheck(torch.ops.attnd.merge.default, arguments).values()) == {"SUCCESS"}


def test_merge_still_has_a_gradient():
    out, lse = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 4), (2, 3)))
    assert torch.autograd.gradcheck(merge, (out, lse))


@each_device
@each_request
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_to_one_graph(device, name, dynamic):
    request = REQUESTS[name](device)
    assert_same(
        torch.compile(call, fullgraph=True, dynamic=dynamic, backend="aot_eager")(request), call(request)
    )


def decode_in_two_parts(q, k, v, prefix):
    mask = {"type": "prefix", "length": prefix, "align": "bottom_right"}
    first = attnd_kernels.attention(q, k, v, mask=mask, return_lse=True)
    second = attnd_kernels.attention(q * 2, k, v, kv_lens=[prefix] * 2, return_lse=True)
    return attnd_kernels.merge(*[torch.stack(parts) for parts in zip(first, second, strict=True)])


@each_device
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[] if HAS_GPU else pytest.mark.slow)]
)
def test_new_lengths_cause_no_recompile(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(decode_in_two_parts, fullgraph=True, dynamic=True, backend=counter)
    for sq, sk, prefix in (5, 11, 7), (3, 50, 9), (130, 200, 150), (6, 6, 3), (3, 1500, 1400):
        arguments = *qkv(device, sq, sk).values(), prefix
        torch.testing.assert_close(compiled(*arguments), decode_in_two_parts(*arguments))
    assert counter.frame_count == 1


def test_new_packed_lengths_cause_no_recompile():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    for lengths in [5, 7, 9], [30, 3, 4], [6, 6, 50]:
        request = packed("cpu", sum(lengths)) | {"q_lens": lengths, "mask": "causal", "return_probs": True}
        assert_same(compiled(request), call(request))
    assert counter.frame_count == 1


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        out, lse = attention(q, k, v, mask={"type": "causal", "align": "bottom_right"}, return_lse=True)
        return merge(out[None], lse[None])[0] + 1


@each_device
@pytest.mark.parametrize("strict", [False, True])
def test_it_exports_with_dynamic_lengths(device, strict):
    rows, keys = torch.export.Dim("rows"), torch.export.Dim("keys")
    lengths = {2: rows}, {2: keys}, {2: keys}
    program = torch.export.export(Layer(), tuple(qkv(device).values()), dynamic_shapes=lengths, strict=strict)
    assert {torch.ops.attnd.attention.default, torch.ops.attnd.merge.default} < {
        n.target for n in program.graph.nodes
    }
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    other = qkv(device, 40, 70).values()
    assert_same(torch.export.load(file).module()(*other), Layer()(*other))


def test_a_tensor_subclass_takes_the_same_arguments():
    """It goes through the operator, whose schema has no NumPy."""
    request = qkv("cpu") | {"kv_lens": np.array([12, 8]), "scale": np.float32(0.5), "return_lse": np.True_}
    request["mask"] = {"type": "prefix", "length": np.array([3, 7]), "align": "top_left"}
    assert_same(call(request | {"q": torch.nn.Parameter(request["q"], requires_grad=False)}), call(request))


def test_tracers_of_real_tensors_record_the_operator():
    """Past the operator they would see no kernel, but only the allocation of its output."""
    graph = make_fx(lambda q, k, v: attention(q, k, v))(*qkv("cpu").values())
    assert torch.ops.attnd.attention.default in {node.target for node in graph.graph.nodes}


@each_request
def test_meta_tensors_give_the_shapes_and_dtypes(name):
    request = REQUESTS[name]("cpu")
    on_meta = {key: it.to("meta") if torch.is_tensor(it) else it for key, it in request.items()}
    came, wanted = (it if isinstance(it, tuple) else (it,) for it in (call(on_meta), call(request)))
    assert [(t.is_meta, t.shape, t.dtype) for t in came] == [(True, t.shape, t.dtype) for t in wanted]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"k": torch.empty(2, 2, 12, 32, device="meta")}, "k has head size 32"),
        ({"mask": "causal"}, "mask has no alignment"),
        ({"mask": {"type": "chunked", "size": 0}}, "mask.size is 0"),
        ({"mask": {"type": 'causal","align":"top_left'}}, "invalid mask value"),
        ({"mask": torch.eye(2)}, "belongs in mask_values"),
        ({"q_lens": [3]}, "q_lens lists 1 lengths"),
    ],
)
def test_meta_tensors_are_checked_too(changes, words):
    with pytest.raises(InvalidRequest, match=words):
        attention(**qkv("meta") | changes)


def test_a_bad_length_is_refused_when_compiled_code_runs():
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(qkv("cpu") | {"kv_lens": [5, 7]})
    with pytest.raises(InvalidRequest, match="kv_lens holds 13"):
        compiled(qkv("cpu") | {"kv_lens": [5, 13]})


@each_device
def test_autocast_is_ignored(device):
    request = {name: tensor.float() for name, tensor in qkv(device).items()} | {"softcap": 9.0}
    wanted = call(request)
    with torch.autocast(device, dtype=torch.bfloat16):
        assert_same(call(request), wanted)
        assert_same(torch.compile(call, fullgraph=True, backend="aot_eager")(request), wanted)


def several_kinds(q, k, v, table, visible):
    out = attention(q, k, v, mask="b", bias="alibi") + attention(q, k, v, mask_values=visible)
    return out + attention(q * 2, k, v, bias={"type": "relative"}, bias_values=table)


def replay_in_graph_trees():
    """In a new process, so that all that attnd keeps is first allocated during torch's warm-up."""
    compiled, results = torch.compile(several_kinds, fullgraph=True, mode="reduce-overhead"), []
    for sq, sk in [(200, 304)] * 4 + [(1, 4000)] * 4 + [(200, 304)] * 4:
        arguments = *qkv("cuda", sq, sk).values(), normal("cuda", 32, 4), normal("cuda", sq, sk) > 0
        results.append((arguments, compiled(*arguments).clone()))
    for arguments, came in results:
        torch.testing.assert_close(came, several_kinds(*arguments), atol=4e-3, rtol=4e-3)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with torch.profiler.profile() as profile:
        compiled(*arguments)
    assert any("cudaGraphLaunch" in event.name for event in profile.events())

    # A call that reads lengths on the host must run afresh each time.
    compiled = torch.compile(lambda request: call(request) * 2, fullgraph=True, mode="reduce-overhead")
    for first in range(1, 6):
        request = qkv("cuda") | {"kv_lens": torch.tensor([first, 7], device="cuda")}
        assert_same(compiled(request), call(request) * 2)


@pytest.mark.gpu
def test_reduce_overhead():
    isolated(replay_in_graph_trees)
