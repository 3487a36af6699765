"""What the cases share: the servers, a checked measurement, and the table's rows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from attnd.bench.load import Load
from attnd.bench.result import GOOD, Result
from attnd.bench.target import BenchError, BenchRequest
from attnd.bench.workloads import Heads, Script
from benchmarks.serving.servers import Server, metrics

LLAMA = Heads(32, 8, 128)
WARMUP = 0.5  # seconds
TRIAL = 0.8  # seconds, for each of LitServe's settings


class Row(NamedTuple):
    case: str
    ours: str
    beside: str = ""
    figure: str = ""
    target: str = ""
    met: bool | None = None
    result: Result | None = None  # ours, for its stages


@dataclass
class Rig:
    servers: dict[str, list[Server]]
    smoke: bool  # scaled down, to show that it runs
    notes: list[str] = field(default_factory=list)

    def server(self, kind: str = "attnd") -> Server:
        return self.servers[kind][0]

    def size(self, full: int, smoke: int) -> int:
        return smoke if self.smoke else full

    def seconds(self, full: float) -> float:
        return full / 4 if self.smoke else full

    def measure(self, scripts: Sequence[Script], seconds: float = 2, server: Server | None = None) -> Result:
        """A closed loop, in which every answer must be good."""
        server = server or self.server()
        with server.awake() as target:
            # For any compile. A decode step may be sent twice, since it names its position.
            target.call(scripts[0][0])
            return checked(
                Load(target, scripts, self.seconds(seconds), self.seconds(WARMUP)).run(), server.name
            )

    @contextlib.contextmanager
    def profiled(self, name: str) -> Iterator[None]:
        """Notes the processor's time for each request inside."""
        server = self.server()

        def read() -> tuple[float, ...]:
            busy = map(server.busy_seconds, ("attnd.api.main", "attnd.engine.main"))
            return metrics(server.target)["attnd_requests_total"], *busy

        before = read()
        yield
        requests, workers, engine = (now - then for now, then in zip(read(), before, strict=True))
        times = f"a worker {1e6 * workers / requests:.0f} µs, and the engine {1e6 * engine / requests:.0f} µs"
        self.notes.append(f"{name} takes {times}.")

    def best_litserve(
        self, case: str, scripts: Sequence[Script], seconds: float, cost: Callable[[Result], float]
    ) -> Result:
        """Tries each setting briefly, then measures the best as long as attnd."""
        trials, tried = {}, []
        for server in self.servers["litserve"]:
            try:
                trial = trials[server] = self.measure(scripts, TRIAL, server)
                tried.append(f"{server.name}: {per_second(trial)}, median {ms(trial.latency(50))}")
            except BenchError as error:
                tried.append(f"{server.name} failed: {error}")
        self.notes.append(f"LitServe's trials for {case}:" + "".join(f"\n  - {line}" for line in tried))
        if not trials:
            raise BenchError("no LitServe ran")
        best = min(trials, key=lambda server: cost(trials[server]))
        return min(trials[best], self.measure(scripts, seconds, best), key=cost)  # any luck is LitServe's


def checked(result: Result, name: str, allowed: Sequence[int] = (GOOD,)) -> Result:
    if result.wrong:
        raise BenchError(f"{name} gave a wrong answer: {result.wrong[0]}")
    if result.counts.keys() - allowed or not result.checked:
        raise BenchError(f"{name} answered {result.counts}: {result.errors}")
    return result


def echoed(request: BenchRequest, size: int | None = None) -> BenchRequest:
    """The same bytes for the echo route, which returns all of them or the first `size`."""

    def check(answer: bytes) -> str | None:
        return None if answer == b"".join(request.body)[:size] else "the echo differs from the body"

    return replace(request, path="/echo" if size is None else f"/echo?{size}", check=check)


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{3 if seconds < 0.001 else 2 if seconds < 0.1 else 0}f} ms"


def mb(size: float) -> str:
    return f"{size / 1e6:,.{1 if size < 1e8 else 0}f} MB"


def per_second(result: Result) -> str:
    return f"{result.rate:,.0f}/s"


def faster(case: str, ours: Result, name: str, peer: Result, target: float | None) -> Row:
    """A lone caller's median latencies."""
    ratio = peer.latency(50) / ours.latency(50)
    row = Row(case, ms(ours.latency(50)), f"{name} {ms(peer.latency(50))}", f"{ratio:.2f}x")
    return row._replace(target=f"{target:g}x", met=ratio >= target) if target else row
