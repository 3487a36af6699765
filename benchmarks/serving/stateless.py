"""The cases with no cache."""

from collections.abc import Iterator
from dataclasses import replace

from attnd.bench import workloads
from attnd.bench.load import Load, Running
from attnd.bench.workloads import Heads
from benchmarks.serving.rig import LLAMA, WARMUP, Rig, Row, checked, echoed, faster, mb, ms, per_second

SMALL = Heads(8, 8, 64)


def lone(rig: Rig) -> Iterator[Row]:
    """One caller with 12 heads of 512 tokens, in both encodings."""
    heads, tokens = Heads(12, 12, 64), rig.size(512, 64)
    lists, binary = (workloads.attention(heads, tokens, tokens, json=json) for json in (True, False))
    naive = rig.measure([[lists]], 3, rig.server("naive"))
    typed = rig.measure([[replace(lists, path="/typed")]], 2, rig.server("naive"))
    case, ours = f"JSON lists, 12x{tokens}x64, one caller", rig.measure([[lists]])
    yield faster(case, ours, "naive", naive, 8)._replace(result=ours)
    yield faster("", ours, "naive with a response model", typed, None)

    ours = rig.measure([[binary]])
    yield faster("The same as safetensors", ours, "naive", naive, 200)._replace(result=ours)
    litserve = rig.best_litserve("one caller", [[binary]], 2, lambda result: result.latency(50))
    yield faster("", ours, "LitServe", litserve, 2)


def mixed(rig: Rig) -> Iterator[Row]:
    callers, longest = rig.size(64, 8), rig.size(512, 64)
    scripts = workloads.mixed(SMALL, longest, callers)
    with rig.profiled("A mixed request"):
        ours = rig.measure(scripts, 3)
    peer = rig.best_litserve(f"{callers} callers", scripts, 3, lambda result: -result.rate)
    case, ratio = f"{callers} callers, lengths of 16 to {longest}, mixed masks", ours.rate / peer.rate
    yield Row(case, per_second(ours), f"LitServe {per_second(peer)}", f"{ratio:.2f}x", "5x", ratio >= 5, ours)
    mine, its = ours.latency(99), peer.latency(99)
    yield Row("", f"p99 {ms(mine)}", f"LitServe {ms(its)}", "", "lower", mine < its)


def large(rig: Rig) -> Iterator[Row]:
    tokens = rig.size(4096, 128)
    request = workloads.attention(Heads(32, 32, 128), tokens, tokens)
    answer_size = len(rig.server().target.call(request))
    ours, whole, part = (rig.measure([[r]]) for r in (request, echoed(request), echoed(request, answer_size)))
    mine, its, strict = (result.latency(50) for result in (ours, whole, part))
    case, met = f"A request of {mb(request.size)}", mine <= 1.3 * its
    yield Row(case, ms(mine), f"echo {ms(its)}", f"{mine / its:.2f}x the time", "at most 1.3x", met, ours)
    beside = f"echo of only our answer's {mb(answer_size)} {ms(strict)}"
    yield Row("", ms(mine), beside, f"{mine / strict:.2f}x the time")


def fairness(rig: Rig) -> Iterator[Row]:
    """The small requests arrive on their own, since a stalled closed loop would send fewer of them."""
    tokens, rate, seconds = rig.size(16384, 256), rig.size(500, 50), rig.seconds(4)
    small, prefill = workloads.mixed(SMALL, rig.size(512, 64), 64), workloads.attention(LLAMA, tokens, tokens)
    with rig.server().awake() as target:
        for request in prefill, small[0][0]:
            target.call(request)
        load = Load(target, small, seconds, WARMUP, rate, processes=2)
        alone = checked(load.run(), "attnd")
        # The stream outlasts the small requests, so that all of them meet it.
        with Running(Load(target, [[prefill]], seconds + 2 * WARMUP)) as stream:
            beside = checked(load.run(), "attnd")
            prefills = checked(stream.result(), "attnd")
    mine, its = beside.latency(99), alone.latency(99)
    case = f"{rate} small requests a second, beside {tokens:,}-token prefills"
    figure = f"{1000 * (mine - its):+.2f} ms"
    yield Row(case, f"p99 {ms(mine)}", f"alone {ms(its)}", figure, "within 5 ms", mine - its <= 0.005, beside)
    yield Row(f"Those prefills, of {mb(prefill.size)}", ms(prefills.latency(50)), result=prefills)
