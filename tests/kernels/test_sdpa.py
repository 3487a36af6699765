"""`scaled_dot_product_attention` against PyTorch's: on its samples, in diffusers, and as its flash kernel."""

import inspect

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import attnd_kernels
from attnd_kernels import InvalidRequest, eager, reference, sdpa
from attnd_kernels import scaled_dot_product_attention as our_sdpa
from tests.kernels.targets import BF16, F16, F32, F64

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def backends(monkeypatch):
    """The back end of each job that runs."""
    ran, run = [], eager.Dispatcher.run
    monkeypatch.setattr(
        eager.Dispatcher, "run", lambda self, jobs: ran.append(jobs[0].backend) or run(self, jobs)
    )
    return ran


def widened(value):
    is_values = type(value) is torch.Tensor and value.is_floating_point()
    return value.double() if is_values else value


def assert_as_pytorch(came, *arguments, **options):
    """To the promised accuracy, with PyTorch's plain kernel as the definition."""
    with sdpa_kernel(SDPBackend.MATH):
        plain = torch_sdpa(*arguments, **options)
        exact = torch_sdpa(*map(widened, arguments), **{name: widened(it) for name, it in options.items()})
    assert (came.shape, came.dtype, came.device) == (plain.shape, plain.dtype, plain.device)
    query, key, value = arguments[:3]
    if came.numel():
        # A rounded logit moves its weight in proportion to its size. That shows only in the wide dtypes.
        logit = (
            float(query.norm(dim=-1).max() * key.norm(dim=-1).max()) / query.shape[-1] ** 0.5
            if key.numel()
            else 0
        )
        roundings = 1 if came.dtype in (F16, BF16) else 4 + logit
        largest = roundings * float(value.abs().max()) if value.numel() else 0
        assert float((came - exact).abs().max()) <= reference.error_bound(exact, plain, came.dtype, largest)


def test_the_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    theirs = [(it.name, it.kwarg_only, it.default_value) for it in schema.arguments]
    ours = inspect.signature(our_sdpa).parameters.values()
    assert [
        (p.name, p.kind == p.KEYWORD_ONLY, None if p.default is p.empty else p.default) for p in ours
    ] == theirs


@each_device
@pytest.mark.parametrize("dtype", [F32, F16, BF16, F64], ids=str)
def test_the_samples_of_pytorchs_opinfo(device, dtype):
    pytest.importorskip("expecttest")
    with (
        torch.backends.__allow_nonbracketed_mutation()
    ):  # the import would freeze torch's flags for later tests
        from torch.testing._internal.common_methods_invocations import op_db
    (info,) = (it for it in op_db if it.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(device, dtype))
    assert len(samples) > 15
    for sample in samples:
        arguments, options = (sample.input, *sample.args), sample.kwargs
        if options.get("dropout_p"):
            with pytest.raises(InvalidRequest, match="dropout_p"):
                our_sdpa(*arguments, **options)
        options = options | {"dropout_p": 0.0}
        assert_as_pytorch(our_sdpa(*arguments, **options), *arguments, **options)


@each_device
@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "options"),
    [
        ((5, 8), (7, 8), (7, 3), (7,), {}),
        ((2, 3, 4, 5, 8), (1, 3, 1, 7, 8), (4, 7, 8), (2, 1, 1, 5, 7), {"scale": 0.3}),
        ((1, 1, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), None, {"is_causal": True}),
        ((2, 12, 9, 8), (2, 2, 7, 8), (2, 3, 7, 8), (12, 1, 7), {"enable_gqa": True}),
        ((0, 2, 5, 8), (0, 2, 7, 8), (0, 2, 7, 8), (5, 7), {}),
        ((2, 0, 5, 8), (2, 0, 7, 8), (2, 0, 7, 8), None, {}),
        ((2, 2, 5, 8), (2, 2, 0, 8), (2, 2, 0, 8), None, {}),
    ],
    ids=["no heads axis", "broadcast", "one q", "grouped", "no batch", "no heads", "no keys"],
)
@pytest.mark.parametrize("mask_dtype", [torch.bool, F32], ids=str)
def test_shapes_that_those_samples_lack(device, q, k, v, mask, options, mask_dtype):
    arguments = [torch.randn(shape, device=device) for shape in (q, k, v)]
    if mask:
        values = torch.randn(mask, device=device)
        arguments.append(values > 0 if mask_dtype == torch.bool else values)
    assert_as_pytorch(our_sdpa(*arguments, **options), *arguments, **options)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_lower_right, 2), (causal_upper_left, 0)])
def test_a_causal_bias(bias, diagonal):
    q, k, v = (torch.randn(1, 2, n, 8) for n in (5, 7, 7))
    assert_as_pytorch(our_sdpa(q, k, v, bias(5, 7)), q, k, v, torch.ones(5, 7).tril(diagonal).bool())


def test_the_result_is_laid_out_as_the_query():
    q = torch.randn(2, 9, 4, 8).transpose(1, 2)
    for query in q, q.contiguous():
        assert our_sdpa(query, q, q).stride() == query.stride()
        assert_as_pytorch(our_sdpa(query, q, q, q[..., :1].mT), query, q, q, q[..., :1].mT)


@each_device
@pytest.mark.parametrize("given", [F32, BF16, F64], ids=str)
def test_autocast(device, given):
    arguments = [torch.randn(2, 2, 16, size, device=device, dtype=given) for size in (64, 64, 64, 16)]
    with torch.autocast(device, dtype=F16):
        came, dtype = our_sdpa(*arguments), torch_sdpa(*arguments).dtype
    assert came.dtype == dtype == (F64 if given == F64 else F16)
    assert_as_pytorch(came, *(tensor.to(dtype) for tensor in arguments))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"key": torch.zeros(3, 4, 8)}, "must broadcast .for grouped heads"),
        ({"key": torch.zeros(3, 4, 8), "enable_gqa": True}, "whole multiple"),
        ({"value": torch.zeros(8)}, "value has 1 axes"),
        ({"value": [[0.0]]}, "value is a list"),
        ({"attn_mask": torch.zeros(4, 5)}, "attn_mask has shape"),
        ({"attn_mask": torch.zeros(4, 4).long()}, "attn_mask is int64"),
        ({"is_causal": "no"}, "is_causal is a str"),
        ({"query": torch.zeros(2, 4, 8, requires_grad=True)}, "requires a gradient"),
    ],
)
def test_refused(changes, words):
    with pytest.raises(InvalidRequest, match=words):
        our_sdpa(**dict.fromkeys(("query", "key", "value"), torch.zeros(2, 4, 8)) | changes)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_it_compiles_once_for_all_lengths():
    torch.compiler.reset()
    compiled = torch.compile(our_sdpa, fullgraph=True, dynamic=True, backend="aot_eager")
    for sq, sk in (5, 7), (30, 11), (6, 6):
        q, k, v = (torch.randn(2, n, heads, 8).transpose(1, 2) for n, heads in ((sq, 4), (sk, 2), (sk, 2)))
        arguments = q, k, v, torch.randn(2, 1, 1, sk).expand(2, 4, sq, sk)
        with torch.autocast("cpu", dtype=BF16):
            assert torch.equal(compiled(*arguments, enable_gqa=True), our_sdpa(*arguments, enable_gqa=True))


@each_device
def test_in_a_diffusers_transformer(device, backends, monkeypatch):
    """PixArt has self-attention, and cross-attention with a padding mask."""
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32, "num_layers": 2}
    model = diffusers.PixArtTransformer2DModel(**sizes, sample_size=8, caption_channels=12).to(device).eval()
    inputs = {
        "hidden_states": torch.randn(2, 4, 8, 8, device=device),
        "encoder_hidden_states": torch.randn(2, 7, 12, device=device),
        "encoder_attention_mask": (torch.arange(7) < torch.tensor([[7], [3]])).to(device),
        "timestep": torch.tensor([10, 500], device=device),
    }
    with torch.no_grad():
        wanted = model(**inputs).sample
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", our_sdpa)
        torch.testing.assert_close(model(**inputs).sample, wanted, atol=2e-5, rtol=2e-5)
    assert len(backends) == 4


@pytest.mark.parametrize("transposed", [False, True])
def test_the_flash_kernel_returns_what_compiled_code_expects(transposed):
    q, k, v = (torch.randn(2, 6, 6, 8, dtype=F16) for _ in range(3))
    q = q.transpose(1, 2) if transposed else q
    promised = torch.ops.aten._scaled_dot_product_flash_attention(*(t.to("meta") for t in (q, k, v)))
    came = sdpa.flash_forward(q, k, v)

    def form(results):
        return [(it.shape, it.stride(), it.dtype) if torch.is_tensor(it) else it for it in results]

    assert form(came[:6]) == form(promised[:6]) and len(came) == len(promised)
    assert_as_pytorch(came[0], q, k, v)


@pytest.fixture
def activated():
    attnd_kernels.register_flash_attention()
    torch_attention.activate_flash_attention_impl("attnd")
    yield
    torch_attention.restore_flash_attention_impl(_raise_warn=False)


def test_it_is_registered_with_torch(activated):
    assert torch_attention.current_flash_attention_impl() == "attnd"
    assert "attnd_kernels" in torch._C._dispatch_dump("aten::_scaled_dot_product_flash_attention")
    torch_attention.restore_flash_attention_impl()
    assert "attnd_kernels" not in torch._C._dispatch_dump("aten::_scaled_dot_product_flash_attention")


@pytest.mark.gpu
def test_pytorchs_sdpa_then_runs_our_kernels(activated, backends):
    q, k, v = (
        torch.randn(2, 300, heads, 64, dtype=F16, device="cuda").transpose(1, 2) for heads in (4, 2, 2)
    )
    options = {"is_causal": True, "enable_gqa": True}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        with torch.profiler.profile() as profile:
            came = torch_sdpa(q, k, v, **options)
            torch.cuda.synchronize()
        kernels = {event.name for event in profile.events() if event.device_type.name == "CUDA"}
        assert f"{backends[0]}_kernel" in kernels and not any("flash" in name for name in kernels)
        assert torch.equal(came, our_sdpa(q, k, v, **options))
        assert_as_pytorch(came, q, k, v, **options)
        assert torch.equal(torch.compile(lambda: torch_sdpa(q, k, v, **options), fullgraph=True)(), came)
        step = q[:, :2, -3:]
        assert torch.equal(
            torch_sdpa(step, k, v, causal_lower_right(3, 300)), attnd_kernels.attention(step, k, v, mask="b")
        )
        with pytest.raises(InvalidRequest, match="dropout_p"):
            torch_sdpa(q, q, q, dropout_p=0.5)

        assert len(backends) == 5
        torch_attention.restore_flash_attention_impl()
        torch_sdpa(q, k, v, **options)
        assert len(backends) == 5


@pytest.mark.gpu
def test_pytorchs_backward_pass_takes_our_forward_pass(activated, backends):
    tensors = [torch.randn(2, 4, 200, 64, dtype=F16, device="cuda", requires_grad=True) for _ in range(3)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        came = torch.autograd.grad(torch_sdpa(*tensors, is_causal=True).sum(), tensors)
    wanted = torch.autograd.grad(torch_sdpa(*map(widened, tensors), is_causal=True).sum(), tensors)
    assert len(backends) == 1
    torch.testing.assert_close(came, wanted, atol=1e-2, rtol=1e-2)
