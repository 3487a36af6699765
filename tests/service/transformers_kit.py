"""Small random models, padded batches, and a client that notes what it sends."""

import functools

import pytest
import torch

from attnd import Client

PAD, VOCABULARY, WINDOW = 0, 97, 4
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.4,  # so that attention is far from even
    "tie_word_embeddings": False,  # or a random model repeats one token
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_SETTINGS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 5},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {"sliding_window": WINDOW, **_EXPERTS},
    "llama4_text": {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 32, **_EXPERTS},
    "lfm2": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "qwen3_next": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "mlp_only_layers": [0, 1, 2, 3],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "modernbert": {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 1},
}
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text"]


class Noting(Client):
    """`sent` has each call's options, with the shapes of its tensors."""

    def __init__(self, url):
        super().__init__(url)
        self.sent = []

    def attention(self, q, k=None, v=None, **options):
        given = {"q": q, "k": k, "v": v} | options
        self.sent.append(
            {
                name: tuple(it.shape) if torch.is_tensor(it) else it
                for name, it in given.items()
                if it is not None
            }
        )
        return super().attention(q, k, v, **options)


@pytest.fixture
def remote(server):
    """Registers "attnd" with the server, and "in_process" without."""
    import attnd.hf

    with Noting(str(server.http.base_url)) as client, torch.no_grad():
        attnd.hf.register(client)
        attnd.hf.register(name="in_process")
        yield client


@functools.cache
def small(kind, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **_SIZES | _SETTINGS.get(kind, {}) | changes)
    auto = {"modernbert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}.get(
        kind, "AutoModelForCausalLM"
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()


def using(model, implementation):
    for module in model.modules():  # T5's two stacks each have a copy of the config
        if hasattr(module, "config"):
            module.config._attn_implementation = implementation
    return model


def batch(padding, lengths=(11, 6, 9)):
    """`padding` is "none", "left", "right" or "holes"."""
    places, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    real = {
        "none": places < lengths.max().expand_as(lengths),
        "left": places.flip(0) < lengths,
        "right": places < lengths,
        "holes": (places != lengths - 4) & (places != 1),
    }[padding]
    tokens = torch.randint(3, VOCABULARY, real.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens.masked_fill(~real, PAD), "attention_mask": real.long()}


def assert_close_where_defined(came, wanted, attention_mask, tolerance=2e-4):
    """[b, s, ...]. A row of left padding sees no key: eager attention averages all, and attnd gives 0."""
    rows = attention_mask.cumsum(1) > 0
    torch.testing.assert_close(came[rows], wanted[rows], atol=tolerance, rtol=tolerance)
    assert came.isfinite().all()


def generate(model, inputs, tokens=6, **options):
    options = {"do_sample": False, "min_new_tokens": tokens} | options
    return model.generate(**inputs, max_new_tokens=tokens, **options).tolist()


def cache_argument(cache):
    import inspect

    from transformers import LlamaModel

    return {
        "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values": cache
    }
