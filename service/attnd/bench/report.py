"""A result as text, and as data for programs."""

import numpy as np

from attnd.bench.result import NO_RESPONSE, NOT_SENT, Result

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}


def status_name(status: int) -> str:
    return {NO_RESPONSE: "no answer", NOT_SENT: "not sent"}.get(status, str(status))


def stages_text(result: Result) -> str:
    return ", ".join(f"{name} {1000 * seconds:.3f}" for name, seconds in result.stages.items())


def as_text(result: Result) -> str:
    rows = [["status", "count", *(f"{name} ms" for name in PERCENTILES)]]
    for status, count in result.counts.items():
        latencies = (
            f"{1000 * result.latency(percentile, status):.3f}" for percentile in PERCENTILES.values()
        )
        rows.append([status_name(status), f"{count:,}", *(latencies if status != NOT_SENT else ())])
    lines = [row[0].ljust(10) + "".join(cell.rjust(11) for cell in row[1:]) for row in rows]
    lines += ["", f"{result.rate:,.1f} good answers a second"]
    if result.stages:
        lines.append(f"Median ms in the server: {stages_text(result)}")
    if result.delays.any():
        median, high = 1000 * np.percentile(result.delays, [50, 99])
        lines.append(f"Of the latency, ms before the request left: p50 {median:.3f}, p99 {high:.3f}")
    lines += [f"The first {status}: {text}" for status, text in sorted(result.errors.items())]
    lines.append(f"Checked {result.checked} answers against float64: {len(result.wrong) or 'none'} wrong")
    return "\n".join(lines)


def as_data(result: Result) -> dict[str, object]:
    return {
        "good_per_second": result.rate,
        "statuses": {
            status_name(status): {
                "count": count,
                "latency_ms": {name: 1000 * result.latency(p, status) for name, p in PERCENTILES.items()},
            }
            for status, count in result.counts.items()
        },
        "median_stages_ms": {name: 1000 * seconds for name, seconds in result.stages.items()},
        "errors": {str(status): text for status, text in result.errors.items()},
        "checked": result.checked,
        "wrong": result.wrong,
    }
