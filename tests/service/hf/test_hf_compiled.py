"""A compiled model with the kernels in this process: one graph, with eager attention's results."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CompileConfig

import attnd.hf
from tests.service.transformers_kit import batch, generate, small, using


@pytest.fixture(autouse=True)
def in_process():
    torch.compiler.reset()
    attnd.hf.register(name="in_process")
    with torch.no_grad():
        yield


def attention_calls(counter):
    (graph,) = counter.graphs
    return [node for node in graph.graph.nodes if node.target == torch.ops.attnd.attention.default]


@pytest.mark.parametrize(
    ("kind", "padding"),
    [
        ("llama", "left"),
        ("gemma2", "holes"),
        *(pytest.param(kind, "right", marks=pytest.mark.slow) for kind in ("mistral", "modernbert")),
    ],
)
def test_a_padded_batch_is_one_graph(kind, padding):
    model, inputs, counter = small(kind), batch(padding), CompileCounterWithBackend("eager")
    wanted = using(model, "eager")(**inputs).logits
    came = torch.compile(using(model, "in_process"), fullgraph=True, backend=counter)(**inputs).logits
    rows = inputs["attention_mask"].bool()  # a padding row may see no key, and is then not defined
    torch.testing.assert_close(came[rows], wanted[rows], atol=2e-4, rtol=2e-4)
    assert came.isfinite().all()
    assert len(attention_calls(counter)) == 2


def test_without_padding_the_mask_is_causal_for_any_length():
    model, counter = small("llama"), CompileCounterWithBackend("eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for length in 11, 7, 9:
        tokens = batch("none")["input_ids"][:, :length].clone()
        wanted = using(model, "eager")(tokens).logits
        using(model, "in_process")
        torch.testing.assert_close(compiled(tokens).logits, wanted, atol=2e-4, rtol=2e-4)
    for node in attention_calls(counter):
        assert node.args[3:8] == (None, None, None, None, "b")


def test_a_mask_of_the_callers_own_is_a_bias():
    model, tokens = small("llama"), batch("none")["input_ids"]
    mask = torch.randn(3, 1, 11, 11)
    wanted = using(model, "eager")(tokens, attention_mask=mask).logits
    compiled = torch.compile(using(model, "in_process"), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(tokens, attention_mask=mask).logits, wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_compiles_its_steps_over_a_static_cache(device):
    model = small("llama", max_position_embeddings=64).to(device)
    inputs = {name: tensor.to(device) for name, tensor in batch("left").items()}
    wanted = generate(using(model, "eager"), inputs)
    how = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "eager", "mode": None}
    config = CompileConfig(fullgraph=True, **how)
    config._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    came = generate(using(model, "in_process"), inputs, cache_implementation="static", compile_config=config)
    assert came == wanted
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
