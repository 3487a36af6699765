"""When remote attention pays: a call on the caller's CPU, on the server's device, and through the client."""

import argparse
import contextlib
import inspect
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnd.hf
import attnd_kernels
from attnd import Client
from benchmarks.serving.servers import PORT, Server, wait_ready

SECONDS = 0.15  # for each figure, and at least MIN_CALLS
MIN_CALLS = 3
MAX_THREADS = 8
DTYPES = torch.bfloat16, torch.float32
LONG_TOKENS = 1024  # past it, local SDPA runs once on some of the heads, and its time is scaled
TOLERANCE = 0.04  # of the largest output, in bfloat16
NEW_TOKENS = 24
MODEL = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
    "max_position_embeddings": 1 << 16,
    "eos_token_id": None,
}


class Case(NamedTuple):
    name: str
    sq: int
    sk: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    is_cached: bool = False


def cases(device: str) -> list[Case]:
    longest = 16384 if device == "cuda" else 2048  # a CPU server would take minutes
    lengths = 512, longest // 4, longest
    return [
        Case("64 tokens, 12 heads, d64", 64, 64, 12, 12, 64),
        *(
            Case(f"A step on {sk:,} tokens, {how}", 1, sk, is_cached=how == "server cache")
            for sk in dict.fromkeys(lengths)
            for how in ("server cache", "context resent")
        ),
        *(Case(f"A prefill of {length:,} tokens", length, length) for length in dict.fromkeys(lengths)),
    ]


def timed(call: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """The median of milliseconds until the result is there, after a call that warms up; and the result."""
    times: list[float] = []
    while len(times) <= MIN_CALLS or sum(times[1:]) < SECONDS:
        began = time.perf_counter()
        if (out := call()).is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[1:]), out


def local(case: Case, q: Tensor, k: Tensor, v: Tensor) -> tuple[float, Tensor]:
    """SDPA in the faster of two dtypes, since only some processors are quick in bfloat16."""
    sdpa, heads = partial(scaled_dot_product_attention, is_causal=case.sq > 1, enable_gqa=True), case.heads
    if case.sq == 1:  # a group's heads as rows, which reads each key once
        q = q.view(1, case.kv_heads, -1, case.head_dim)
    elif case.sq > LONG_TOKENS:  # a whole head for each thread, so that none stands idle
        heads = torch.get_num_threads()
        k, v = (part.repeat_interleave(case.heads // case.kv_heads, 1)[:, :heads] for part in (k, v))
        q = q[:, :heads]
        sample = {dtype: [t[:, :, :LONG_TOKENS].to(dtype) for t in (q, k, v)] for dtype in DTYPES}
        dtype = min(DTYPES, key=lambda dtype: timed(partial(sdpa, *sample[dtype]))[0])
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        began, out = time.perf_counter(), sdpa(q, k, v)
        return 1000 * (time.perf_counter() - began) * case.heads / heads, out.float()
    tries = (timed(partial(sdpa, q.to(dtype), k.to(dtype), v.to(dtype))) for dtype in DTYPES)
    milliseconds, out = min(tries, key=lambda pair: pair[0])
    return milliseconds, out.reshape(1, heads, case.sq, case.head_dim).float()


def call_row(client: Client, device: str, case: Case) -> None:
    q = torch.randn(1, case.heads, case.sq, case.head_dim, device=device).bfloat16()
    k, v = torch.randn(2, 1, case.kv_heads, case.sk, case.head_dim, device=device).bfloat16()
    in_process, direct = timed(partial(attnd_kernels.attention, q, k, v, mask="b"))
    q, k, v = q.cpu(), k.cpu(), v.cpu()
    if case.is_cached:
        with client.create_cache(kv_heads=case.kv_heads, head_dim=case.head_dim, dtype=q.dtype) as cache:
            cache.append(k[:, :, :-1], v[:, :, :-1])
            sent = q, k[:, :, -1:].contiguous(), v[:, :, -1:].contiguous()
            out = cache.attention(*sent, mask="b")
            remote, _ = timed(partial(cache.attention, *sent, mask="b"))  # each appends one more token
    else:
        sent = q, k, v
        remote, out = timed(partial(client.attention, *sent, mask="b"))
    here, wanted = local(case, q, k, v)
    for came in out, direct:
        if not (came[:, : wanted.shape[1]].cpu() - wanted).abs().max() <= TOLERANCE * wanted.abs().max():
            sys.exit(f"{case.name}: the answer is not SDPA's.")
    moved, mark = sum(tensor.nbytes for tensor in (*sent, out)), "*" * (wanted.shape[1] < case.heads)
    cells = f"{moved / 1e6:,.2f}", f"{here:,.2f}{mark}", f"{in_process:,.2f}", f"{remote:,.2f}"
    print(f"| {case.name} | {' | '.join(cells)} | {here / remote:.2f}x |", flush=True)


class Clock:
    """A streamer for `generate`, which gives it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: Tensor, way: str, tokens: int) -> tuple[list[float], Tensor]:
    model.set_attn_implementation("sdpa" if way == "local" else "attnd")
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with attnd.hf.ServerCache(model.config) if way == "cache" else contextlib.nullcontext() as cache:
        result = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=tokens,
            do_sample=False,
            streamer=(clock := Clock()),
            output_logits=True,
            return_dict_in_generate=True,
            **{keyword: cache},
        )
    return clock.times, torch.cat(result.logits)


def generate_row(model: Any, length: int) -> None:
    prompt, cells, wanted = torch.randint(model.config.vocab_size, (1, length), device=model.device), [], None
    for way in "local", "stateless", "cache":
        generate(model, prompt[:, :256], way, 2)
        times, logits = generate(model, prompt, way, NEW_TOKENS)
        wanted = logits if wanted is None else wanted
        if not torch.allclose(logits, wanted, atol=1e-3):
            sys.exit(f"generate gave other logits with attnd ({way}).")
        step = statistics.median(late - early for early, late in pairwise(times[1:]))
        cells.append(f"{1000 * (times[1] - times[0]):,.0f} ms, then {1 / step:,.0f}/s")
    print(f"| {model.device.type} | {length:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True, help="the server's")
    device = parser.parse_args().device
    flags = "--port", PORT, "--device", device, "--workers", "1", "--cache-bytes", str(1 << 30)
    with Server("attnd", ["attnd", "serve", *flags]) as server, torch.no_grad():
        torch.manual_seed(0)
        # The server needs cores too, and torch's threads spin while they wait for it.
        torch.set_num_threads(threads := min(max(len(os.sched_getaffinity(0)) // 2, 1), MAX_THREADS))
        config = transformers.AutoConfig.for_model("llama", **MODEL)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()  # type: ignore[no-untyped-call]
        wait_ready([server], 900)
        if not server.ready:
            sys.exit(1)
        attnd.hf.register(client := Client(server.target.url))

        print(f"{client.info()['device']}; the caller's threads: {threads}; loopback; medians")
        print("Causal, bfloat16, 32/8 heads and d128 unless named. *: one call on some heads, scaled.\n")
        print("| call | moved, MB | SDPA on the CPU, ms | in process, ms | client, ms | SDPA over client |")
        print("|---|--:|--:|--:|--:|--:|")
        for case in cases(device):
            call_row(client, device, case)

        print(
            f"\ngenerate on a float32 Llama of {model.num_parameters() / 1e6:.0f}M random weights:", end=" "
        )
        print("4 layers, 8/2 heads, d128. The time to the first token, then tokens a second.\n")
        print("| model on | prompt | local SDPA | attnd, context resent | attnd, server cache |")
        print("|---|--:|--:|--:|--:|")
        for place in dict.fromkeys(["cpu", device]):
            for length in 128, 4096 if device == "cuda" else 1024:
                generate_row(model.to(place), length)


if __name__ == "__main__":
    main()
