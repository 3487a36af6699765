"""Pretrained models against their eager attention. These need the model hub."""

import pytest
import torch

from tests.hub import require_hub
from tests.service import transformers_kit
from tests.service.transformers_kit import assert_close_where_defined, cache_argument, generate, using

remote = transformers_kit.remote

TEXTS = ["The lighthouse keeper climbed the stairs, and at the top she", "Water boils at"]


@pytest.fixture(scope="module", autouse=True)
def model_hub():
    require_hub()


def load(auto, name):
    import transformers

    model = getattr(transformers, auto).from_pretrained(
        name, attn_implementation="attnd", dtype=torch.float32
    )
    assert model.config._attn_implementation == "attnd"
    return model


def padded(name):
    """`TEXTS` by the side of their padding."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return {
        side: tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        for side in ("left", "right")
    }


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("openai-community/gpt2", (12, 12)),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", (9, 3), marks=pytest.mark.slow),
    ],
)
def test_language_models(remote, name, heads):
    from attnd.hf import ServerCache

    model = load("AutoModelForCausalLM", name)
    for inputs in padded(name).values():
        wanted = using(model, "eager")(**inputs).logits
        assert_close_where_defined(
            using(model, "attnd")(**inputs).logits, wanted, inputs["attention_mask"], 1e-3
        )
        tokens = generate(using(model, "eager"), inputs, 4)
        assert generate(using(model, "attnd"), inputs, 4) == tokens
        with ServerCache(model.config) as cache:
            assert generate(model, inputs, 4, **cache_argument(cache)) == tokens
    assert {tuple(call[n][call["layout"].index("h")] for n in "qk") for call in remote.sent} == {heads}
    assert all(call["mask"] in "bt" and "mask_values" not in call for call in remote.sent)


def test_bert(remote):
    model = load("AutoModel", name := "sentence-transformers/all-MiniLM-L6-v2")
    for inputs in padded(name).values():
        wanted = using(model, "eager")(**inputs, output_attentions=True)
        for implementation in "attnd", "in_process":
            came = using(model, implementation)(**inputs, output_attentions=True)
            torch.testing.assert_close(came.last_hidden_state, wanted.last_hidden_state, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(came.attentions, wanted.attentions, atol=1e-4, rtol=1e-4)
    assert len(remote.sent) == 2 * 6
    assert all("kv_lens" in call and "mask_values" not in call for call in remote.sent)


def test_whisper(remote):
    from transformers import WhisperFeatureExtractor

    from attnd.hf import EncoderDecoderServerCache

    model = load("WhisperForConditionalGeneration", name := "openai/whisper-tiny")
    seconds = torch.arange(48_000) / 16_000
    chirp = torch.sin(900 * seconds**2) * torch.sin(9 * seconds)
    features = WhisperFeatureExtractor.from_pretrained(name)(
        chirp.numpy(), sampling_rate=16_000, return_tensors="pt"
    )
    heard = {
        kind: using(model, kind).model.encoder(features["input_features"]) for kind in ("eager", "attnd")
    }
    torch.testing.assert_close(heard["attnd"][0], heard["eager"][0], atol=2e-3, rtol=2e-3)

    tokens = torch.tensor([[50258, 50259, 50359, 50363, 440, 1442]])
    for real in [0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]:
        given = {"decoder_input_ids": tokens, "decoder_attention_mask": torch.tensor([real])}
        wanted, came = (using(model, kind)(encoder_outputs=it, **given).logits for kind, it in heard.items())
        assert_close_where_defined(came, wanted, torch.tensor([real]), 2e-3)

    def transcribe(kind, **options):
        return generate(using(model, kind), {"encoder_outputs": heard[kind]}, language="en", **options)

    wanted = transcribe("eager")
    assert len(wanted[0]) >= 6 and transcribe("attnd") == wanted
    with EncoderDecoderServerCache(model.config) as cache:
        assert transcribe("attnd", **cache_argument(cache)) == wanted
    assert "k" not in remote.sent[-1] and not any("mask_values" in call for call in remote.sent)
