"""What the host adds: planning, launching and compiling, on mixes of lengths and masks not seen before."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnd_kernels import attention, reference
from attnd_kernels.backends.base import Job
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.eager import dispatcher_for
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo
from benchmarks.peers import flash_attention_3

SEQUENCES, HEADS, KV_HEADS, HEAD_DIM = 64, 32, 8, 128
MIXES = 40
PLAN_TARGET_MS = 0.3
BATCH_TARGET, PREPARED_TARGET = (
    3.0,
    1.5,
)  # over the peer's speed: without checking and preparing, and with them


class Request(NamedTuple):
    tensors: dict[str, Tensor]  # bshd
    left: int  # of its window; -1 for none
    right: int


def draw_mix(rng: random.Random) -> list[Request]:
    """16 to 512 tokens each: a third with no mask, a third causal, a third with a sliding window."""
    requests = []
    for _ in range(SEQUENCES):
        tokens = rng.randint(16, 512)
        shapes = {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}
        tensors = {
            n: torch.randn(1, tokens, h, HEAD_DIM, device="cuda", dtype=torch.bfloat16)
            for n, h in shapes.items()
        }
        requests.append(Request(tensors, *rng.choice([(-1, -1), (-1, 0), (rng.randint(8, 256), 0)])))
    return requests


def options(request: Request) -> dict[str, Any]:
    return {"layout": "bshd", "mask": f"b:{request.left},{request.right}"}


def make_jobs(dispatcher: Dispatcher, mix: list[Request]) -> list[Job]:
    """The service does this for each request as it arrives: the check in one process, the rest in another."""
    jobs = []
    for request in mix:
        shapes = {name: TensorInfo(tuple(t.shape), "bfloat16") for name, t in request.tensors.items()}
        jobs.append(dispatcher.prepare(check(shapes, **options(request)), request.tensors))
    return jobs


def peer_calls(mix: list[Request], fa3: Any) -> list[Tensor]:
    """One call for each request: FA2's bare operator, or FA3 where it is given and takes the mask."""
    outputs = []
    for (q, k, v), left, right in ((r.tensors.values(), r.left, r.right) for r in mix):
        if fa3 and left < 0:
            outputs.append(fa3.flash_attn_func(q, k, v, causal=right == 0))
        else:
            window = {"window_size_left": left, "window_size_right": right} if left >= 0 else {}
            arguments = q, k, v, None, None, q.shape[1], q.shape[1], 0.0, right == 0, False
            outputs.append(torch.ops.aten._flash_attention_forward.default(*arguments, **window)[0])
    return outputs


def timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, and the milliseconds until the call returned and until the device was done."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    returned = time.perf_counter()
    torch.cuda.synchronize()
    return result, (returned - start) * 1e3, (time.perf_counter() - start) * 1e3


def require_right(out: Tensor, tensors: dict[str, Tensor], spec: dict[str, Any]) -> None:
    exact, plain = (reference.attention(*tensors.values(), **spec, plain=plain) for plain in (False, True))
    if not float((out - exact).abs().max()) <= reference.error_bound(exact, plain, out.dtype):
        raise SystemExit(f"wrong output for {spec}")


def measure(dispatcher: Dispatcher, mix: list[Request], rng: random.Random) -> dict[str, float]:
    times = {}
    jobs, times["prepare"], _ = timed(partial(make_jobs, dispatcher, mix))
    if not dispatcher.is_compiled(jobs[0]):
        dispatcher.compile(jobs[0])
    _, times["plan"], times["batch"] = timed(partial(dispatcher.run, jobs))
    sample = rng.randrange(SEQUENCES)
    require_right(jobs[sample].outputs["out"], mix[sample].tensors, options(mix[sample]))
    installed = flash_attention_3()
    for name, fa3 in [("FA2", None)] + [("FA3 and FA2", installed)] * bool(installed):
        outputs, _, times[name] = timed(partial(peer_calls, mix, fa3))
        require_right(outputs[sample], mix[sample].tensors, options(mix[sample]))

    q, k, v = (torch.cat([request.tensors[name][0] for request in mix]) for name in "qkv")
    lengths = [request.tensors["q"].shape[1] for request in mix]
    _, times["call"], _ = timed(partial(attention, q, k, v, layout="thd", q_lens=lengths, mask="causal"))
    return times


def compiles_after_warm_up(dispatcher: Dispatcher, rng: random.Random) -> int:
    dispatcher.warm_up()
    before = dispatcher.compiles
    for _ in range(100):
        dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
        size, rows, keys = rng.choice([64, 128]), rng.randint(1, 400), rng.randint(1, 3000)
        q, k, v = (torch.randn(2, 4, n, size, device="cuda", dtype=dtype) for n in (rows, keys, keys))
        left, right, sinks = (rng.randint(0, 300) for _ in range(3))
        chunked = {"type": "chunked", "size": left + 1, "align": "bottom_right"}
        masks: list[Any] = [
            None,
            "t",
            "b",
            f"b:{left},{right}",
            f"t:{left},0,{sinks}",
            f"g:{left},{right}",
            chunked,
        ]
        attention(q, k, v, mask=rng.choice(masks))
    return dispatcher.compiles - before


def report() -> None:
    rng, dispatcher = random.Random(0), dispatcher_for(torch.device("cuda", torch.cuda.current_device()))
    compiles = compiles_after_warm_up(dispatcher, rng)
    report_mixes(dispatcher, rng)
    print(f"| compiles in 100 requests of new lengths and masks | {compiles} | 0: {verdict(compiles == 0)} |")


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def report_mixes(dispatcher: Dispatcher, rng: random.Random) -> None:
    runs = [measure(dispatcher, draw_mix(rng), rng) for _ in range(MIXES)]
    ms = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    peer = min(ms.keys() & {"FA2", "FA3 and FA2"}, key=ms.__getitem__)
    ratio, with_prepare = ms[peer] / ms["batch"], ms[peer] / (ms["batch"] + ms["prepare"])

    rows = [
        ("host: 64 sequences of 16 to 512 tokens, 32/8, d128", "figure", "target"),
        ("---", "---", "---"),
        (
            "plan and launch 64 jobs with mixed masks",
            f"{ms['plan']:.3f} ms",
            f"{PLAN_TARGET_MS} ms: {verdict(ms['plan'] < PLAN_TARGET_MS)}",
        ),
        ("the same until the device is done", f"{ms['batch']:.3f} ms", ""),
        (
            f"one peer call for each ({peer})",
            f"{ms[peer]:.3f} ms, or {ratio:.2f}x",
            f"{BATCH_TARGET:g}x: {verdict(ratio >= BATCH_TARGET)}",
        ),
        (
            "checking and preparing the 64 jobs first",
            f"{ms['prepare']:.3f} ms; with it, {with_prepare:.2f}x",
            f"{PREPARED_TARGET:g}x: {verdict(with_prepare >= PREPARED_TARGET)}",
        ),
        ("one `attention` call with 64 packed sequences, until it returns", f"{ms['call']:.3f} ms", ""),
    ]
    print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)
