"""Checks and times several ways to compute one case, side by side."""

import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from attnd_kernels import reference
from benchmarks.cases import Tensors
from benchmarks.peers import Call

CALLS = 5  # in one CUDA graph
ROUNDS = 15


@dataclass
class Result:
    flops: int
    bound: float  # the promised accuracy
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def teraflops(self, name: str) -> float:
        return self.flops / self.seconds[name] / 1e12


def race(t: Tensors, makers: Mapping[str, Callable[[Tensors], Call | None]]) -> Result:
    batch, heads = t.batch, t.case.heads
    samples = [(0, 0), (batch // 2, heads // 2), (batch - 1, heads - 1)]
    exact, plain = (torch.cat([_reference(t, *at, plain) for at in samples]) for plain in (False, True))
    result = Result(t.flops, reference.error_bound(exact, plain, t.case.dtype))

    def error(out: Tensor) -> float:
        got = torch.cat([t.sequence(out, n)[:, head] for n, head in samples])
        return float((got - exact).abs().max())

    measure({name: partial(make, t) for name, make in makers.items()}, error, result)
    return result


def measure(
    makers: Mapping[str, Callable[[], Call | None]], error: Callable[[Tensor], float], result: Result
) -> None:
    """Device time from CUDA graphs: the median over rounds.

    A GPU's clock follows its recent power draw. So each round has another order, and each timed replay
    follows an untimed one of the same graph.
    """
    graphs = {}
    stream = torch.cuda.Stream()
    for name, make in makers.items():
        try:
            call = make()
            if call is None:
                continue
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                call()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                for _ in range(CALLS):
                    out = call()
        except Exception as failure:
            result.failures[name] = f"{type(failure).__name__}: {str(failure).strip().splitlines()[0][:120]}"
            continue
        graphs[name] = graph, out, call

    times: dict[str, list[float]] = {name: [] for name in graphs}
    rng = random.Random(0)
    for _ in range(ROUNDS):
        for name in rng.sample(list(graphs), len(graphs)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graphs[name][0].replay()
            start.record()
            graphs[name][0].replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / 1e3 / CALLS)
    for name, (_, out, _) in graphs.items():  # what the timed calls themselves wrote
        result.errors[name] = error(out)
        result.seconds[name] = statistics.median(times[name])


def _reference(t: Tensors, n: int, head: int, plain: bool) -> Tensor:
    """One head of one sequence."""
    key_head = head * t.case.kv_heads // t.case.heads
    q, k, v = t.sequence(t.q, n)[:, head], t.sequence(t.k, n)[:, key_head], t.sequence(t.v, n)[:, key_head]
    options = {name: value for name, value in t.options.items() if name not in ("layout", "q_lens")}
    for name in options.keys() & {"alibi_slopes", "sink_logits"}:
        options[name] = options[name][head, None]
    if t.case.bias == "relative":
        options["bias_values"] = options["bias_values"][:, head, None]
    elif "bias_values" in options:
        options["bias_values"] = options["bias_values"].expand(t.batch, -1, -1, -1)[n, head]
    out: Tensor = reference.attention(q, k, v, **options, plain=plain)
    return out
