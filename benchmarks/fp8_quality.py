"""What an fp8 cache costs in quality beside a bfloat16 one: `python -m benchmarks.fp8_quality`.

It runs on the CPU, since a cache holds the same bytes on every device. The text is Python's language
reference, from the standard library.
"""

import argparse
import math
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from attnd_kernels.appends import Append, NewTokens
from attnd_kernels.eager import describe, dispatcher_for
from attnd_kernels.pages import Paged, Pages
from attnd_kernels.spec.cached import CacheShape, check_cached
from attnd_kernels.spec.kv_layout import FP8, KVLayout, pages_for

STORAGES = {"bfloat16": None, "fp8": FP8}
PASSAGES, PASSAGE_TOKENS = 8, 1024
PROMPT_TOKENS, NEW_TOKENS = 64, 64
HAYSTACK, NEEDLES = 131_072, 64


def over_pages(storage: str | None, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, Tensor]:
    """Appends `bhsd` keys and values to new caches, and attends over those."""
    (batch, heads, length, size), dispatcher = k.shape, dispatcher_for(k.device)
    inputs = {"q": q.bfloat16(), "k": k.bfloat16(), "v": v.bfloat16()}
    layout = KVLayout.of(CacheShape(heads, size, size, "bfloat16", storage_dtype=storage))
    tables = np.arange(batch * pages_for(length), dtype=np.int32).reshape(batch, -1) * layout.page_units
    pages = Pages(torch.empty(tables.size * layout.page_bytes, dtype=torch.uint8), layout.shape)
    cached = check_cached(describe(inputs), batch, **options)
    tokens = NewTokens(pages, cached.new, inputs.pop("k"), inputs.pop("v"))
    dispatcher.append([Append(tokens, index, table, 0, length) for index, table in enumerate(tables)])
    job = dispatcher.prepare(
        cached.over(layout.shape, [length] * batch), inputs, None, Paged(pages, [*tables])
    )
    dispatcher.run([job])
    return job.outputs


def attend(
    storage: str | None, module: object, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any
) -> tuple[Tensor, None]:
    out = over_pages(storage, q, k, v, mask="b", scale=options["scaling"])["out"]
    return out.transpose(1, 2).float(), None


def report_model(name: str) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "\n".join(topics[topic] for topic in sorted(topics))
    every = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
    passages = torch.stack([part[:PASSAGE_TOKENS] for part in every.chunk(PASSAGES)])
    prompts, choices, written = passages[:, :PROMPT_TOKENS], [], []
    for label, storage in STORAGES.items():
        AttentionInterface.register(label, partial(attend, storage))
        model.set_attn_implementation(label)
        losses, best = [], []
        for passage in passages[:, None]:
            result = model(passage, labels=passage)
            losses.append(result.loss)
            best.append(result.logits.argmax(-1))
        choices.append(torch.cat(best))
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        greedy = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)
        written.append(greedy[:, PROMPT_TOKENS:])
        print(f"Perplexity with a {label} cache: {torch.stack(losses).mean().exp():.3f}", flush=True)
    print(
        f"The likeliest next token is the same at {(choices[0] == choices[1]).float().mean():.1%} of places."
    )
    alike = (written[0] == written[1]).cumprod(1).sum(1).tolist()
    print(f"Greedy tokens that are the same before the first difference, of {NEW_TOKENS}: {sorted(alike)}")


def report_needles() -> None:
    """Each query has one key among random ones, which is made to get about half of the query's weight."""
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(1, 1, NEEDLES, 128),
        torch.randn(1, 1, HAYSTACK, 128),
        torch.randn(1, 1, HAYSTACK, 128),
    )
    places, logit = torch.randperm(HAYSTACK)[:NEEDLES], math.log(HAYSTACK) + 0.5
    k[:, :, places] = q * logit * math.sqrt(128) / q.square().sum(-1, keepdim=True)
    weights = []
    for label, storage in STORAGES.items():
        probs = over_pages(storage, q, k, v, return_probs=True)["probs"][0, 0]
        weights.append(probs[torch.arange(NEEDLES), places])
        found = int((probs.argmax(-1) == places).sum())
        print(f"{label}: {found} of {NEEDLES} planted keys weigh most, {weights[-1].mean():.3f} on average.")
    print(f"A planted key's weight changes by at most {(weights[1] / weights[0] - 1).abs().max():.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with torch.no_grad():
        report_needles()
        report_model(model)


if __name__ == "__main__":
    main()
