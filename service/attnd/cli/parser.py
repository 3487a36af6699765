"""Parses the command line and the ATTND_* environment variables."""

import argparse
from collections.abc import Callable, Mapping, Sequence

from attnd import __version__
from attnd.bench.options import BenchOptions
from attnd.cli.flags import BENCH_FLAGS, CACHES_FLAGS, CHECK_FLAGS, EXPLAIN_FLAGS, FLAGS, RUN_FLAGS, Flag
from attnd.cli.invocation import Invocation
from attnd.cli.values import new_file, server_url
from attnd.settings import Settings

_KEYS = {"api_key": "API key", "admin_key": "admin key"}


def _add_tools(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    """Adds `explain`, `run`, `check` and `caches`, which are in `attnd.cli.commands`."""
    explain = add_command(
        "explain", EXPLAIN_FLAGS, "draw a mask", "Draws a mask and counts what it shows, with no server."
    )
    explain.add_argument("mask", metavar="MASK", help="such as b, b:128,0 or an object's JSON text")
    explain.add_argument("-o", "--output", type=new_file(), help="write to this file")

    options = "Options come from the files' metadata; a later file wins, and a flag wins over all."
    run = add_command("run", RUN_FLAGS, "compute a file", f"Computes the attention in a file. {options}")
    run.add_argument("-o", "--output", type=new_file(), required=True, help="the safetensors file to write")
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
        command.add_argument(
            "files", nargs="+", metavar="FILE", help="safetensors, JSON, .npz or torch.save; - is stdin"
        )

    caches = add_command(
        "caches",
        CACHES_FLAGS,
        "list a server's caches, or delete some",
        "Lists the caches of every replica, largest first, with sums by tenant. It restarts no idle time. "
        "Exits with 1 if a replica could not be asked, or a cache not deleted.",
    )
    caches.add_argument("url", type=server_url, metavar="URL", help="a server, or the proxy before several")
    caches.add_argument(
        "--delete",
        action="store_true",
        help="delete those that it lists; needs --tenant, --name, --id or --min-idle-seconds",
    )


def parse_settings(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> Settings | BenchOptions | Invocation:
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

    add_command(
        "serve",
        FLAGS,
        "serve attention over HTTP",
        "Serves attention over HTTP. Each flag may also be ATTND_<NAME> in the environment.",
    )
    bench = add_command(
        "bench",
        BENCH_FLAGS,
        "put a server under load",
        "Puts a server under load, measures its latency and checks a sample of its responses.",
    )
    bench.add_argument(
        "url", type=server_url, metavar="URL", help="the server, such as http://127.0.0.1:8000"
    )
    _add_tools(add_command)
    values = vars(parser.parse_args(arguments))
    command = values.pop("command")
    serving = command == "serve"

    given = set(values)
    for key in _KEYS:  # a key's flag wins over both of its variables
        given |= {key, f"{key}_file"} if given & {key, f"{key}_file"} else set()
    variables = list(FLAGS) if serving else ["api_key"] if "url" in values else []
    if command == "caches":  # it sends one key, so any key's flag wins over all of their variables
        keys = [name for key in _KEYS for name in (key, f"{key}_file")]
        if len(set(values) & set(keys)) > 1:
            commands.choices[command].error("two keys came, but it sends one: give the admin's or a tenant's")
        variables = [] if set(values) & set(keys) else keys
    for name in variables:
        variable = f"ATTND_{name.upper()}"
        text = environment.get(variable)
        # Kubernetes sets ATTND_PORT=tcp://... for a Service named attnd.
        if name in given or text is None or (name == "port" and text.startswith("tcp://")):
            continue
        try:
            values[name] = FLAGS[name].convert(text.strip())
        except argparse.ArgumentTypeError as error:
            commands.choices[command].error(f"{variable}: {error}")
    for key, called in _KEYS.items():
        if {key, f"{key}_file"} <= set(values):
            flag = f"--{key.replace('_', '-')}"
            advice = f"use {flag} or {flag}-file, as a flag or a variable"
            commands.choices[command].error(f"the {called} is given twice: {advice}")
        if f"{key}_file" in values:
            values[key] = values.pop(f"{key}_file")
    if "state_dir" not in values and (needless := sorted(values.keys() & {"state_bytes", "sync_seconds"})):
        commands.choices[command].error(f"--{needless[0].replace('_', '-')} came, but --state-dir did not")
    if command not in ("serve", "bench"):
        return Invocation(command, values)
    return Settings(**values) if serving else BenchOptions(**values)
