"""Checks and times several ways to compute one case, side by side."""

import math
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attnd_kernels import reference
from benchmarks.cases import Tensors
from benchmarks.peers import Call

CALLS = 5  # in one CUDA graph; or as few as last GRAPH_SECONDS, beside which starting a graph is negligible
GRAPH_SECONDS = 2e-3
ROUNDS = 15
CHECKED_BLOCK_ROWS = 1024


@dataclass
class Result:
    flops: int
    bound: float  # the promised accuracy
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def teraflops(self, name: str) -> float:
        return self.flops / self.seconds[name] / 1e12


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int
    out: Tensor
    call: Call  # holds the tensors that the graph reads


def race(t: Tensors, makers: Mapping[str, Callable[[Tensors], Call | None]]) -> Result:
    batch, heads = t.batch, t.case.heads
    samples = [(0, 0), (batch // 2, heads // 2), (batch - 1, heads - 1)]
    exact, plain = (torch.cat([_reference(t, *at, plain) for at in samples]) for plain in (False, True))
    result = Result(t.flops, reference.error_bound(exact, plain, t.case.dtype))

    def error(out: Tensor) -> float:
        got = torch.cat([t.sequence(out, n)[_checked_rows(t), head] for n, head in samples])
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
                call()  # keeps the device busy while the host prepares the next call
                calls = min(math.ceil(GRAPH_SECONDS / _device_seconds(call)), CALLS)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                for _ in range(calls):
                    out = call()
        except Exception as failure:
            result.failures[name] = f"{type(failure).__name__}: {str(failure).strip().splitlines()[0][:120]}"
            continue
        graphs[name] = Captured(graph, calls, out, call)

    times: dict[str, list[float]] = {name: [] for name in graphs}
    rng = random.Random(0)
    for _ in range(ROUNDS):
        for name in rng.sample(list(graphs), len(graphs)):
            graphs[name].graph.replay()
            times[name].append(_device_seconds(graphs[name].graph.replay) / graphs[name].calls)
    for name, captured in graphs.items():  # what the timed calls themselves wrote
        result.errors[name] = error(captured.out)
        result.seconds[name] = statistics.median(times[name])


def _device_seconds(launch: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    launch()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _checked_rows(t: Tensors) -> slice:
    """The reference holds all its scores at once, so under a `block_mask` it gets only the last rows."""
    return slice(-CHECKED_BLOCK_ROWS if t.case.blocks else 0, None)


def _reference(t: Tensors, n: int, head: int, plain: bool) -> Tensor:
    """One head of one sequence."""
    key_head = head * t.case.kv_heads // t.case.heads
    q, k, v = t.sequence(t.q, n)[:, head], t.sequence(t.k, n)[:, key_head], t.sequence(t.v, n)[:, key_head]
    options = {name: value for name, value in t.options.items() if name not in ("layout", "q_lens")}
    for name in options.keys() & {"alibi_slopes", "sink_logits"}:
        options[name] = options[name][head, None]
    if t.case.blocks:
        q = q[_checked_rows(t)]
        options["block_mask"] = t.block_mask[0, head, -len(q) // t.case.blocks[0] :]
    if t.case.bias == "relative":
        options["bias_values"] = options["bias_values"][:, head, None]
    elif "bias_values" in options:
        options["bias_values"] = options["bias_values"].expand(t.batch, -1, -1, -1)[n, head]
    out: Tensor = reference.attention(q, k, v, **options, plain=plain)
    return out
