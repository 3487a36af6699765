"""The `attnd` command."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from attnd import __version__
from attnd.errors import StartupError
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
        _matching(r"[!-~]+", "printable ASCII with no spaces, and not empty"),
        "require 'Authorization: Bearer API_KEY' (none)",
    ),
}


def parse_settings(arguments: Sequence[str], environment: Mapping[str, str]) -> Settings:
    """Flags win over the environment. Exits with status 2 on a bad one."""
    parser = argparse.ArgumentParser(prog="attnd", description="Attention as a service.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"attnd {__version__}")
    serve = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "serve",
        help="serve attention over HTTP",
        description="Serves attention over HTTP. Each flag may also be ATTND_<NAME> in the environment.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for name, flag in FLAGS.items():
        serve.add_argument(f"--{name.replace('_', '-')}", type=flag.convert, help=flag.help)
    values = vars(parser.parse_args(arguments))

    for name, flag in FLAGS.items():
        variable = f"ATTND_{name.upper()}"
        text = environment.get(variable)
        # Kubernetes sets ATTND_PORT=tcp://... for a Service named attnd.
        if name in values or text is None or (name == "port" and text.startswith("tcp://")):
            continue
        try:
            values[name] = flag.convert(text.strip())
        except argparse.ArgumentTypeError as error:
            serve.error(f"{variable}: {error}")
    return Settings(**values)


def main() -> None:
    settings = parse_settings(sys.argv[1:], os.environ)
    try:
        from attnd.server import serve  # only now, so that --help is instant

        serve(settings)
    except StartupError as error:
        sys.exit(f"attnd: {error}")
    except KeyboardInterrupt:  # before the server took over the signal
        sys.exit(130)
