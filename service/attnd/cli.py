"""The `attnd` command."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from attnd import __version__
from attnd.bench.options import OPEN_LOOP_CALLERS, PRESETS, Options
from attnd.bench.target import BenchError
from attnd.commands.invocation import Invocation
from attnd.errors import StartupError
from attnd.logs import LEVELS
from attnd.settings import Settings


class Flag(NamedTuple):
    convert: Callable[[str], object]
    help: str


def _integer(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?([eE][0-9]{1,2})?", text):
            number = Decimal(text)
            if least <= number <= most and number == int(number):
                return int(number)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return convert


def _matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"must be {wanted}")  # with no echo: it may be the key
        return text

    return convert


def _number(least: float, most: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= float(text) <= most:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least:g} to {most:g}")

    return convert


def _one_of(*names: str) -> Callable[[str], str]:
    return _matching("|".join(names), f"one of {', '.join(names)}")


def _url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):  # a bad port or host name
        parts = urlsplit(url)
        plain = re.fullmatch(r"https?://[!-~]+", url) and not set(url) & set("@?#")
        if plain and parts.port != 0 and (parts.hostname or "").encode("idna"):
            return url
    raise argparse.ArgumentTypeError("must be a server's address, such as http://127.0.0.1:8000")


def _new_file(*suffixes: str) -> Callable[[str], Path]:
    def convert(text: str) -> Path:
        path = Path(text)
        if suffixes and path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(suffixes)}")
        if path.is_dir() or not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
        return path

    return convert


_key = _matching(r"[!-~]+", "printable ASCII with no spaces, and not empty")
_MAX_KEY_FILE_BYTES = 1 << 16


def _key_from_file(path: str) -> str:
    """Editors and shells add a line end, and on Windows a byte-order mark or UTF-16."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_KEY_FILE_BYTES + 1)
        if len(content) > _MAX_KEY_FILE_BYTES:
            raise argparse.ArgumentTypeError(f"must have at most {_MAX_KEY_FILE_BYTES} bytes")
        return _key(content.decode(json.detect_encoding(content), errors="replace").strip())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read the file: {error.strerror}") from None
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"the file must hold the key alone, which {error}") from None


_BYTES = _integer(1, 1 << 40)
FLAGS = {
    "host": Flag(_matching(r"\S+", "an address or a host name"), "address to listen on (127.0.0.1)"),
    "port": Flag(_integer(0, 65535), "port to listen on; 0 picks a free one (8000)"),
    "device": Flag(
        _matching(r"auto|cpu|cuda(:[0-9]{1,3})?", "auto, cpu, cuda or cuda:N"),
        "auto, cpu, cuda or cuda:N (auto)",
    ),
    "max_body_bytes": Flag(_BYTES, "largest body and answer; JSON is at most 256 MiB (1 GiB)"),
    "max_flops": Flag(_integer(1, 10**30), "most work in one request (2^50 on a GPU, 2^42 on a CPU)"),
    "max_queue_bytes": Flag(_BYTES, "most memory that admitted requests hold together (4 GiB)"),
    "max_queue_requests": Flag(_integer(1, 1 << 24), "most requests admitted at once (4096)"),
    "cache_bytes": Flag(
        _integer(0, 1 << 42),
        "memory for caches and resident tensors (half of what is free on a GPU, a quarter on a CPU)",
    ),
    "replica": Flag(
        _matching(r"[A-Za-z0-9_-]{1,128}", "1 to 128 letters, digits, hyphens and underscores"),
        "this server's name in X-Attnd-Replica (the host's name, a hyphen and the port)",
    ),
    "api_key": Flag(
        _key,
        "require 'Authorization: Bearer API_KEY' (none)",
    ),
    "api_key_file": Flag(_key_from_file, "the same, with the key in this file"),
    "workers": Flag(_integer(1, 64), "HTTP processes (half of the cores, up to 8)"),
    "stall_seconds": Flag(_number(0.5, 86400), "cut off a caller that stalls in sending or reading (30)"),
    "hang_seconds": Flag(_number(1, 86400), "restart an engine or a worker that makes no progress (20)"),
    "spin_seconds": Flag(_number(0, 1), "stay awake after a request (0.002 with a GPU and 8 cores; else 0)"),
    "drain_notice_seconds": Flag(
        _number(0, 86400), "after SIGTERM, fail readiness but take requests for this long (0)"
    ),
    "drain_cache_seconds": Flag(
        _number(0, 86400), "after SIGTERM, take requests for up to this long while caches are left (0)"
    ),
    "shared_memory": Flag(
        _one_of("off", "system", "cuda", "all"),
        "let /v2 callers register shared memory: off, system, cuda or all (off)",
    ),
    "log_level": Flag(
        lambda text: _one_of(*LEVELS)(text.lower()),
        "debug, which logs every request; info, warning or error (info)",
    ),
}
BENCH_FLAGS = {
    "workload": Flag(
        _one_of(*PRESETS),
        "; ".join(f"{name}: {p.description.format(tokens=p.tokens)}" for name, p in PRESETS.items())
        + " (mixed)",
    ),
    "tokens": Flag(_integer(1, 1 << 20), "another length for the workload"),
    "dtype": Flag(_one_of("bfloat16", "float16", "float32"), "bfloat16, float16 or float32 (bfloat16)"),
    "callers": Flag(
        _integer(1, 1 << 14),
        f"connections, each with one request at a time (1; {OPEN_LOOP_CALLERS} with --rate)",
    ),
    "rate": Flag(_number(0.01, 1e6), "an open loop: requests a second, at random times (a closed loop)"),
    "seconds": Flag(_number(0.1, 86400), "how long to measure (10)"),
    "warmup": Flag(_number(0, 86400), "seconds of load before that (1)"),
    "timeout": Flag(_number(0.1, 86400), "seconds to wait for an answer before and after the load (60)"),
    "processes": Flag(_integer(1, 256), "processes that share the callers (a quarter of the cores, up to 8)"),
    "api_key": FLAGS["api_key"]._replace(help="the server's key; also ATTND_API_KEY (none)"),
    "json": Flag(_new_file(), "also save the figures in this file"),
    "plot": Flag(_new_file(".png", ".svg", ".pdf"), "draw the latencies in this .png, .svg or .pdf file"),
}

_LENGTH, _TILE_SIDE = _integer(0, (1 << 30) - 1), _integer(1, 1 << 20)


def _tile(text: str) -> tuple[int, int]:
    rows, *keys = re.split("[x,]", text.lower(), maxsplit=1)
    return _TILE_SIDE(rows), _TILE_SIDE(keys[0] if keys else rows)


# A request's options stay text here. They are read as the server reads its query string.
_OPTION_FLAGS = {
    "mask": Flag(str, "such as b, t:127,0 or an object's JSON text (none)"),
    "bias": Flag(str, "such as alibi or e:1 (as the tensors imply)"),
    "layout": Flag(str, "an order of sd, hsd, bsd or bhsd; or thd (sd for 2 axes, bhsd for 4)"),
    "v_layout": Flag(str, "another order of those letters, for v alone"),
    "q_lens": Flag(str, "each sequence's rows, such as 3,5"),
    "kv_lens": Flag(str, "each sequence's keys"),
    "scale": Flag(str, "of the scores (1/sqrt(head size))"),
    "softcap": Flag(str, "of the scores (none)"),
    "dtype": Flag(str, "of q, k and v where they are JSON's nested lists (float32)"),
}
_SERVER_OPTION_FLAGS = {
    "timeout_ms": Flag(str, "with --url: give up after this long"),
    "refs": Flag(str, "with --url: resident tensors' ids by name, as JSON text"),
    "caches": Flag(str, "with --url: a cache's id for each sequence, with commas between"),
    "layer": Flag(str, "with --caches: the layer (0)"),
    "positions": Flag(str, "with --caches: each one's length before this request"),
    "mask_span": Flag(str, "with --caches: new, if mask_values covers only the appended keys"),
}
EXPLAIN_FLAGS = {
    "sq": Flag(_LENGTH, "rows (as --sk; 16 with neither)"),
    "sk": Flag(_LENGTH, "keys (as --sq)"),
    "bias": Flag(str, "also check this bias, and show its canonical form"),
    "tile": Flag(_tile, "draw the tiles that the kernels skip, of this size: 64, or 64x32 for rows x keys"),
    "format": Flag(_one_of("text", "json", "svg"), "text, json or svg (by the name of --output; else text)"),
}
RUN_FLAGS = {
    **_OPTION_FLAGS,
    "device": FLAGS["device"],
    "backend": Flag(_one_of("hopper", "portable", "cpu"), "insist on hopper, portable or cpu (the fastest)"),
    "url": Flag(_url, "compute on this server, and not in this process"),
    "api_key": BENCH_FLAGS["api_key"],
    **_SERVER_OPTION_FLAGS,
}
CHECK_FLAGS = {
    **_OPTION_FLAGS,
    "lse_layout": Flag(str, "the order of lse's axes, such as bhs (q's layout without d)"),
    "tile": Flag(_tile, "your kernel's tile, to report by: 64, or 128x64 for rows x keys (64)"),
    "device": FLAGS["device"]._replace(help="for the reference: auto, cpu, cuda or cuda:N (auto)"),
    "format": Flag(_one_of("text", "json"), "text or json (text)"),
}


def _add_tools(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    """The commands in `attnd.commands`."""
    explain = add_command(
        "explain", EXPLAIN_FLAGS, "draw a mask", "Draws a mask and counts what it shows, with no server."
    )
    explain.add_argument("mask", metavar="MASK", help="such as b, b:128,0 or an object's JSON text")
    explain.add_argument("-o", "--output", type=_new_file(), help="write to this file")

    options = "Options come from the files' metadata; a later file wins, and a flag wins over all."
    run = add_command("run", RUN_FLAGS, "compute a file", f"Computes the attention in a file. {options}")
    run.add_argument("-o", "--output", type=_new_file(), required=True, help="the safetensors file to write")
    for name in "lse", "probs":
        run.add_argument(f"--return-{name}", action=argparse.BooleanOptionalAction, help=f"also write {name}")
    run.add_argument("--outputs-only", action="store_true", help="leave the input tensors out of the output")

    check = add_command(
        "check",
        CHECK_FLAGS,
        "compare a file's out with the float64 reference",
        f"Compares out, and any lse and probs, with the float64 reference. {options} "
        "Exits with 0 within the promised accuracy, 1 outside it, and 2 on bad input.",
    )
    for command in run, check:
        command.add_argument("files", nargs="+", metavar="FILE", help="safetensors or JSON; - is stdin")


def parse_settings(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> Settings | Options | Invocation:
    """What a command line asks for. Flags win over the environment. Exits with status 2 on a bad one."""
    parser = argparse.ArgumentParser(prog="attnd", description="Attention as a service.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"attnd {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def add_command(name: str, flags: Mapping[str, Flag], summary: str, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=summary, description=text, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        for flag_name, flag in flags.items():
            command.add_argument(f"--{flag_name.replace('_', '-')}", type=flag.convert, help=flag.help)
        return command

    serve = add_command(
        "serve",
        FLAGS,
        "serve attention over HTTP",
        "Serves attention over HTTP. Each flag may also be ATTND_<NAME> in the environment.",
    )
    bench = add_command(
        "bench",
        BENCH_FLAGS,
        "put a server under load",
        "Puts a server under load, measures its latency and checks a sample of its answers.",
    )
    bench.add_argument("url", type=_url, metavar="URL", help="the server, such as http://127.0.0.1:8000")
    _add_tools(add_command)
    values = vars(parser.parse_args(arguments))
    command = values.pop("command")
    serving = command == "serve"

    keys = {"api_key", "api_key_file"}
    given = set(values) | (keys if keys & set(values) else set())
    for name in FLAGS if serving else ["api_key"] if "url" in values else []:
        variable = f"ATTND_{name.upper()}"
        text = environment.get(variable)
        # Kubernetes sets ATTND_PORT=tcp://... for a Service named attnd.
        if name in given or text is None or (name == "port" and text.startswith("tcp://")):
            continue
        try:
            values[name] = FLAGS[name].convert(text.strip())
        except argparse.ArgumentTypeError as error:
            commands.choices[command].error(f"{variable}: {error}")
    if keys <= set(values):
        serve.error("the API key is given twice: use --api-key or --api-key-file, as a flag or a variable")
    if "api_key_file" in values:
        values["api_key"] = values.pop("api_key_file")
    if command not in ("serve", "bench"):
        return Invocation(command, values)
    return Settings(**values) if serving else Options(**values)


def main() -> None:
    asked = parse_settings(sys.argv[1:], os.environ)
    try:
        # Imported only now, so that --help is instant.
        if isinstance(asked, Invocation):
            sys.exit(asked.execute())
        elif isinstance(asked, Settings):
            from attnd.server import serve

            serve(asked)
        else:
            from attnd.bench.command import bench

            bench(asked)
    except (StartupError, BenchError) as error:
        sys.exit(f"attnd: {error}")
    except KeyboardInterrupt:  # for `serve`, before the server took over the signal
        sys.exit(130)
