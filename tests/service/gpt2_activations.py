"""What goes into and comes out of each attention layer of GPT-2, on real text.

For a machine with no model hub, save them with `python -m tests.service.gpt2_activations FILE` and set
ATTND_TEST_ACTIVATIONS=FILE for the tests.
"""

import torch

from tests import activations
from tests.hub import require_hub

MODEL = "openai-community/gpt2"
LAYERS = 12
TEXTS = [
    "The ferry left at dawn.",
    "Nobody on the night shift could explain why the old printer woke up every day at four.",
    activations.STORY,
]


def capture():
    """`{text}.{layer}.qkv` is [3, heads, tokens, 64] and `.out` is [heads, tokens, 64], in float32.

    Each layer's q, k and v are rounded to float16 before the model attends with them, and stored so. One
    pass then serves both dtypes, and the file stays small.
    """
    from transformers import AutoModel, AutoTokenizer

    require_hub()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager", dtype=torch.float32).eval()
    heads, seen, captured = model.config.n_head, [], {}

    def after_projection(module, inputs, qkv):
        seen.append(qkv[0].half().unflatten(-1, (3, heads, -1)).permute(1, 2, 0, 3))
        return qkv.half().float()

    def before_mixing(module, inputs):
        seen.append(inputs[0][0].unflatten(-1, (heads, -1)).transpose(0, 1))

    for block in model.h:
        block.attn.c_attn.register_forward_hook(after_projection)
        block.attn.c_proj.register_forward_pre_hook(before_mixing)
    for index, text in enumerate(TEXTS):
        seen.clear()
        with torch.no_grad():
            model(**tokenizer(text, return_tensors="pt"))
        for layer in range(LAYERS):
            captured[f"{index}.{layer}.qkv"] = seen[2 * layer].contiguous()
            captured[f"{index}.{layer}.out"] = seen[2 * layer + 1].contiguous()
    return captured


def load():
    """Pairs of the tensors q, k and v, and the model's own answer."""
    tensors = activations.load("ATTND_TEST_ACTIVATIONS", capture)
    names = [f"{index}.{layer}" for layer in range(LAYERS) for index in range(len(TEXTS))]
    return [(dict(zip("qkv", tensors[f"{name}.qkv"], strict=True)), tensors[f"{name}.out"]) for name in names]


if __name__ == "__main__":
    activations.save(capture)
