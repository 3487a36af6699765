"""What goes into and comes out of each self-attention layer of T5, on real text.

For a machine with no model hub, save them with `python -m tests.t5_activations FILE` and set
ATTND_TEST_T5_ACTIVATIONS=FILE for the tests. The file keeps two heads of each layer, to stay small.
"""

import inspect
from collections import defaultdict
from functools import cache, partial
from itertools import pairwise

import torch

from tests import activations
from tests.hub import require_hub

MODEL = "google-t5/t5-small"
LAYERS, HEADS, MAX_DISTANCE = 6, 8, 128
TEXT = activations.STORY + " The next winter was mild, and everybody paid."
STEPS = (7, 1)  # the decoder's last tokens come in these steps, which read its cache


def capture(heads=HEADS):
    """`{stack}.{layer}.qkv` is [3, heads, tokens, 64], `.out` [heads, tokens, 64], `.table` [32, heads].

    q, k and v are rounded to float16 before the model attends with them, and stored so.
    """
    from transformers import AutoModel, AutoTokenizer, DynamicCache, EncoderDecoderCache

    require_hub()
    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager", dtype=torch.float32).eval()
    assert model.config.relative_attention_max_distance == MAX_DISTANCE
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    seen = defaultdict(list)

    def after_projection(key, module, inputs, projected):
        seen[key].append(projected[0].half())
        return projected.half().float()

    def before_mixing(key, module, inputs):
        seen[key].append(inputs[0][0])

    stacks = {"encoder": model.encoder, "decoder": model.decoder}
    for stack, blocks in stacks.items():
        for layer, block in enumerate(blocks.block):
            attention = block.layer[0].SelfAttention
            attention.o.register_forward_pre_hook(partial(before_mixing, (stack, layer, "out")))
            for name in "qkv":
                getattr(attention, name).register_forward_hook(
                    partial(after_projection, (stack, layer, name))
                )

    # Transformers renamed this argument during version 5.
    renamed = "cache" in inspect.signature(model.decoder.forward).parameters
    past = {"cache" if renamed else "past_key_values": EncoderDecoderCache(DynamicCache(), DynamicCache())}
    with torch.no_grad():
        encoded = model.encoder(tokens).last_hidden_state
        shifted = torch.cat([torch.tensor([[model.config.decoder_start_token_id]]), tokens[:, :-1]], 1)
        for begin, end in _steps(tokens.shape[1]):
            model.decoder(shifted[:, begin:end], encoder_hidden_states=encoded, use_cache=True, **past)

    captured = {}
    for stack, blocks in stacks.items():
        table = blocks.block[0].layer[0].SelfAttention.relative_attention_bias.weight.detach()
        for layer in range(LAYERS):
            kept = (torch.arange(heads) + 2 * layer) % HEADS  # the first two are other heads in each layer
            q, k, v, out = (
                torch.cat(seen[stack, layer, name]).unflatten(1, (HEADS, -1)).transpose(0, 1)[kept]
                for name in ("q", "k", "v", "out")
            )
            parts = {"qkv": torch.stack([q, k, v]), "out": out, "table": table[:, kept]}
            captured |= {f"{stack}.{layer}.{name}": part.contiguous() for name, part in parts.items()}
    return captured


def calls(stack, layer, dtype, heads=HEADS):
    """Each call that the layer got, as a request's tensors, its options, and the model's own answer."""
    qkv, out, table = (_tensors()[f"{stack}.{layer}.{name}"] for name in ("qkv", "out", "table"))
    (q, k, v), tokens, encoder = qkv[:, :heads].to(dtype), out.shape[1], stack == "encoder"
    assert tokens - sum(STEPS) > MAX_DISTANCE
    bias = {"type": "relative", "max_distance": MAX_DISTANCE, "bidirectional": encoder}
    options = {"layout": "hsd", "scale": 1.0, "bias": bias, "mask": "n" if encoder else "b"}
    return [
        (
            {"q": q[:, begin:end], "k": k[:, :end], "v": v[:, :end], "bias_values": table[:, :heads]},
            options,
            out[:heads, begin:end],
        )
        for begin, end in ([(0, tokens)] if encoder else _steps(tokens))
    ]


@cache
def _tensors():
    return activations.load("ATTND_TEST_T5_ACTIVATIONS", capture)


def _steps(tokens):
    return pairwise([0, *(tokens - sum(STEPS[n:]) for n in range(len(STEPS) + 1))])


if __name__ == "__main__":
    activations.save(partial(capture, heads=2))
