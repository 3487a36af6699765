"""Draws the speeds that `benchmarks.gpu --json` saved: `python -m benchmarks.chart speeds.json chart.svg`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

OURS = "attnd"
SUITES = {
    "plain": "Plain attention",
    "short": "Short sequences",
    "features": "Masks, biases and more",
    "sparse": "Sparse masks",
    "models": "Other models' shapes",
    "untuned": "Shapes not tuned on",
}
WIN, LOSS, PEER = "#1f6fb2", "#d1603d", "#b8bec6"
BAR = 0.4  # of a row's height


def draw_suite(axes: Any, title: str, cases: dict[str, dict[str, Any]]) -> None:
    for row, case in enumerate(cases.values()):
        peer, speeds = case["fastest_peer"], case["teraflops"]
        ratio = speeds[OURS] / speeds[peer]
        bars = [
            (row - BAR / 2, speeds[OURS], WIN if ratio >= 1 else LOSS, f"{ratio:.2f}x"),
            (row + BAR / 2, speeds[peer], PEER, peer),
        ]
        for place, speed, colour, label in bars:
            axes.bar_label(axes.barh(place, speed, BAR, color=colour), [label], padding=3, fontsize=7)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_title(title, loc="left", fontweight="bold")
    axes.margins(x=0.08)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(saved: dict[str, Any]) -> Figure:
    suites = {title: saved["suites"][name] for name, title in SUITES.items() if name in saved["suites"]}
    rows = [len(cases) for cases in suites.values()]
    figure = Figure((9, 0.3 * sum(rows) + 1.6), layout="constrained")
    panels = figure.subplots(len(suites), sharex=True, height_ratios=rows, squeeze=False)[:, 0]
    for axes, (title, cases) in zip(panels, suites.items(), strict=True):
        draw_suite(axes, title, cases)
    panels[-1].set_xlabel(f"TFLOP/s on an {saved['card']}")
    keys = {f"{OURS}, ahead": WIN, f"{OURS}, behind": LOSS, "the fastest peer": PEER}
    patches = [Patch(color=colour, label=label) for label, colour in keys.items()]
    figure.legend(handles=patches, loc="outside upper right", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speeds", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    saved = json.loads(arguments.speeds.read_text())
    if not SUITES.keys() & saved["suites"].keys():
        parser.error(f"{arguments.speeds} holds none of the suites {', '.join(SUITES)}")
    with rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": OURS}):
        draw(saved).savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
