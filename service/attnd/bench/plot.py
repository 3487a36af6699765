"""Draws a result. Only this module needs matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from attnd.bench.report import status_name
from attnd.bench.result import GOOD, NOT_SENT, Result

DOTS = 5000  # the most for one status, beside its slowest
BINS = 20
TAIL_TICKS = {1: "0", 2: "p50", 10: "p90", 100: "p99", 1000: "p99.9", 10_000: "p99.99"}


def draw(result: Result, title: str, path: Path) -> None:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    figure.suptitle(title, fontsize=11)
    course, tail, rates = figure.subplots(1, 3)
    tail.sharey(course)
    edges = np.linspace(0, result.seconds, BINS + 1)
    for index, (status, count) in enumerate(result.counts.items()):
        color = "C0" if status == GOOD else f"C{index + (GOOD not in result.counts)}"
        due, latencies = (values[result.statuses == status] for values in (result.due, result.latencies))
        heights = np.histogram(due, edges)[0] * BINS / result.seconds
        rates.stairs(
            heights, edges, baseline=None, color=color, lw=1.5, label=f"{status_name(status)}: {count:,}"
        )
        if status == NOT_SENT:
            continue
        order = np.argsort(latencies)
        shown = np.union1d(order[:: count // DOTS + 1], order[-100:])
        course.plot(due[shown], 1000 * latencies[shown], ".", color=color, markersize=3, alpha=0.5)
        # On this axis each further nine of the percentile is one step.
        slower = np.unique(np.geomspace(1, count, 400).round().astype(int))
        tail.plot(count / slower, 1000 * latencies[order[-slower]], color=color)

    course.set(title="Latency over time", xlabel="seconds", ylabel="ms", yscale="log")
    low, high = course.get_ylim()
    course.yaxis.set_major_locator(LogLocator(subs=range(1, 10) if high < 5 * low else (1, 2, 5)))
    course.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    course.yaxis.set_minor_formatter(NullFormatter())
    tail.set(title="Latency by percentile", ylabel="ms", xscale="log")
    ticks = [tick for tick in TAIL_TICKS if tick <= len(result.statuses)]
    tail.set_xticks(ticks, [TAIL_TICKS[tick] for tick in ticks])
    tail.set_xticks([], minor=True)
    rates.set(title="Requests by status", xlabel="seconds", ylabel="a second")
    rates.set_ylim(0, 1.25 * rates.get_ylim()[1])
    if result.counts:
        rates.legend(frameon=False, ncols=2, loc="upper left")
    for axes in course, tail, rates:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
