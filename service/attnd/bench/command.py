"""`attnd bench`: prepares a workload, runs it and reports."""

import contextlib
import importlib.util
import resource
import signal
import sys
from collections.abc import Iterator

import orjson
from tqdm import tqdm

from attnd.bench import caches, report, workloads
from attnd.bench.load import Load
from attnd.bench.options import OPEN_LOOP_CALLERS, PRESETS, BenchOptions
from attnd.bench.result import Result
from attnd.bench.target import BenchError, BenchRequest, Target
from attnd.bench.workloads import Heads, Script


def bench(options: BenchOptions) -> None:
    """Raises BenchError if the load cannot run, if a result is wrong, or if no request succeeds."""
    if options.plot and importlib.util.find_spec("matplotlib") is None:  # before a load that may be long
        raise BenchError("--plot needs matplotlib: install it, or attnd with its extra, as 'attnd[bench]'")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the caches are deleted
    _allow_many_sockets()
    target, preset = Target(options.url, options.api_key, options.timeout), PRESETS[options.workload]
    heads, tokens = Heads(*preset.heads, options.dtype), options.tokens or preset.tokens
    callers = options.callers or (OPEN_LOOP_CALLERS if options.rate else 1)
    target.call(BenchRequest(path="/health/ready", method="GET"))

    pace = f"{options.rate:g} a second over {callers} connections" if options.rate else f"{callers} caller"
    pace += "s" if callers > 1 and not options.rate else ""
    title = f"{preset.description.format(tokens=tokens)}, {heads}: {pace} for {options.seconds:g} s"
    title = title[0].upper() + title[1:]
    print(title, end="\n\n", flush=True)
    with _scripts(options.workload, target, heads, tokens, callers) as scripts:
        load = Load(target, scripts, options.seconds, options.warmup, options.rate, options.processes)
        result = _run_with_progress(load)
    print(report.as_text(result))

    asked = {"workload": options.workload, "tokens": tokens, "dtype": heads.dtype, "callers": callers}
    asked |= {"rate": options.rate, "seconds": options.seconds, "processes": load.process_count}
    try:
        if options.json:
            options.json.write_bytes(orjson.dumps(asked | report.as_data(result), option=orjson.OPT_INDENT_2))
        if options.plot:
            from attnd.bench.plot import draw

            draw(result, title, options.plot)
    except OSError as error:
        raise BenchError(f"cannot save the result: {error}") from None
    if result.wrong:
        raise BenchError(f"the server gave a wrong answer: {result.wrong[0]}")
    if not result.rate:
        raise BenchError("no request got a good answer")


@contextlib.contextmanager
def _scripts(
    workload: str, target: Target, heads: Heads, tokens: int, callers: int
) -> Iterator[list[Script]]:
    if workload == "decode":
        with caches.filled(target, heads, tokens, callers) as filled:
            yield caches.steps(heads, filled)
        return
    if workload == "mixed":
        scripts = workloads.mixed(heads, tokens, callers)
    else:
        scripts = [[workloads.attention(heads, tokens, tokens, json=workload == "json")]] * callers
    # One untimed request first: an error then shows its message, and any kernel is compiled already.
    try:
        target.call(max(scripts[0], key=lambda request: request.size))
    except BenchError as error:
        if error.status != 429:
            raise
    yield scripts


def _run_with_progress(load: Load) -> Result:
    total, shape = load.warmup + load.seconds, "{percentage:3.0f}% |{bar}| {n:.0f}/{total:.0f} s"
    tqdm.monitor_interval = 0  # no thread, as the load's processes are forked
    with tqdm(total=total, bar_format=shape, leave=False, disable=None) as bar:
        return load.run(lambda seconds: bar.update(min(seconds, total) - bar.n))


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
