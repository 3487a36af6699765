"""The attention implementation against eager attention, on small random models; and what it sends."""

import copy

import numpy as np
import pytest
import torch

import attnd
import attnd_kernels
from tests.service import transformers_kit
from tests.service.transformers_kit import (
    DECODERS,
    WINDOW,
    assert_close_where_defined,
    batch,
    generate,
    small,
    using,
)

remote = transformers_kit.remote

CHUNKED = {"type": "chunked", "size": WINDOW}


def compare(model, inputs, implementation="attnd", **options):
    wanted = using(model, "eager")(**inputs, **options)
    return using(model, implementation)(**inputs, **options), wanted


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", [*DECODERS, "modernbert"])
def test_logits_and_attentions_are_those_of_eager(remote, kind, padding):
    inputs = batch(padding)
    # Under a window, a row of right padding may see no key either.
    rows = inputs["attention_mask"].bool() | ((kind, padding) == ("llama", "right"))
    for implementation in "attnd", "in_process":
        came, wanted = compare(small(kind), inputs, implementation, output_attentions=True)
        torch.testing.assert_close(came.logits[rows], wanted.logits[rows], atol=2e-4, rtol=2e-4)
        assert len(came.attentions) == len(wanted.attentions) == 2
        for ours, theirs in zip(came.attentions, wanted.attentions, strict=True):
            ours, theirs = (probs.transpose(1, 2)[rows] for probs in (ours, theirs))
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert len(remote.sent) == 2


@pytest.mark.parametrize(
    ("kind", "padding", "first_layer"),
    [
        ("llama", "none", {"mask": "b"}),
        ("llama", "left", {"mask": "b", "layout": "thd", "q_lens": [11] * 3, "kv_lens": [11, 6, 9]}),
        ("llama", "right", {"mask": "t", "kv_lens": [11, 6, 9]}),
        ("llama", "holes", {"mask": "b", "mask_values": (3, 1, 1, 11)}),
        ("mistral", "none", {"mask": "b:3,0"}),
        ("mistral", "right", {"mask": "t:3,0", "kv_lens": [11, 6, 9]}),
        ("gemma2", "none", {"mask": "b:3,0", "softcap": 1.5}),
        ("gpt_oss", "none", {"mask": "b:3,0", "sink_logits": (4,)}),
        ("llama4_text", "none", {"mask": CHUNKED | {"align": "bottom_right"}}),
        ("llama4_text", "right", {"mask": CHUNKED | {"align": "top_left"}, "kv_lens": [11, 6, 9]}),
        ("llama4_text", "holes", {"mask_values": (3, 1, 11, 11)}),
        ("modernbert", "none", {}),
        ("modernbert", "right", {"kv_lens": [11, 6, 9]}),
        ("modernbert", "holes", {"layout": "thd", "q_lens": [11] * 3, "kv_lens": [9, 9, 9]}),
    ],
)
def test_what_is_sent(remote, kind, padding, first_layer):
    using(small(kind), "attnd")(**batch(padding))
    sent = {name: it for name, it in remote.sent[0].items() if name not in ("q", "k", "v", "scale")}
    if sent["layout"] != "thd":
        del sent["layout"]
    assert sent == first_layer
    if kind in DECODERS:
        assert remote.sent[0]["k"][remote.sent[0]["layout"].index("h")] == 2  # grouped heads are not repeated


@pytest.mark.parametrize("kind", DECODERS)
def test_generate_gives_the_same_tokens_and_sends_no_mask_values(remote, kind):
    model, inputs = small(kind), batch("left")
    for options in {}, {"cache_implementation": "static", "disable_compile": True}:
        if not options or kind in ("llama", "mistral"):
            wanted = generate(using(model, "eager"), inputs, **options)
            assert generate(using(model, "attnd"), inputs, **options) == wanted
    assert len({token for row in wanted for token in row[11:]}) > 5
    assert all("mask" in call and "mask_values" not in call for call in remote.sent)


def test_generate_reads_the_padding_rows_of_a_right_padded_prompt(remote):
    model, inputs = small("llama"), batch("right")
    assert generate(using(model, "attnd"), inputs) == generate(using(model, "eager"), inputs)
    assert not any("mask_values" in call for call in remote.sent)


@pytest.mark.parametrize(("kind", "mask"), [("llama", "b"), ("mistral", "b:3,0")])
def test_packed_documents_go_as_sequences(remote, kind, mask):
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3], [0, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8]])
    inputs = {"input_ids": batch("none")["input_ids"][:2], "position_ids": positions, "use_cache": False}
    for options in {}, {"output_attentions": True}:
        came, wanted = compare(small(kind), inputs, **options)
        torch.testing.assert_close(came.logits, wanted.logits, atol=2e-4, rtol=2e-4)
    assert remote.sent[0].items() >= {"mask": mask, "layout": "thd", "q_lens": [7, 4, 2, 9]}.items()
    assert "mask_values" not in remote.sent[0]


@pytest.mark.parametrize("form", ["causal", "tree", "bias"])
def test_a_callers_own_mask_of_four_axes(remote, form):
    generator = torch.Generator().manual_seed(0)
    hidden = ~torch.ones(3, 1, 11, 11, dtype=torch.bool).tril()
    if form == "tree":
        hidden |= (torch.rand(hidden.shape, generator=generator) < 0.4).tril(-1)
    mask = torch.randn(hidden.shape, generator=generator) * (form == "bias")
    inputs = batch("none") | {"attention_mask": mask.masked_fill(hidden, torch.finfo(torch.float32).min)}
    came, wanted = compare(small("llama"), inputs)
    torch.testing.assert_close(came.logits, wanted.logits, atol=2e-4, rtol=2e-4)
    carriers = remote.sent[0].keys() & {"mask", "mask_values", "bias_values"}
    assert carriers == {{"causal": "mask", "tree": "mask_values", "bias": "bias_values"}[form]}


def test_every_pattern_fits_what_transformers_would_build(remote):
    from transformers import masking_utils as hf

    from attnd.hf.attention import forward
    from attnd.hf.masks import make_mask

    rng, structured = np.random.default_rng(0), 0
    for _ in range(400):
        sq, past, spare, offset, size = (
            int(rng.choice(n)) for n in ([1, 2, 6], [0, 0, 3, 7], [0, 0, 2], [0, 0, 2], 4)
        )
        size, sk = size + 1, past + sq + spare
        places = np.arange(offset + past + sq)
        real = np.ones((2, len(places)), bool)
        if rng.random() < 0.5:
            real &= places >= rng.integers(0, len(places) + 1, (2, 1))
        if rng.random() < 0.3:
            real &= places < rng.integers(0, len(places) + 1, (2, 1))
        if rng.random() < 0.3:
            real &= rng.random(real.shape) < 0.85
        function = [
            hf.causal_mask_function,
            hf.bidirectional_mask_function,
            hf.sliding_window_causal_mask_function(size),
            hf.sliding_window_bidirectional_mask_function(size),
            hf.chunked_causal_mask_function(size, torch.from_numpy((real.cumsum(1) == 0).sum(1))),
            hf.and_masks(hf.causal_mask_function, lambda b, h, i, j: (i + j) % 3 != 1),
        ][rng.integers(6)]
        sizes = {
            "batch_size": 2,
            "q_length": sq,
            "kv_length": sk,
            "q_offset": offset + past,
            "kv_offset": offset,
        }
        given = sizes | {"mask_function": function, "attention_mask": torch.from_numpy(real)}
        visible = hf.sdpa_mask(**given, allow_is_causal_skip=False)
        q, k, v = (torch.from_numpy(rng.standard_normal((2, 2, n, 4))) for n in (sq, sk, sk))
        bias = torch.from_numpy(rng.standard_normal((1, 2, sq, sk))) if rng.random() < 0.3 else None

        def attend(*tensors, **options):
            nonlocal structured
            structured += options.get("mask_values") is None and "key_ranges" not in options
            return attnd_kernels.attention(*tensors, **options)

        layer = torch.nn.Identity().eval()
        out, probs = forward(
            attend, layer, q, k, v, make_mask(**given), position_bias=bias, output_attentions=True
        )
        scores = q @ k.mT / 2 + (0 if bias is None else bias)
        wanted = scores.masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num()
        torch.testing.assert_close(probs, wanted)
        torch.testing.assert_close(out, (wanted @ v).transpose(1, 2))
    assert 200 < structured < 350


def test_a_mask_is_built_only_for_a_model_that_computes_with_it(remote):
    from attnd.hf.attention import forward
    from attnd.hf.masks import make_mask

    assert make_mask(batch_size=8, q_length=2**20, kv_length=2**20).shape == (8, 1, 2**20, 2**20)
    mask, low = make_mask(batch_size=1, q_length=2, kv_length=2), torch.finfo(torch.float32).min
    assert (mask + 0).tolist() == [[[[0, low], [0, 0]]]]
    mask[..., 1, 0] = low
    eye = torch.eye(2)[None, None]
    assert forward(remote.attention, torch.nn.Identity(), eye, eye, eye, mask)[0][0, :, 0].equal(torch.eye(2))


@pytest.mark.parametrize("implementation", ["attnd", "in_process"])
def test_autocast(remote, implementation):
    inputs = batch("left")
    with torch.autocast("cpu", torch.bfloat16):
        came, wanted = compare(small("llama", initializer_range=0.1), inputs, implementation)
    assert came.logits.dtype == torch.bfloat16
    assert_close_where_defined(came.logits, wanted.logits, inputs["attention_mask"], 0.05)


def test_dropout_and_gradients_are_refused(remote):
    model, inputs = using(small("llama", attention_dropout=0.1), "attnd"), batch("none")
    with pytest.raises(attnd.InvalidRequest, match=r"dropout is 0.1.*model.eval\(\)"):
        model.train()(**inputs)
    model = using(small("llama", attention_dropout=0.0), "attnd")
    with torch.enable_grad():
        with pytest.raises(attnd.InvalidRequest, match="no gradients"):
            model.train()(**inputs)
        came, wanted = compare(model.eval(), inputs)
        torch.testing.assert_close(came.logits, wanted.logits, atol=2e-4, rtol=2e-4)
        with pytest.raises(attnd.InvalidRequest, match="no gradients"):
            came.logits.sum().backward()


def test_what_attnd_cannot_compute_is_refused(remote):
    from attnd.hf.attention import forward

    eye = torch.eye(2)[None, None]
    with pytest.raises(attnd.InvalidRequest, match="Identity passes block_indices"):
        forward(remote.attention, torch.nn.Identity(), eye, eye, eye, None, block_indices=eye)
    with pytest.raises(attnd.InvalidRequest, match="client is a AsyncClient"):
        attnd.hf.register(attnd.AsyncClient())
    for name in "sdpa", "a/b":
        with pytest.raises(attnd.InvalidRequest, match=f"name is '{name}'"):
            attnd.hf.register(name=name)


def test_a_model_with_its_own_attention_is_right_and_says_so(remote):
    from transformers import AutoModelForCausalLM

    eager, inputs = small("bloom"), batch("left")
    with pytest.warns(UserWarning, match="BloomForCausalLM has no layer that calls its attn_implementation"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(eager.config), attn_implementation="attnd")
    model.eval().load_state_dict(eager.state_dict())
    assert model(**inputs).logits.equal(eager(**inputs).logits) and not remote.sent


def test_a_model_that_mixes_padding_into_other_rows_gives_what_sdpa_does(remote):
    model, inputs = small("recurrent_gemma", num_hidden_layers=4, lru_width=32), batch("left")
    logits = {kind: using(model, kind)(**inputs).logits for kind in ("attnd", "sdpa", "eager")}
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(logits["attnd"], logits["sdpa"], atol=2e-4, rtol=2e-4)
    assert (logits["attnd"] - logits["eager"])[real].abs().max() > 1e-3


def test_continuous_batching_refuses_attnd_by_name(remote):
    """Transformers lists the implementations that it takes. If that ends, support it and mend the docs."""
    with pytest.raises(ValueError, match=r"attnd\W* is not supported"):
        using(small("llama"), "attnd").generate_batch([[5, 6, 7]], max_new_tokens=2)


@pytest.mark.slow
def test_a_compiled_model(remote):
    model, inputs = small("mistral"), batch("left")
    wanted = using(model, "eager")(**inputs).logits
    came = torch.compile(using(model, "attnd"), backend="eager")(**inputs).logits
    assert_close_where_defined(came, wanted, inputs["attention_mask"])


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["attnd", "in_process"])
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_model_on_the_gpu(remote, kind, implementation):
    model = small(kind, max_position_embeddings=64).cuda()
    inputs = {name: tensor.cuda() for name, tensor in batch("left").items()}
    came, wanted = compare(model, inputs, implementation, output_attentions=True)
    assert came.logits.is_cuda and came.attentions[0].is_cuda
    assert_close_where_defined(came.logits, wanted.logits, inputs["attention_mask"], 1e-3)
    assert generate(model, inputs) == generate(using(model, "eager"), inputs)
