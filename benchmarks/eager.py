"""Calls in process, by the wall clock, beside PyTorch: `python -m benchmarks.eager`.

These are the cases where the host's time counts most. Rivals take turns, and every output is checked.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from attnd_kernels import attention, scaled_dot_product_attention
from attnd_kernels.eager import dispatcher_for
from benchmarks import host

SMALL_TARGET, DECODE_TARGET = 1.5, 2.0  # at most these times SDPA's time
GENERATE_TARGET = 0.95  # at least this times sdpa's tokens a second, with a first token no later
ROUNDS, CALLS = 9, 100
PROMPT, NEW_TOKENS, GENERATIONS = 4096, 32, 5
FLASH = "SDPA, flash only"  # by default an H100 gets cuDNN, which is slow to meet a new length
HOPELESS = 10_000  # microseconds a call: a peer that slow is timed twice, and not in every round

Inputs = tuple[Tensor, Tensor, Tensor]
Rivals = Mapping[str, Callable[..., Tensor]]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def microseconds(
    call: Callable[..., Tensor], inputs: Sequence[Inputs], waits: bool, spec: dict[str, Any]
) -> float:
    """For each call: waiting for the device after each, or only after the last."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for q, k, v in inputs:
        out = call(q, k, v)
        if waits:
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    host.require_right(out, {"q": q, "k": k, "v": v}, spec)
    return seconds / len(inputs) * 1e6


def race(
    name: str, rivals: Rivals, draw: Callable[[], list[Inputs]], spec: dict[str, Any], target: float
) -> None:
    for waits in True, False:
        times: dict[str, list[float]] = {rival: [] for rival in rivals}
        for _ in range(1 + ROUNDS):  # the first compiles
            for rival in random.sample(list(rivals), len(rivals)):
                if min(times[rival][1:], default=0) > HOPELESS:
                    continue
                with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if rival == FLASH else nullcontext():
                    times[rival].append(microseconds(rivals[rival], draw(), waits, spec))
        medians = {rival: statistics.median(its[1:]) for rival, its in times.items()}
        ratio = medians["attention"] / min(medians["SDPA"], medians[FLASH])
        figures = ", ".join(f"{rival} {median:.0f} µs" for rival, median in medians.items())
        how = "waiting after each" if waits else "back to back"
        row(
            f"{name}, {how}",
            f"{figures}; {ratio:.2f}x the faster SDPA's time",
            f"{target:g}x",
            ratio <= target,
        )


def rivals_for(spec: dict[str, Any], **options: Any) -> Rivals:
    theirs = partial(torch_sdpa, **options)
    ours = {
        "attention": partial(attention, **spec),
        "our SDPA": partial(scaled_dot_product_attention, **options),
    }
    return {**ours, "SDPA": theirs, FLASH: theirs}


def report_calls() -> None:
    same, spec = (normal(1, 12, 128, 64), normal(1, 12, 128, 64), normal(1, 12, 128, 64)), {"mask": "causal"}
    race(
        "causal 1x128, 12 heads, d64",
        rivals_for(spec, is_causal=True),
        lambda: [same] * CALLS,
        spec,
        SMALL_TARGET,
    )

    def lengths() -> Iterator[int]:
        while True:
            yield from random.sample(range(2000, 3001), 1001)

    q, new_length = normal(1, 32, 1, 128), lengths()

    def steps() -> list[Inputs]:
        """K and V are contiguous, as in a cache that grows by `cat`, so their strides change too."""
        return [
            (q, normal(1, 8, n := next(new_length), 128), normal(1, 8, n, 128)) for _ in range(CALLS // 5)
        ]

    name = "one row on 2,000 to 3,000 keys, a new length each call, 32/8, d128"
    race(name, rivals_for({}, enable_gqa=True), steps, {}, DECODE_TARGET)


def report_generate() -> None:
    """The model has the shape of Llama 3.2 1B."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    import attnd.hf

    attnd.hf.register()
    sizes: dict[str, Any] = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "vocab_size": 128256,
    }
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    with torch.device("cuda"):
        config = LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None)
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
        prompt = torch.randint(config.vocab_size, (1, PROMPT))

    def generate(rival: str, tokens: int, **options: Any) -> tuple[Any, float]:
        model.set_attn_implementation("attnd" if rival == "attnd" else "sdpa")
        options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens, "do_sample": False}
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if rival == FLASH else nullcontext():
            result, _, milliseconds = host.timed(partial(model.generate, prompt, **options))
        return result, milliseconds

    rivals = ["attnd", "SDPA", FLASH]
    firsts: dict[str, list[float]] = {rival: [] for rival in rivals}
    rates: dict[str, list[float]] = {rival: [] for rival in rivals}
    for _ in range(1 + GENERATIONS):
        for rival in random.sample(rivals, len(rivals)):
            firsts[rival].append(generate(rival, 1)[1])
            rates[rival].append((NEW_TOKENS - 1) / (generate(rival, NEW_TOKENS)[1] - firsts[rival][-1]) * 1e3)

    # Random weights leave near ties, so tokens may differ. The logits of ours are held to float32's instead.
    result, _ = generate("attnd", NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
    model.set_attn_implementation("sdpa")
    with torch.no_grad():
        whole = partial(model, result.sequences[:, :-1], logits_to_keep=NEW_TOKENS)
        theirs = whole().logits[0]
        model.float()
        exact = whole().logits[0]
    errors = [float((logits - exact).abs().max()) for logits in (torch.cat(result.logits), theirs)]
    if not errors[0] <= 2 * errors[1]:
        raise SystemExit(f"wrong logits: off by {errors[0]:.3f}, where sdpa's are by {errors[1]:.3f}")

    rate, first = ({rival: statistics.median(its[1:]) for rival, its in it.items()} for it in (rates, firsts))
    ratio, later = (
        rate["attnd"] / max(rate["SDPA"], rate[FLASH]),
        first["attnd"] / min(first["SDPA"], first[FLASH]),
    )
    figures = ", ".join(f"{rival} {rate[rival]:.1f}" for rival in rivals)
    name = f"generate, {model.num_parameters() / 1e9:.2f}B weights, {PROMPT} tokens of prompt"
    row(
        f"{name}: tokens a second",
        f"{figures}; {ratio:.2f}x",
        f"{GENERATE_TARGET:g}x",
        ratio >= GENERATE_TARGET,
    )
    figures = ", ".join(f"{rival} {first[rival]:.1f} ms" for rival in rivals)
    row("its first token", f"{figures}; {later:.2f}x the time", "1x", later <= 1)
    print(f"| its logits' largest error | attnd {errors[0]:.3f}, SDPA {errors[1]:.3f} | |")


def report_batch() -> None:
    host.report_mixes(dispatcher_for(torch.device("cuda", torch.cuda.current_device())), random.Random(0))


def row(name: str, figures: str, target: str, met: bool) -> None:
    print(f"| {name} | {figures} | {target}: {'met' if met else 'MISSED'} |", flush=True)


def main() -> None:
    reports = {"calls": report_calls, "generate": report_generate, "batch": report_batch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", metavar="|".join(reports), help="by default, all")
    names = parser.parse_args().reports or list(reports)
    if unknown := set(names) - set(reports):
        parser.error(f"no such report: {', '.join(sorted(unknown))}")
    random.seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("\n| case | figure | target |\n|---|---|---|")
    for name in names:
        reports[name]()


if __name__ == "__main__":
    main()
