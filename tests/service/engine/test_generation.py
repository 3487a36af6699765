"""Greedy generation with a real GPT-2, whose every layer keeps its cache on the server.

For a machine with no model hub, record the steps with `python -m tests.service.engine.test_generation FILE`
and set ATTND_TEST_GENERATION=FILE. The tests then replay them, and skip those that need the model.
"""

import contextlib
import functools
import os

import pytest
import torch

from tests import activations
from tests.hub import require_hub
from tests.service.caches import PAGE, Cache, Pool, Step, encode
from tests.service.gpt2_activations import LAYERS, MODEL
from tests.service.harness import Server, tensors_of

pytestmark = pytest.mark.slow  # test_hf_models.py generates with GPT-2 on a server's cache too

RECORDING = "ATTND_TEST_GENERATION"
HEADS = 12
PROMPT, GENERATED = 72, 64  # tokens: the cache grows into a second page
FIRST_RECORDED_ROW = 40  # of q and out, to keep the file small
FORK_AT, EXPORT_AT = 80, 100  # the cache's length then
assert PROMPT < FORK_AT < EXPORT_AT < PAGE < PROMPT + GENERATED - 1


@functools.cache
def gpt2():
    """The model and its prompt."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    require_hub()
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager", dtype=torch.float32)
    return model.eval(), AutoTokenizer.from_pretrained(MODEL)(activations.STORY)["input_ids"][:PROMPT]


@functools.cache
def generated_alone():
    model, prompt = gpt2()
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=GENERATED, do_sample=False)
    return tokens[0, PROMPT:].tolist()


@contextlib.contextmanager
def attending_with(attend, rounded_to=torch.float32):
    """`attend(layer, q, k, v, the model's out)` gives each layer's out. All are `[tokens, heads, 64]`."""
    qkv = []

    def after_projection(module, inputs, projected):
        qkv[:] = projected[0].to(rounded_to).unflatten(-1, (3, HEADS, -1)).unbind(1)
        return projected.to(rounded_to).float()

    def before_mixing(layer, module, inputs):
        return attend(layer, *qkv, inputs[0][0].unflatten(-1, (HEADS, -1))).flatten(1)[None]

    with contextlib.ExitStack() as stack, torch.no_grad():
        for layer, block in enumerate(gpt2()[0].transformer.h):
            stack.enter_context(block.attn.c_attn.register_forward_hook(after_projection))
            mixing = functools.partial(before_mixing, layer)
            stack.enter_context(block.attn.c_proj.register_forward_pre_hook(mixing))
        yield


def capture():
    """`{layer}.q`, `.k` and `.v`, rounded to float16 before the model attends with them, and its `.out`.

    The model is causal, so one pass over the generated text holds all the steps.
    """
    (model, prompt), captured = gpt2(), {}
    tokens = torch.tensor([prompt + generated_alone()[:-1]])

    def record(layer, q, k, v, out):
        parts = {"q": q[FIRST_RECORDED_ROW:], "k": k, "v": v, "out": out[FIRST_RECORDED_ROW:]}
        captured.update({f"{layer}.{name}": part.contiguous().clone() for name, part in parts.items()})
        return out

    with attending_with(record, rounded_to=torch.float16):
        model.transformer(tokens, use_cache=False)
    return captured


@pytest.fixture(scope="module")
def recorded():
    return activations.load(RECORDING, capture)


@pytest.fixture(scope="module")
def elsewhere():
    with Server() as running:
        yield running


@pytest.fixture(params=["in place", "forked and exported"])
def moves(request):
    """By a cache's length, what gives the cache to go on with."""

    def fork(cache):
        forked = Cache(cache.pool, cache.shape, cache.try_fork())
        for layer in range(LAYERS):  # the original goes another way, in the page that they share
            assert Step([cache], [20], [0], layer=layer).send().status_code == 200
        return forked

    def export(cache):
        snapshot = cache.http.get(f"{cache.path}/export")
        assert snapshot.status_code == 200, snapshot.text
        cache.delete()
        return Cache(pool, cache.shape, pool.server.http.post("/v1/caches/import", content=snapshot.content))

    if request.param == "in place":
        yield {}
    else:
        with Pool(request.getfixturevalue("elsewhere")) as pool:
            yield {FORK_AT: fork, EXPORT_AT: export}


def attend(cache, position, layer, q, k, v):
    options = {"caches": [cache.id], "layer": layer, "positions": [position], "mask": "causal"}
    return tensors_of(cache.pool.server.post(encode(q=q, k=k, v=v, layout="shd", **options)))["out"]


@pytest.mark.skipif(RECORDING in os.environ, reason="a recording stands in for the model")
def test_the_tokens_are_those_of_the_model_alone(pool, moves):
    (model, prompt), wanted = gpt2(), generated_alone()
    cache = pool.create(layers=LAYERS, kv_heads=HEADS, dtype="float32")
    tokens, position = list(prompt), 0
    with attending_with(lambda layer, q, k, v, _: attend(cache, position, layer, q, k, v)):
        for _ in range(GENERATED):
            cache = moves[position](cache) if position in moves else cache
            new, places = torch.tensor([tokens[position:]]), torch.arange(position, len(tokens))[None]
            logits = model(new, position_ids=places, use_cache=False, logits_to_keep=1).logits
            position = len(tokens)
            tokens.append(int(logits[0, -1].argmax()))
    assert len(wanted) == GENERATED and len(set(wanted)) > 10
    assert tokens[PROMPT:] == wanted
    assert cache.try_get().json()["lengths"] == [position] * LAYERS


@pytest.mark.parametrize(
    ("dtype", "moves"),
    [("float32", "in place"), ("float16", "forked and exported")],
    indirect=["moves"],
)
def test_recorded_steps_match_the_model(pool, recorded, dtype, moves):
    cache = pool.create(layers=LAYERS, kv_heads=HEADS, dtype=dtype)
    ends, outs = range(PROMPT, PROMPT + GENERATED), [[] for _ in range(LAYERS)]
    for start, end in zip([0, *ends], ends, strict=False):
        cache = moves[start](cache) if start in moves else cache
        rows = slice(max(start - FIRST_RECORDED_ROW, 0), end - FIRST_RECORDED_ROW)
        for layer in range(LAYERS):
            q, k, v = (recorded[f"{layer}.{name}"] for name in "qkv")
            step = (part.to(cache.shape.torch_dtype) for part in (q[rows], k[start:end], v[start:end]))
            outs[layer].append(attend(cache, start, layer, *step))
    for layer in range(LAYERS):
        activations.assert_matches(torch.cat(outs[layer]), recorded[f"{layer}.out"])


if __name__ == "__main__":
    activations.save(capture)
